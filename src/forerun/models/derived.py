"""Weights that are made from others when they are read, so that the operations stay few."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.finite import is_finite, not_finite
from forerun.models.fp8_blocks import dequantized
from forerun.models.graph import BLOCK_TYPES, FP8, Weight
from forerun.models.weights import Tensor

Array = NDArray[Any]
_INTEGER_TYPES = {"I32": np.int32, "I64": np.int64}


@dataclass(frozen=True, eq=False)
class Derived:
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Array]
    dtype: str = "F32"


@dataclass(frozen=True, eq=False)
class Stack(Derived):
    """Of experts, each of which can be read without the work of reading all."""

    matrix: Callable[[int], Weight] = field(kw_only=True)


def floats(weight: Weight) -> NDArray[np.float32]:
    array = weight.read()
    if weight.dtype == FP8:
        return dequantized(array, weight.shape[-1])
    if weight.dtype in BLOCK_TYPES:
        import gguf

        return gguf.dequantize(array, gguf.GGMLQuantizationType[weight.dtype])
    if weight.dtype == "BF16":
        bits: NDArray[np.uint32] = np.left_shift(array, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return array.astype(np.float32)


def integers(weight: Weight) -> NDArray[np.int64]:
    if isinstance(weight, Tensor) and weight.dtype in _INTEGER_TYPES:
        return weight.mapped().view(_INTEGER_TYPES[weight.dtype]).astype(np.int64)
    return finite_floats(weight).astype(np.int64)


def finite_floats(weight: Weight) -> NDArray[np.float32]:
    if not np.isfinite(values := floats(weight)).all():
        raise not_finite()
    return values


def constant(values: Array) -> Derived:
    dtype = {"uint16": "BF16", "float16": "F16"}.get(values.dtype.name, "F32")
    return Derived(values.shape, values.nbytes, lambda: values, dtype)


def filled(size: int, value: float = 1) -> Derived:
    return Derived((size,), 4 * size, lambda: np.full(size, value, np.float32))


def computed(weight: Weight, function: Callable[[Array], Array]) -> Derived:
    """Each value anew, in float32."""
    return Derived(
        weight.shape, 4 * math.prod(weight.shape), lambda: function(finite_floats(weight)).astype(np.float32)
    )


def part(weight: Weight, shape: tuple[int, ...], pick: Callable[[Array], Array]) -> Derived:
    """Some of the values as they are stored, in another order. Of blocks, `pick` must take whole rows."""
    nbytes = weight.nbytes * math.prod(shape) // math.prod(weight.shape)
    return Derived(
        shape,
        nbytes,
        lambda: np.ascontiguousarray(pick(weight.read())).reshape(*shape[:-1], -1),
        weight.dtype,
    )


def reshaped(weight: Weight, *shape: int) -> Derived:
    return part(weight, shape, np.asarray)


def unstacked(stack: Weight, count: int) -> list[list[Weight]]:
    """Of [expert, output, input] with `count` projections side by side: each projection's experts."""
    experts, outputs, inputs = stack.shape
    size = outputs // count
    if isinstance(stack, Stack):
        return [[rows(stack.matrix(i), first * size, size) for i in range(experts)] for first in range(count)]
    spans = [slice(i * size, (i + 1) * size) for i in range(count)]
    return [[part(stack, (size, inputs), itemgetter((i, span))) for i in range(experts)] for span in spans]


def resident(weight: Weight) -> Derived:
    """A copy in memory, as it is stored."""
    values = np.array(weight.read())
    if not is_finite(values, weight.dtype, 1):
        raise not_finite()
    return Derived(weight.shape, weight.nbytes, lambda: values, weight.dtype)


def picked(matrix: Weight, ids: Sequence[int] | NDArray[np.int32]) -> NDArray[np.float32]:
    """The values of some rows."""
    return floats(part(matrix, (len(ids), matrix.shape[1]), itemgetter(ids)))


def rows(weight: Weight, first: int, count: int) -> Derived:
    """Along the first axis."""
    return part(weight, (count, *weight.shape[1:]), lambda array: array[first : first + count])
