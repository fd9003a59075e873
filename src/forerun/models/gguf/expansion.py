"""Types that have no kernel. As they are read, Q3_K becomes Q6_K and the others float32."""

import math
import warnings
from collections.abc import Mapping

import gguf
import numpy as np

from forerun.errors import ForerunError
from forerun.models.derived import Array, Derived
from forerun.models.graph import BLOCK_TYPES, Weight
from forerun.models.weights import FLOAT_TYPES

_Q3_K_BYTES, _Q6_K_BYTES = 110, 210  # of a block


def expand(tensors: Mapping[str, Weight], origin: str) -> dict[str, Weight]:
    tensors = {name: _widened(each) if each.dtype == "Q3_K" else each for name, each in tensors.items()}
    foreign = {name: each for name, each in tensors.items() if each.dtype not in (*FLOAT_TYPES, *BLOCK_TYPES)}
    kinds = sorted({each.dtype for each in foreign.values()})
    if unreadable := [kind for kind in kinds if not _expandable(kind)]:
        raise ForerunError(
            f"{origin} has weights in {', '.join(unreadable)}, which Forerun cannot read; "
            "use another quantization, such as Q4_K_M."
        )
    expanded = {name: _expanded(each) for name, each in foreign.items()}
    if expanded:
        before, after = (sum(each.nbytes for each in group.values()) / 1e9 for group in (foreign, expanded))
        warnings.warn(
            f"{origin} has weights in {', '.join(kinds)}, which are expanded to float32: they take "
            f"{after:.3g} GB of memory in place of {before:.3g} GB. A Q4_K_M or Q8_0 file runs as it is.",
            stacklevel=1,
        )
    return {**tensors, **expanded}


def _widened(weight: Weight) -> Weight:
    nbytes = weight.nbytes // _Q3_K_BYTES * _Q6_K_BYTES
    return Derived(weight.shape, nbytes, lambda: _as_q6_k(weight.read()), "Q6_K")


def _as_q6_k(stored: Array) -> Array:
    """Both types have a scale for 256 weights and a factor for each 16, so no value changes."""
    third_bits, low_bits, nibbles, tops, scale = np.hsplit(
        stored.reshape(-1, _Q3_K_BYTES), [32, 96, 104, 108]
    )
    # Q3_K stores levels plus 4 and factors plus 32. Q6_K stores levels plus 32, and signed factors.
    levels = (_unpacked(low_bits, 2, 32) | _unpacked(third_bits, 1, 32) << 2) + 28
    factors = (_unpacked(nibbles, 4, 8) | _unpacked(tops, 2, 4) << 4) - 32
    blocks = np.hstack([_packed(levels & 15, 4, 64), _packed(levels >> 4, 2, 32), factors, scale])
    return blocks.reshape(*stored.shape[:-1], -1)


def _unpacked(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives that many values from its lowest bits, then as many from the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values: Array = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return values.reshape(len(data), -1)


def _packed(values: Array, bits: int, run: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = values.reshape(len(values), -1, len(shifts), run) << shifts
    return np.asarray(shifted.sum(2, np.uint8)).reshape(len(values), -1)


def _expandable(dtype: str) -> bool:
    """The package has no list of these."""
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _expanded(weight: Weight) -> Weight:
    kind = gguf.GGMLQuantizationType[weight.dtype]
    return Derived(weight.shape, 4 * math.prod(weight.shape), lambda: gguf.dequantize(weight.read(), kind))
