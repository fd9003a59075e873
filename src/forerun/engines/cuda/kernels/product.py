"""The matrix product, as tiles of weights times tiles of 32 rows.

The weights are the tensor cores' first operand, so 32 rows fill an instruction, and 1 row runs the very
same ones. More rows are more programs, whose neighbours in the grid find the weights in the L2 cache.
"""

import torch
import triton
import triton.language as tl

from forerun.engines.cuda.kernels.rowwise import activated, strided
from forerun.engines.cuda.launch import MAX_ROWS, MULTIPROCESSORS, Launch, Workspace, divide_up
from forerun.engines.cuda.matrices import TILE_INPUTS, TILE_OUTPUTS, Matrix
from forerun.models.graph import Function

_TILE_ROWS = 32
_MOST_SPLITS = 16
_LEAST_STEPS = 2  # of one split, so that its partial sums stay smaller than its weights
_STAGES = 4  # keeps 48 KB of weights in flight, and leaves an A100 room for two programs a multiprocessor


@triton.jit
def _product(
    count, x, x_stride, tiles, bias, out, out_stride, partials, arrivals, inputs, outputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    SPLITS: tl.constexpr, GATE: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    first, rows = tl.program_id(0) * ROWS, tl.load(count)
    if first >= rows:
        return
    tile, split = tl.program_id(1), tl.program_id(2)
    row, output, element = tl.arange(0, ROWS)[:, None], tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)[None, :]
    live = first + row < rows
    steps = (inputs + INPUTS - 1) // INPUTS
    weights = tiles + tile.to(tl.int64) * steps * (OUTPUTS * INPUTS) + output[:, None] * INPUTS + element
    values = x + (first + row) * x_stride + element

    turned = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for step in range(steps * split // SPLITS, steps * (split + 1) // SPLITS):
        block = tl.load(weights + step * (OUTPUTS * INPUTS))
        given = tl.load(values + step * INPUTS, live & (step * INPUTS + element < inputs), 0)
        turned = tl.dot(block, tl.trans(given), turned)
    sums = tl.trans(turned)

    if SPLITS > 1:
        # Whichever split arrives last adds all of them up, always in the same order.
        group = tl.program_id(0) * tl.num_programs(1) + tile
        shares = partials + (group * SPLITS * ROWS + row) * OUTPUTS + output[None, :]
        tl.store(shares + split * (ROWS * OUTPUTS), sums, live)
        tl.debug_barrier()  # one thread counts for all, and so must follow their stores
        if tl.atomic_add(arrivals + group, 1, sem="acq_rel") != SPLITS - 1:
            return
        tl.debug_barrier()
        tl.store(arrivals + group, 0)
        sums = tl.full((ROWS, OUTPUTS), 0, tl.float32)
        for share in tl.static_range(SPLITS):
            sums += tl.load(shares + share * (ROWS * OUTPUTS), live, 0, cache_modifier=".cg")

    column = tile * OUTPUTS + output[None, :]
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0)
    at = out + (first + row) * out_stride
    if GATE is not None:
        gates, ups = tl.split(tl.reshape(sums, (ROWS, OUTPUTS // 2, 2)))
        pair = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
        tl.store(at + pair, activated(gates, GATE) * ups, live & (pair < outputs // 2))
    else:
        if ADD:
            sums += tl.load(at + column, live & (column < outputs), 0)
        tl.store(at + column, sums, live & (column < outputs))


def product(
    count: torch.Tensor,
    x: torch.Tensor,
    matrix: Matrix,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: Workspace,
    *,
    gate: Function | None,
    add: bool,
) -> Launch:
    """With a `gate`, the outputs are woven pairs, and each pair gives gate(first) * second."""
    tiles, steps = matrix.tiles.shape[:2]
    splits = max(1, min(divide_up(MULTIPROCESSORS, tiles), steps // _LEAST_STEPS, _MOST_SPLITS))
    partials = arrivals = None
    if splits > 1:
        partials = workspace.get("partial sums", MAX_ROWS * tiles * splits * TILE_OUTPUTS)
        arrivals = workspace.get("arrivals", MAX_ROWS // _TILE_ROWS * tiles, dtype=torch.int32)
    sizes = matrix.inputs, matrix.outputs
    return Launch(
        _product,
        lambda rows: (divide_up(rows, _TILE_ROWS), tiles, splits),
        (count, *strided(x), matrix.tiles, bias, *strided(out), partials, arrivals, *sizes),
        {
            "ROWS": _TILE_ROWS, "OUTPUTS": TILE_OUTPUTS, "INPUTS": TILE_INPUTS,
            "SPLITS": splits, "GATE": gate, "ADD": add, "num_stages": _STAGES,
        },
    )  # fmt: skip
