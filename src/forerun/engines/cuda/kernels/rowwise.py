"""Kernels in which no row meets another. A line is one row's vector, or one run of it such as a head."""

import torch
import triton
import triton.language as tl

from forerun.engines.cuda.launch import Launch, divide_up, lines_of, power_of_two
from forerun.engines.cuda.matrices import TILE_INPUTS, TILE_OUTPUTS, Matrix
from forerun.models.graph import Function

_COLUMNS = 1024


@triton.jit
def activated(x, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        x = x / (1 + tl.exp(-x))
    elif FUNCTION == "gelu":
        # (1 + tanh(y)) / 2 is sigmoid(2y).
        x = x / (1 + tl.exp(-1.59576912 * x * (1 + 0.044715 * x * x)))
    elif FUNCTION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "tanh":
        x = 2 / (1 + tl.exp(-2 * x)) - 1
    return x


@triton.jit
def _block(count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, which of the rows exist, and which of the elements."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < tl.load(count)
    return row, column, live, live & (column < width)


def _by_blocks(kernel: object, width: int, *arguments: object, **constants: object) -> Launch:
    columns = min(power_of_two(width), _COLUMNS)
    height = lines_of(columns)
    return Launch(
        kernel,
        lambda rows: (divide_up(rows, height), divide_up(width, columns)),
        (width, *arguments),
        {"ROWS": height, "COLUMNS": columns, **constants},
    )


@triton.jit
def _embed(
    width, count, indices, tiles, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    row, column, live, inside = _block(count, width, ROWS, COLUMNS)
    index = tl.load(indices + row, live, 0)
    tile = index // OUTPUTS * ((width + INPUTS - 1) // INPUTS) + column // INPUTS
    values = tl.load(tiles + (tile * OUTPUTS + index % OUTPUTS) * INPUTS + column % INPUTS, inside)
    tl.store(out + row * width + column, values, inside)


def embed(count: torch.Tensor, indices: torch.Tensor, table: Matrix, out: torch.Tensor) -> Launch:
    arguments = count, indices, table.tiles, out
    return _by_blocks(_embed, table.inputs, *arguments, OUTPUTS=TILE_OUTPUTS, INPUTS=TILE_INPUTS)


@triton.jit
def _rope_table(pairs, count, positions, frequencies, gain, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live, inside = _block(count, pairs, ROWS, COLUMNS)
    angle = tl.load(positions + row, live, 0).to(tl.float32) * tl.load(
        frequencies + column, column < pairs, 0
    )
    tl.store(out + row * 2 * pairs + column, gain * tl.cos(angle), inside)
    tl.store(out + row * 2 * pairs + pairs + column, gain * tl.sin(angle), inside)


def rope_table(
    count: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, gain: float, out: torch.Tensor
) -> Launch:
    # Sines are long code, so each thread gets only a few.
    return _by_blocks(
        _rope_table, len(frequencies), count, positions, frequencies, float(gain), out, num_warps=16
    )


@triton.jit
def _combine(
    width, count, x, x_stride, factor, times, times_stride, plus, plus_stride, out, out_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FUNCTION: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = _block(count, width, ROWS, COLUMNS)
    values = activated(tl.load(x + row * x_stride + column, inside, 0).to(tl.float32), FUNCTION) * factor
    if times is not None:
        values *= tl.load(times + row * times_stride + column, inside, 0).to(tl.float32)
    if plus is not None:
        values += tl.load(plus + row * plus_stride + column, inside, 0).to(tl.float32)
    tl.store(out + row * out_stride + column, values, inside)


def combine(
    count: torch.Tensor,
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    function: Function | None = None,
    factor: float = 1,
    times: torch.Tensor | None = None,
    plus: torch.Tensor | None = None,
) -> Launch:
    """out = function(x) * factor * times + plus"""
    arguments = *strided(x), float(factor), *strided(times), *strided(plus), *strided(out)
    return _by_blocks(_combine, x.shape[1], count, *arguments, FUNCTION=function)


@triton.jit
def lines(count, runs, LINES: tl.constexpr):
    """This program's lines, each as its row and its run in that row, and which of them exist."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    return line // runs, line % runs, line // runs < tl.load(count)


def by_lines(kernel: object, runs: int, size: int, *arguments: object, **constants: object) -> Launch:
    """For rows of so many `runs`, each with `size` elements to read."""
    height = lines_of(size)
    return Launch(
        kernel, lambda rows: (divide_up(rows * runs, height),), arguments, {"LINES": height, **constants}
    )


@triton.jit
def _norm(
    count, x, x_stride, gain, epsilon, out, out_stride, runs,
    LINES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    row, run, live = lines(count, runs, LINES)
    element = tl.arange(0, PADDED)[None, :]
    inside = live & (element < SIZE)
    gains = tl.load(gain + element, element < SIZE, 0)
    values = tl.load(x + row * x_stride + run * SIZE + element, inside, 0).to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / SIZE, 0)
    scale = 1 / tl.sqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
    tl.store(out + row * out_stride + run * SIZE + element, values * scale * gains, inside)


def norm(
    count: torch.Tensor,
    x: torch.Tensor,
    gain: torch.Tensor,
    epsilon: float,
    centered: bool,
    out: torch.Tensor,
) -> Launch:
    size, runs = len(gain), x.shape[1] // len(gain)
    arguments = count, *strided(x), gain, float(epsilon), *strided(out), runs
    return by_lines(
        _norm, runs, size, *arguments, SIZE=size, PADDED=power_of_two(size), CENTERED=centered, num_warps=8
    )


def strided(buffer: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    return buffer, 0 if buffer is None else buffer.stride(0)
