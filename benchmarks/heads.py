"""What draft heads cost, on random bf16 weights in published shapes, and what they gain by a script.

    pip install . ml_dtypes
    python benchmarks/heads.py FOLDER [--quantize int4]

The folder gets the checkpoints, of 10 GB each, and keeps them for the next run. Random weights cost what
real ones do, but predict nothing. So every pass runs, and then a script overrules the results: the reply is
a text whose token ids follow Zipf's law, and each of the head's first choices is right by the one chance that
gives its authors' tokens a pass. No other choice is ever right, so the trees are chains.
"""

import argparse
import math
import statistics
import time
from bisect import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from timeit import timeit

import numpy as np
from shapes import SHAPES, save

from forerun import theory
from forerun.cli.flags import ModelFlags
from forerun.decoding.engine import Logits
from forerun.decoding.loop import Loop
from forerun.decoding.request import DraftSettings, Request, Stats
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.tree import DraftTree
from forerun.drafting.draft_model import DraftModel
from forerun.drafting.drafter import BatchDrafter
from forerun.engines.cpu.host import cpu_name
from forerun.frontend.frontend import Frontend
from forerun.models.families import build_graph, expected_tensors
from forerun.models.fields import Tensors
from forerun.models.heads.dflash import dflash
from forerun.models.heads.mtp import mtp
from forerun.tools.bench.passes import prefill

QWEN3 = {
    "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 2560, "intermediate_size": 9728,
    "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 40_960, "rope_theta": 1e6, "tie_word_embeddings": True,
}  # fmt: skip
DSPARK = QWEN3 | {
    "architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "num_target_layers": 36, "block_size": 7,
    "target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 151_669, "markov_rank": 256,
    "enable_confidence_head": True, "confidence_head_with_markov": True,
}  # fmt: skip
# Tokens a pass with chains of 7. DSpark's are from its paper. MTP's is llama.cpp's, for Qwen3.8-27B.
PUBLISHED = {"dspark": {"MT-Bench": 3.64, "GSM8K": 6.11}, "mtp": {"SPEED-Bench": 2.81}}
CHAIN, PROMPT, REPLY, PLAIN_REPLY, PREFILLS = 7, 128, 96, 12, 5


def checkpoints(folder: Path, kind: str) -> tuple[str, str]:
    """The model and its draft."""
    target, head, tensors = folder / f"{kind}-target", folder / kind, Tensors(None)
    if kind == "mtp":
        config = SHAPES["qwen3.5-4b"] | {"mtp_num_hidden_layers": 1}
        mtp(config, tensors, build_graph(config, Tensors(None)))
        wanted = {target: (config, expected_tensors(config) | tensors.taken)}
    else:
        dflash(DSPARK, tensors, build_graph(QWEN3, Tensors(None)))
        wanted = {target: (QWEN3, expected_tensors(QWEN3)), head: (DSPARK, tensors.taken)}
    for place, (config, shapes) in wanted.items():
        if not (place / "config.json").exists():
            place.mkdir(parents=True, exist_ok=True)
            save(place, config, shapes)
    return str(target), str(head) if head in wanted else "auto"


@dataclass
class Script:
    """A request's rule and its listener, and what its head says."""

    text: list[int]
    said: list[int]
    chance: float
    outcome: Stats | BaseException | None = None

    def rule(self, prefix: Sequence[int], tree: DraftTree, logits: Logits, sampler: Sampler) -> Iterator[int]:
        for node, token in zip(tree.walk(rest := self.text[len(prefix) :]), rest, strict=False):
            sampler.choose(logits.row(node), prefix)
            yield token

    def token(self, token: int, logits: np.ndarray, drafted: bool) -> bool:
        return False

    def end(self, outcome: Stats | BaseException) -> None:
        self.outcome = outcome


def script(seed: int, vocab_size: int, chance: float) -> Script:
    rng = np.random.default_rng(seed)
    text = (vocab_size ** rng.random(PROMPT + REPLY + CHAIN)).astype(int) - 1
    return Script(text.tolist(), (text + (rng.random(len(text)) > chance)).tolist(), chance)


@dataclass
class ScriptedHead:
    """The real head, with the script's odds."""

    head: DraftModel

    def __getattr__(self, name: str) -> object:
        return getattr(self.head, name)

    def begin(self, sequence, tokens, tree, rows):
        round_, script = self.head.begin(sequence, tokens, tree, rows), sequence.request.listener
        own, log_odds = round_.odds, math.log(script.chance / (1 - script.chance))

        def odds(node: int) -> dict[int, float]:
            return own(node) and {script.said[len(tokens) + len(tree.paths[node])]: log_odds}

        round_.odds = odds
        return round_


@dataclass
class TimedDrafter:
    """Times the whole draft stage of the rounds in which the head runs."""

    drafter: BatchDrafter
    seconds: list[float] = field(default_factory=list)

    def __getattr__(self, name: str) -> object:
        return getattr(self.drafter, name)

    def draft(self, sequences, others):
        busy, started = self.drafter.model.engine.busy_seconds, time.perf_counter()
        trees = self.drafter.draft(sequences, others)
        if self.drafter.model.engine.busy_seconds > busy:
            self.seconds.append(time.perf_counter() - started)
        return trees


def decode(loop: Loop, script: Script, tokens: int, draft: DraftSettings | None) -> Stats:
    prompt = script.text[:PROMPT]
    sampler = Sampler(Sampling(), 0, prompt, loop.scheduler.prefix_caches[0].engine.vocab_size)
    loop.add(Request(prompt, tokens, sampler, script, draft, script.rule))
    while loop.scheduler.busy:
        loop.step()
    if isinstance(script.outcome, BaseException):
        raise script.outcome
    return script.outcome


def added_to_prefill(frontend: Frontend) -> float:
    engines, tokens = [frontend.engine, frontend.probe.engine], range(frontend.engine.traits.prefill_chunk)
    ratios = []
    for _ in range(PREFILLS):
        engines.reverse()
        seconds = {engine: timeit(partial(prefill, engine, list(tokens)), number=1) for engine in engines}
        ratios.append(seconds[frontend.probe.engine] / seconds[frontend.engine])
    return statistics.median(ratios) - 1


def measure(kind: str, model: str, draft: str, quantize: str | None, replies: int) -> None:
    frontend = ModelFlags(model, draft=draft, quantize=quantize).load()
    probe, engine = frontend.probe, frontend.engine
    print(f"{frontend.summary}\n  the head adds {added_to_prefill(frontend):.1%} to the prefill", flush=True)
    drafter = TimedDrafter(BatchDrafter(probe.timed, ScriptedHead(probe.drafter.model)))
    bare, drafted = Loop(engine), Loop(probe.engine, drafter)
    for name, tau in PUBLISHED[kind].items():
        chance = bisect(range(1000), tau, key=lambda each: theory.expected_tokens(each / 1000, CHAIN)) / 1000
        shares, runs, plain_seconds = [], [], 0.0
        for seed in range(replies):
            text = script(seed, engine.vocab_size, chance)
            before = decode(bare, text, PLAIN_REPLY, None).decode_seconds
            runs.append(decode(drafted, text, REPLY, DraftSettings()))
            after = decode(bare, text, PLAIN_REPLY, None).decode_seconds
            plain_seconds += (REPLY - 1) * (plain := (before + after) / 2 / (PLAIN_REPLY - 1))
            shares += [seconds / plain for seconds in drafter.seconds]
            drafter.seconds.clear()
        tokens, passes = replies * (REPLY - 1), sum(run.target_passes for run in runs)
        rows, seconds = passes + sum(run.drafted for run in runs), sum(run.decode_seconds for run in runs)
        print(
            f"  scripted for {name} ({tau}, or a chance of {chance}): "
            f"a plain pass takes {1000 * plain_seconds / tokens:.0f} ms, "
            f"and a round's drafting {statistics.fmean(shares):.3f} of that; "
            f"{tokens / passes:.2f} tokens and {rows / passes:.1f} rows a pass; "
            f"{plain_seconds / seconds:.2f} times plain decoding",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="on a disk, not in memory")
    parser.add_argument("--only", choices=PUBLISHED, nargs="+", default=list(PUBLISHED))
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--replies", type=int, default=4)
    arguments = parser.parse_args()
    print(cpu_name())
    for kind in arguments.only:
        job = kind, *checkpoints(arguments.folder, kind), arguments.quantize, arguments.replies
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(measure, *job).result()


if __name__ == "__main__":
    main()
