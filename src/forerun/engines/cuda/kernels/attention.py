"""Tree attention, in blocks of keys by absolute position.

Block b belongs to split b % SPLITS, a split takes its blocks in order, and a second kernel merges the
splits. Within a block a key takes the lane of its position, whatever slot it lies in. So a query meets the
same operands in the same order as a tree's node, in a chain or alone.

A tile's rows and the heads that share keys read a block of kept tokens together. A later block is gathered
once for each of the tile's paths, by the same loop, and changes only the queries on that path.
"""

import torch
import triton
import triton.language as tl

from forerun.engines.cuda.kernels.heads import LEAST_DOT, Heads, Layer, read_heads, slot_keys
from forerun.engines.cuda.kernels.rowwise import by_lines, lines
from forerun.engines.cuda.launch import MAX_ROWS, MULTIPROCESSORS, Launch, Workspace, divide_up, power_of_two
from forerun.engines.cuda.plan import Parts, Tile

_BLOCK_ELEMENTS = 8192  # of keys or of queries: what shared memory and registers hold
_MOST_KEYS, _MOST_QUERIES, _MOST_SPLITS = 64, 32, 16
_FIELDS = tl.constexpr(len(Tile._fields))
_FLOOR = tl.constexpr(-1e30)  # the peak before any key. Unlike -inf, it can be subtracted from itself.


@triton.jit
def _first_block(position, window, split, KEYS: tl.constexpr, SPLITS: tl.constexpr):
    """Of those in a split that a query's window has not left behind."""
    oldest = tl.maximum(position - window + 1, 0) // KEYS
    return oldest + (split + SPLITS - oldest % SPLITS) % SPLITS


@triton.jit
def _attend(
    count, positions, owners, tiles, lists, x, x_stride, rope_table, shelf, shelves, offset, window, scale,
    peaks, totals, outputs,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, SHARING: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    head, split = tl.program_id(1), tl.program_id(2)
    for index in range(tl.program_id(0), tl.load(count + 1).to(tl.int32), tl.num_programs(0)):
        tile = tiles + index * _FIELDS
        kept, depth = tl.load(tile + 2).to(tl.int32), tl.load(tile + 7).to(tl.int32)
        lowest = tl.load(tile + 3).to(tl.int32)
        start = _first_block(lowest, window, split, KEYS, SPLITS)
        if start * KEYS < kept + depth:
            table, trails = lists + tl.load(tile + 4) + shelf, lists + tl.load(tile + 5)
            paths = tl.load(tile + 6).to(tl.int32)
            query, element = tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
            row, live = tl.load(tile).to(tl.int32) + query // SHARING, query // SHARING < tl.load(tile + 1)
            own_head = head * SHARING + query % SHARING
            position = tl.load(positions + row, live, -1).to(tl.int32)
            owner = tl.load(owners + row, live, 0).to(tl.int32)
            queries = read_heads(x, x_stride, rope_table, row, own_head, live, SIZE, PADDED, PAIRS).to(DTYPE)

            blocks = ((kept + depth - 1) // KEYS - start) // SPLITS + 1
            shared = (tl.maximum(kept // KEYS - start, 0) + SPLITS - 1) // SPLITS
            peak = tl.full((QUERIES, 1), _FLOOR, tl.float32)
            total = tl.full((QUERIES, 1), 0, tl.float32)
            output = tl.full((QUERIES, PADDED), 0, tl.float32)
            for step in range(shared + (blocks - shared) * paths):
                later = tl.maximum(step - shared, 0)
                first, path = (start + (step - later + later // paths) * SPLITS) * KEYS, later % paths
                place = first + tl.arange(0, KEYS)[:, None]
                drafted = (place >= kept) & (place < kept + depth)
                slot = tl.load(trails + path * depth + place - kept, drafted, -1).to(tl.int32)
                slot = tl.where(place < kept, place, slot)
                held = (slot >= 0) & (place > lowest - window)
                at = slot_keys(table, shelves, offset, slot, held, HEADS * SIZE, PAGE, DTYPE)
                at, inside = at + head * SIZE + element, held & (element < SIZE)
                keys, values = tl.load(at, inside, 0), tl.load(at + HEADS * SIZE, inside, 0)

                age = position - first - tl.arange(0, KEYS)[None, :]
                scores = tl.dot(queries, tl.trans(keys)) * scale
                scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1)[:, None])
                weights, fading = tl.exp(scores - higher), tl.exp(peak - higher)
                # A query keeps its very bits through a block that it would not have met alone.
                met = (step < shared) | (owner == path)
                met &= (position >= first) & (position - window < first + KEYS - 1)
                output = tl.where(met, tl.dot(weights.to(DTYPE), values, output * fading), output)
                total = tl.where(met, total * fading + tl.sum(weights, 1)[:, None], total)
                peak = tl.where(met, higher, peak)

            share = (row * (HEADS * SHARING) + own_head) * SPLITS + split
            tl.store(peaks + share, peak, live)
            tl.store(totals + share, total, live)
            tl.store(outputs + share * PADDED + element, output, live)


@triton.jit
def _merge(
    count, positions, window, peaks, totals, outputs, out, heads,
    LINES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row, head, live = lines(count, heads, LINES)
    split, element = tl.arange(0, SPLITS)[None, :], tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + row, live, 0).to(tl.int32)
    met = live & (_first_block(position, window, split, KEYS, SPLITS) * KEYS <= position)
    line = row * heads + head
    share = line * SPLITS + split
    peak = tl.load(peaks + share, met, _FLOOR)
    parts = tl.load(outputs + share[:, :, None] * PADDED + element[:, None, :], met[:, :, None], 0)
    weights = tl.exp(peak - tl.max(peak, 1)[:, None])
    total = tl.sum(weights * tl.load(totals + share, met, 0), 1)[:, None]
    tl.store(
        out + line * SIZE + element, tl.sum(parts * weights[:, :, None], 1) / total, live & (element < SIZE)
    )


def tile_rows(layer: Layer, queries: torch.Tensor) -> int:
    """The most rows that one program takes, with all their heads that share a key."""
    sharing = queries.shape[1] // layer.shelf.width
    return max(1, min(_MOST_QUERIES, _BLOCK_ELEMENTS // layer.padded) // max(2, sharing))


def attend(
    count: torch.Tensor,
    plan: Parts,
    layer: Layer,
    queries: Heads,
    scale: float,
    out: torch.Tensor,
    workspace: Workspace,
) -> list[Launch]:
    heads, window = out.shape[1] // layer.head_size, layer.shelf.window
    sharing, height = heads // layer.heads, tile_rows(layer, out)
    keys = min(_MOST_KEYS, _BLOCK_ELEMENTS // layer.padded)
    splits = power_of_two(min(_MOST_SPLITS, max(1, MULTIPROCESSORS // layer.heads), divide_up(window, keys)))
    shares = MAX_ROWS * heads * splits
    peaks, totals = workspace.get("peaks", shares), workspace.get("totals", shares)
    partials = peaks, totals, workspace.get("outputs", shares * layer.padded)
    blocks = {"KEYS": keys, "SPLITS": splits}
    gathering = Launch(
        _attend,
        lambda rows: (divide_up(rows, height), layer.heads, splits),
        (
            count, plan.positions, plan.owners, plan.tiles, plan.lists, *queries.arguments, *layer.arguments,
            window, float(scale), *partials,
        ),
        {
            **layer.constants, **blocks, "PAIRS": queries.pairs, "SHARING": sharing,
            "QUERIES": max(LEAST_DOT, power_of_two(height * sharing)),
            "num_warps": 4 if layer.padded <= 128 else 8,
        },
    )  # fmt: skip
    arguments = count, plan.positions, window, *partials, out, heads
    sizes = {"SIZE": layer.head_size, "PADDED": layer.padded}
    return [gathering, by_lines(_merge, heads, splits * layer.padded, *arguments, **sizes, **blocks)]
