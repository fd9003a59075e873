"""The part of gpu.py that times the cuda engine. Random weights cost what real ones do."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton
from gpu_sizes import SIZES, Size

from forerun.decoding.drafter import OtherRows
from forerun.decoding.engine import Engine, KVCache, Rows, chain_parents
from forerun.decoding.loop import Loop
from forerun.decoding.request import DraftSettings, Request, Stats
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import DraftTree
from forerun.drafting.bridge import SameTokens
from forerun.drafting.costs import TimedEngine
from forerun.drafting.drafter import BatchDrafter
from forerun.drafting.separate_model import SeparateModel
from forerun.engines.cuda.device import Device, open_device
from forerun.engines.cuda.loading import start_engine
from forerun.models.checkpoint import Checkpoint
from forerun.models.derived import Derived, filled
from forerun.models.families import expected_tensors, read_graph

ACCEPTANCE, DRAFT_TOKENS = 0.8, 4


def random_engine(config: dict, device: Device, *, drafts: bool) -> Engine:
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16).view(np.uint16)

    def weight(shape: tuple[int, ...]) -> Derived:
        read = partial(np.resize, noise[rng.integers(len(noise) // 2) :], shape)
        return Derived(shape, 2 * math.prod(shape), read, "BF16") if len(shape) > 1 else filled(*shape)

    tensors = {name: weight(shape) for name, shape in expected_tensors(config).items()}
    graph = read_graph(Checkpoint(Path(), config, {}, tensors))
    return start_engine(graph, device, lambda done: None, drafts=drafts)


def seconds(job: Callable[[], object], repeats: int) -> float:
    """The median, after a run to warm up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def bandwidth(device: Device, size: int, repeats: int) -> float:
    """The bytes a second that copies on the device read and write."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device.place)
    to, copies = torch.empty_like(source), 8

    def copy() -> None:
        for _ in range(copies):
            to.copy_(source)
        device.wait()

    return 2 * size * copies / seconds(copy, repeats)


def prefill(engine: Engine, length: int) -> KVCache:
    cache = engine.open()
    engine.run([Rows(cache, [i % engine.vocab_size for i in range(length)], chain_parents(length), 0)])
    cache.keep(range(length))
    return cache


def tree_pass(engine: Engine, cache: KVCache, rows: int) -> None:
    """Over a tree in which each node has two children."""
    engine.run([Rows(cache, range(rows), [(row - 1) // 2 for row in range(rows)], rows)])
    cache.keep([])


class Scripted(BatchDrafter):
    """It runs the draft model's passes, and then drafts the known reply's tokens at the scripted rate."""

    def __init__(self, target: Engine, drafter: Engine, truth: Sequence[int]) -> None:
        super().__init__(TimedEngine(target), SeparateModel(drafter, SameTokens(*[target.vocab_size] * 2)))
        self.truth, self.size, self.rng = truth, target.vocab_size, np.random.default_rng(0)

    def draft(self, sequences: Sequence[SequenceState], others: OtherRows) -> dict[SequenceState, DraftTree]:
        [(sequence, chain)] = super().draft(sequences, others).items()
        right = self.truth[len(sequence.tokens) :][: len(chain) - 1]
        tokens = [(token + (self.rng.random() >= ACCEPTANCE)) % self.size for token in right]
        return {sequence: DraftTree(sequence.tokens[-1], tokens)}


def decode(target: Engine, size: Size, drafter: Engine | None, truth: list[int]) -> tuple[list[int], Stats]:
    """A greedy reply through the product's own loop. Gives the prompt with it."""
    sampler, ended = Sampler(Sampling(), 0, size.prompt, target.vocab_size), []
    listener = SimpleNamespace(token=lambda token, logits, drafted: False, end=ended.append)
    loop = Loop(target, drafter and Scripted(target, drafter, truth))
    sequence = loop.add(Request(size.prompt, size.new_tokens, sampler, listener, DraftSettings(DRAFT_TOKENS)))
    while not ended:
        loop.step()
    if isinstance(ended[0], BaseException):
        raise ended[0]
    return sequence.tokens, ended[0]


def speed(runs: Sequence[tuple[list[int], Stats]]) -> float:
    return statistics.median((stats.new_tokens - 1) / stats.decode_seconds for _, stats in runs)


def main(size: Size) -> None:
    device = open_device()
    print(f"{device.name}, torch {torch.__version__}, Triton {triton.__version__}")
    target = random_engine(size.target, device, drafts=False)
    ceiling = bandwidth(device, min(target.pass_bytes, 2**30), size.repeats)
    print(f"A pass reads {target.pass_bytes / 1e9:.2f} GB, and a copy moves {ceiling / 1e9:.0f} GB/s")

    plain = [decode(target, size, None, []) for _ in range(size.repeats)]
    reached = speed(plain) * target.pass_bytes
    print(
        f"Plain decoding: {speed(plain):.1f} tokens/s, {reached / 1e9:.0f} GB/s, "
        f"{reached / ceiling:.0%} of the copy"
    )
    for length in (len(size.prompt), size.long_context):
        cache = prefill(target, length)
        costs = [seconds(partial(tree_pass, target, cache, rows), size.repeats) for rows in size.rows]
        more = [f"{rows}: {cost / costs[0]:.2f}" for rows, cost in zip(size.rows, costs, strict=True)]
        print(f"After {length} tokens, one row takes {1000 * costs[0]:.2f} ms; by rows, {', '.join(more)}")
    prefilling = seconds(partial(prefill, target, size.long_context), 1)
    print(f"A prompt of {size.long_context} tokens: {size.long_context / prefilling:.0f} tokens/s")

    drafter = random_engine(size.drafter, device, drafts=True)
    one = seconds(partial(tree_pass, drafter, prefill(drafter, len(size.prompt)), 1), size.repeats)
    print(f"The drafter's pass: {1000 * one:.2f} ms, {drafter.pass_bytes / one / ceiling:.0%} of the copy")
    truth = plain[0][0]
    drafted = [decode(target, size, drafter, truth) for _ in range(size.repeats)]
    print(
        f"SCRIPTED, with chains of {DRAFT_TOKENS} tokens that are each right {ACCEPTANCE:.0%} of the time: "
        f"{speed(drafted):.1f} tokens/s, {speed(drafted) / speed(plain):.2f} times plain decoding, "
        f"{(size.new_tokens - 1) / drafted[0][1].target_passes:.2f} tokens a pass"
    )
    if any(tokens != truth for tokens, _ in plain + drafted):
        sys.exit("The replies differ.")


if __name__ == "__main__":
    main(SIZES[sys.argv[1]])
