"""What an adapter does to one weight. The result has the base's dtype, and the same bits on every CPU."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from forerun.models.derived import Array, Derived, constant, floats
from forerun.models.graph import Weight
from forerun.models.weights import FLOAT_TYPES

_CHUNK = 2**16  # values, which stay in the CPU's cache through all steps
_LEAST_ROWS = 16  # each chunk reads one whole factor of the update
_SMALL_PRODUCT = 2**18  # multiplications, up to which OpenBLAS wakes no threads to spin beside ours


@dataclass(frozen=True)
class Change:
    """The weight becomes magnitude * normalized(weight + scale * up @ down), by output."""

    base: Weight | None = None  # in the place of the base's weight, also where that is tied
    copy: Weight | None = None  # a trained copy, which only this module uses
    down: Weight | None = None  # LoRA's A, [rank, input]
    up: Weight | None = None  # its B, [output, rank]
    added: Weight | None = None  # B's bias, which counts by the scale too
    magnitude: Weight | None = None  # DoRA's, [output]
    rows: Weight | None = None  # trained for `tokens`
    tokens: tuple[int, ...] = ()
    scale: float = 1
    transposed: bool = False  # the weight is [input, output]

    def misfit(self, shape: tuple[int, ...]) -> bool:
        """Whether it cannot apply to a weight of that shape."""
        outputs, *inputs = (shape[::-1] if self.transposed else shape) or (0,)
        rank = self.down.shape[0] if self.down else 0
        expected = [
            (self.down, (rank, *inputs)), (self.up, (outputs, rank)), (self.magnitude, (outputs,)),
            (self.added, shape), (self.rows, (len(self.tokens), *shape[1:])),
        ]  # fmt: skip
        inside = all(0 <= token < (*shape, 0)[0] for token in self.tokens)
        return not inside or any(weight and weight.shape != wanted for weight, wanted in expected)

    def applied(self, weight: Weight, threads: int = 1) -> Weight:
        start, size = self.copy or self.base or weight, np.dtype(FLOAT_TYPES[weight.dtype]).itemsize
        read = partial(self._read, start, weight.dtype, threads)
        return Derived(start.shape, size * math.prod(start.shape), read, weight.dtype)

    def _read(self, start: Weight, dtype: str, threads: int) -> Array:
        stored = np.atleast_1d(start.read())
        step = max(_CHUNK // max(stored[0].size, 1), _LEAST_ROWS)
        merged, summed = np.empty(stored.shape, FLOAT_TYPES[dtype]), self._summed(stored, step)
        spans = [slice(first, first + step) for first in range(0, len(stored), step)]

        def merge(gains: Array | None, span: slice) -> None:
            values = summed(span)
            if gains is not None:
                values *= gains if self.transposed else gains[span, None]
            merged[span] = _rounded(values, dtype)

        with ThreadPoolExecutor(threads) as pool:
            gains = self._gains(pool.map(partial(self._squares, summed), spans if self.magnitude else ()))
            list(pool.map(partial(merge, gains), spans))
        if self.rows:
            merged[list(self.tokens)] = _rounded(floats(self.rows), dtype)
        return merged.reshape(start.shape)

    def _summed(self, stored: Array, step: int) -> Callable[[slice], Array]:
        """Gives up to `step` of the weight's rows with their update."""
        if self.up and self.down:
            # On these grids no product and no sum is rounded, so the order that BLAS picks changes no bit.
            bits = (53 - self.down.shape[0].bit_length()) // 2
            up, down = _on_grid(floats(self.up), bits), _on_grid(floats(self.down).T, bits)
            left, right = (down, up.T) if self.transposed else (up, down.T)
            tiles = _tiles(right, max(_SMALL_PRODUCT // (step * len(right)), 1))

        def summed(span: slice) -> Array:
            values = floats(constant(stored[span]))
            if self.up:
                update = (left[span] @ tiles).swapaxes(0, 1).astype(np.float32, order="C")
                values += update.reshape(len(values), -1)[:, : values.shape[1]] * np.float32(self.scale)
            if self.added:
                values += floats(self.added)[span] * np.float32(self.scale)
            return values

        return summed

    def _squares(self, summed: Callable[[slice], Array], span: slice) -> Array:
        """Their sum for each output. `cumsum` adds in one order, where `sum` picks one by the CPU."""
        axis = 0 if self.transposed else 1
        sums: Array = np.square(summed(span), dtype=np.float64).cumsum(axis).take(-1, axis)
        return sums

    def _gains(self, spans: Iterable[Array]) -> Array | None:
        if self.magnitude is None:
            return None
        sums = list(spans)
        squares = np.cumsum(sums, 0)[-1] if self.transposed else np.concatenate(sums)
        return (floats(self.magnitude) / np.sqrt(np.where(squares > 0, squares, 1))).astype(np.float32)


def _tiles(matrix: Array, width: int) -> Array:
    """From [rank, column] to [tile, rank, column], with zeros after the last column."""
    width = min(width, matrix.shape[1])
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width)))
    return np.ascontiguousarray(padded.reshape(len(matrix), -1, width).swapaxes(0, 1))


def _on_grid(rows: Array, bits: int) -> Array:
    """Each row as multiples of one power of two, of which its largest value has at most 2 ** `bits`."""
    units = np.ldexp(1.0, np.frexp(np.abs(rows).max(1, keepdims=True))[1] - bits)
    on_grid: Array = np.rint(rows / units) * units
    return on_grid


def _rounded(values: Array, dtype: str) -> Array:
    """To the nearest, and from a tie to the even."""
    if dtype != "BF16":
        with np.errstate(over="ignore"):  # the engines refuse an infinity
            return values.astype(FLOAT_TYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    rounded: Array = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded)
