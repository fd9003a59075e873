"""What single passes cost on this machine, beside its floor."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from forerun.decoding.engine import Engine, KVCache, Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.frontend.frontend import Frontend

_ROWS = (1, 2, 4, 8, 12, 16)
_PROMPT_TOKENS = 512
_CONTEXT = 128
_REPEATS = 5


@dataclass(frozen=True)
class Passes:
    """The passes are medians, after 128 tokens of context. The floor only reads the weights."""

    floor_ms: float
    gigabytes_per_second: float
    rows_ms: dict[int, float]
    drafter_ms: float | None
    drafter_floor_ms: float | None
    prompt_tokens: int
    prompt_tokens_per_second: float
    prompt_gigaflops: float


def _run(engine: Engine, cache: KVCache, rows: int, *, keep: bool) -> None:
    tokens = [token % engine.vocab_size for token in range(cache.length, cache.length + rows)]
    engine.run([Rows(cache, tokens, chain_parents(rows), 0 if keep else rows)])
    cache.keep(range(rows if keep else 0))


def _prefill(engine: Engine, length: int) -> KVCache:
    cache = engine.open()
    while cache.length < length:
        _run(engine, cache, min(engine.traits.prefill_chunk, length - cache.length), keep=True)
    return cache


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_passes(frontend: Frontend) -> Passes | None:
    """Only the cpu engine has a floor to be held to."""
    target, small = frontend.probe.engine, frontend.probe.draft_engine
    if not isinstance(target, CpuEngine):
        return None
    if small is not None and not (small.traits.bit_exact and small.pass_bytes):
        small = None
    length = min(_PROMPT_TOKENS, target.context_length)
    cache = _prefill(target, min(_CONTEXT, target.context_length // 2))
    prompt_speed = length / _seconds(lambda: _prefill(target, length))

    counts = [rows for rows in _ROWS if cache.length + rows <= target.context_length]
    jobs: dict[int | str, Callable[[], object]] = {"floor": target.read_weights}
    jobs |= {rows: partial(_run, target, cache, rows, keep=False) for rows in counts}
    if small is not None:
        jobs["drafter"] = partial(
            _run, small, _prefill(small, min(_CONTEXT, small.context_length // 2)), 1, keep=False
        )
    rounds = [{name: _seconds(job) for name, job in jobs.items()} for _ in range(_REPEATS)]
    ms = {name: 1000 * statistics.median(each[name] for each in rounds) for name in jobs}
    read = target.read_weights()
    return Passes(
        floor_ms=ms["floor"],
        gigabytes_per_second=read / ms["floor"] / 1e6,
        rows_ms={rows: ms[rows] for rows in counts},
        drafter_ms=ms.get("drafter"),
        drafter_floor_ms=None if small is None else ms["floor"] * small.pass_bytes / read,
        prompt_tokens=length,
        prompt_tokens_per_second=prompt_speed,
        prompt_gigaflops=2 * target.prompt_multiply_adds * prompt_speed / 1e9,
    )
