"""Choosing the kernels, and checking them on this CPU before a model depends on them."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import DTypeLike

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu import _native
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.float_matrix import FloatMatrix
from forerun.engines.cpu.host import usable_cores
from forerun.engines.cpu.lowering import BLOCK_SIZES, ROUNDED
from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.derived import constant, filled
from forerun.models.gguf.grids import GRID_ENTRIES

# Each row count up to a full tile is a function of its own. Together these pass the edge of a KV cache page.
_TILES = range(1, 17)
_ALL_TILES = [*_TILES, 17]  # from which nibbles are unpacked first
# A row of a block sees the later rows of its pass, so both machines run the same passes.
_PASSES = [1, 2, sum(_TILES) - 3]
_FLOATS: list[tuple[DTypeLike, op.Bits]] = [
    *((dtype, None) for dtype in (np.float32, np.float16, np.uint16)),
    *((np.float32, bits) for bits in (8, 5, 4)),
]


def start_machine(threads: int | None = None) -> _native.Machine:
    available = _native.instruction_sets()
    name = os.environ.get("FORERUN_ISA") or available[0]
    if name not in available:
        raise ForerunError(f"FORERUN_ISA is {name!r}; on this CPU it can be {', '.join(available)}.")
    while not kernels_agree(name):
        wrong, name = name, available[available.index(name) + 1]
        warnings.warn(
            f"The {wrong} kernels compute wrong results here, so {name} is tried next; please report it.",
            stacklevel=1,
        )
    try:
        return _native.Machine(name, threads or usable_cores())
    except RuntimeError as error:
        raise ForerunError(f"The threads could not start ({error}); ask for fewer.") from error


@cache
def kernels_agree(name: str) -> bool:
    """Whether they give the portable kernels' bits, in every format and in tiles of every size."""
    if name == "portable":
        return True
    chosen, portable = _native.Machine(name, 1), _native.Machine("portable", 1)
    if _float_products(chosen) != _float_products(portable):
        return False
    if _block_products(chosen, _ALL_TILES) != _block_products(portable, [sum(_ALL_TILES)]):
        return False
    encoder = _encoder_probe()
    if _logits(CpuEngine(encoder, chosen), _PASSES) != _logits(CpuEngine(encoder, portable), _PASSES):
        return False
    return all(
        _logits(CpuEngine(graph, chosen, bits), _TILES)
        == _logits(CpuEngine(graph, portable, bits), [sum(_TILES)])
        for graph, bits in ((_probe(dtype), bits) for dtype, bits in _FLOATS)
    )


def _probe(dtype: DTypeLike) -> op.Graph:
    """Every kernel of a pass, in sizes that fill no vector evenly."""
    rng = np.random.default_rng(0)
    vocab, width, head = sum(_TILES) + 1, 44, 22

    def project(outputs: int, out: str, add: bool = False) -> op.Projection:
        weights = rng.normal(0, width**-0.5, (outputs, width)).astype(np.float32)
        stored = weights.view(np.uint32) >> 16 if dtype == np.uint16 else weights
        return op.Projection(constant(stored.astype(dtype)), out, add=add)

    operations: list[op.Operation] = [
        op.Embed(project(vocab, "x").weight, "x"),
        op.Norm("x", constant(rng.uniform(0.5, 1.5, width)), 1e-5, "x"),
        op.Linear("x", [project(width, "q"), project(head, "k"), project(head, "v"), project(2, "steps")]),
        op.RopeTable(rng.uniform(0, 1, head // 2).tolist(), 1, "rope table"),
        op.ApplyRope("k", "rope table", head),
        op.WriteKV(0, "k", "v", head),
        op.Attend(0, "q", head**-0.5, "attention", sinks=constant(rng.normal(0, 1, width // head))),
        op.Norm("k", filled(head, head**-0.5), 1e-5, "k"),
        op.DeltaRule("k", "k", "x", "steps", "steps", filled(2), head, "recalled"),
        op.Add("recalled", "attention"),
        op.Activate("silu", "x", "x", times="attention"),
        op.Linear("x", [project(width, "attention", add=True)]),
        op.Linear("attention", [project(vocab, "logits")]),
        op.Output("logits", op.LOGITS),
    ]
    return op.Graph(operations, vocab, context_length=vocab)


def _encoder_probe() -> op.Graph:
    """What T5 and BART add: attention with a bias and over a block, relu and the exact gelu."""
    rng, vocab, head = np.random.default_rng(0), sum(_TILES) + 1, 11
    table, bias = (constant(rng.normal(0, 2, shape).astype(np.float32)) for shape in ((vocab, head), (41, 1)))
    operations: list[op.Operation] = [
        op.Embed(table, "x"),
        op.WriteKV(0, "x", "x", head),
        op.Attend(0, "x", 0.02, "causal", bias=bias),
        op.Attend(0, "x", 0.02, "block", block=True, bias=bias),
        op.Activate("gelu_erf", "x", "gated", times="causal"),
        op.Activate("relu", "x", "x"),
        op.Add("gated", "x"),
        op.Add("block", "x"),
        op.Linear("x", [op.Projection(table, "logits")]),
        op.Output("logits", op.LOGITS),
    ]
    return op.Graph(operations, vocab, context_length=vocab)


def _block_products(machine: _native.Machine, chunks: Sequence[int]) -> list[bytes]:
    """Of the types that rounding does not reach, with random grids. Every pair of bytes is a small scale."""
    rng, found = np.random.default_rng(0), []
    x, out = rng.standard_normal((sum(chunks), 256), np.float32), np.empty((sum(chunks), 32), np.float32)
    for dtype, (weights, size) in BLOCK_SIZES.items():
        if weights == 1 or dtype in ROUNDED.values():
            continue
        blocks = rng.integers(0, 256, (32, 256 // weights * size), np.uint8)
        blocks[:, 1::2] = blocks[:, 1::2] & 0x83 | 0x04
        if dtype == "MXFP4":
            blocks[:, ::size] = blocks[:, ::size] % 8 + 112
        if dtype == op.FP8:
            blocks[blocks % 128 == 127] = 0  # NaN
            blocks[:, 3::size] = 0x38  # the upper byte of a float near 2^-14
        grid = rng.integers(0, 2**32, GRID_ENTRIES.get(dtype, 0)) & 0x77777777
        matrix = _native.Matrix(machine, blocks, dtype, dtype, grid.tolist())
        for first, end in pairwise([0, *accumulate(chunks)]):
            matrix.multiply(x[first:end], out[first:end])
        found.append(out.tobytes())
    return found


def _float_products(machine: _native.Machine) -> list[bytes]:
    """Those of the transformers engine. The bits are small weights in both of its 16-bit types."""
    rng = np.random.default_rng(0)
    bits, x = (
        rng.integers(0x3000, 0x4000, (33, 20), np.uint16),
        rng.standard_normal((max(_TILES), 20), np.float32),
    )
    matrices = [FloatMatrix(machine, bits, dtype) for dtype in ("F16", "BF16")]
    return [matrix.multiply(x[:rows]).tobytes() for matrix in matrices for rows in _TILES]


def _logits(engine: CpuEngine, chunks: Sequence[int]) -> bytes:
    """Of the sequence 0, 1, 2 and so on, run in chunks of these sizes."""
    sequence = engine.open()
    found = []
    for rows in chunks:
        tokens = range(sequence.length, sequence.length + rows)
        [logits] = engine.run([Rows(sequence, tokens, chain_parents(rows), rows)])
        sequence.keep(range(rows))
        found += [logits.row(i) for i in range(rows)]
    return np.stack(found).tobytes()
