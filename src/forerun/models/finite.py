"""NaN and infinite weights. Most reach the logits, where sampling finds them; the rest are sought at load."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models import graph as op

_CHUNK = 2**17  # elements, which stay in the CPU's cache between two reductions
_WORTH_A_THREAD = 2**22
_BF16_INFINITY, _F16_INFINITY, _F32_INFINITY = 0x7F80, 0x7C00, 0x7F800000
_MXFP4_BYTES, _MXFP4_OVERFLOW = 17, 253  # of a block; the exponent from which its largest level is infinite


class NotFiniteError(ForerunError):
    """Raised where the model's name is not known, so that whoever knows it can add it."""


def not_finite(model: str = "The model") -> NotFiniteError:
    return NotFiniteError(f"{model} has NaN or infinite weights; they are damaged, so get it again.")


def require_finite(weights: Iterable[op.Weight], threads: int) -> None:
    if not all(is_finite(weight.read(), weight.dtype, threads) for weight in dict.fromkeys(weights)):
        raise not_finite()


def is_finite(stored: NDArray[Any], dtype: str, threads: int) -> bool:
    """`stored` is what a weight's `read` returns."""
    if dtype == op.FP8:
        return True  # or it could not have been read
    if dtype == "MXFP4":
        return bool(stored.reshape(-1)[::_MXFP4_BYTES].max() < _MXFP4_OVERFLOW)
    bits, infinity = _bits(stored.reshape(-1), dtype)
    shares = np.array_split(bits, min(threads, 1 + len(bits) // _WORTH_A_THREAD))
    with ThreadPoolExecutor(len(shares)) as pool:
        return not any((pool.map if len(shares) > 1 else map)(partial(_reaches, infinity), shares))


def saturating(graph: op.Graph) -> list[op.Weight]:
    """The matrices whose outputs meet a sigmoid, a soft cap or a choice of experts, and come out finite."""
    buffers = set()
    for operation in graph.operations:
        match operation:
            case op.Activate("sigmoid" | "tanh", x) | op.Experts(scores=x) | op.StateSpace(steps=x):
                buffers.add(x)
            case op.DeltaRule(steps=steps, strengths=strengths):
                buffers |= {steps, strengths}
    return [each.weight for each in graph.projections if each.out in buffers]


def _bits(array: NDArray[Any], dtype: str) -> tuple[NDArray[Any], int]:
    """The bits of its floats, which in quantized blocks are the scales, and the bits of infinity."""
    if dtype == "F32":
        return array.view(np.uint32), _F32_INFINITY
    halves: NDArray[Any] = array.view(np.uint16)
    if dtype in op.BLOCK_TYPES:
        import gguf

        blocks = halves.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][1] // 2)
        if dtype == "IQ1_M":  # whose scale is the top nibbles of the last four pairs
            halves = blocks[:, -1] & 0xF000 | blocks[:, -2] >> 4 & 0x0F00
        else:
            halves = blocks[:, op.BLOCK_TYPES[dtype][0] : op.BLOCK_TYPES[dtype][-1] + 1]
    return halves, _BF16_INFINITY if dtype == "BF16" else _F16_INFINITY


def _reaches(infinity: int, bits: NDArray[Any]) -> bool:
    """As integers, NaNs lie above the infinity of their sign. Two maxima are far faster than `isfinite`."""
    sign = 1 << 8 * bits.itemsize - 1
    chunks = (bits[start : start + _CHUNK] for start in range(0, len(bits), _CHUNK))
    return any(
        each.view(f"i{bits.itemsize}").max() >= infinity or each.max() >= sign + infinity for each in chunks
    )
