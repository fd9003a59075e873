"""Heads on their way into attention: they get RoPE as they are read, and keys go to the KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.decoding.memory import PAGE
from forerun.engines.cuda.cache import Shelf
from forerun.engines.cuda.kernels.rowwise import by_lines, lines, strided
from forerun.engines.cuda.launch import Launch, power_of_two
from forerun.engines.cuda.plan import Parts

LEAST_DOT = 16  # the shortest side of a tensor core's operand


class Heads(NamedTuple):
    """With a `rope_table`, RoPE has yet to be applied to the values."""

    values: torch.Tensor
    rope_table: torch.Tensor | None

    @property
    def arguments(self) -> tuple[object, ...]:
        return *strided(self.values), self.rope_table

    @property
    def pairs(self) -> int:
        return 0 if self.rope_table is None else self.rope_table.shape[1] // 2


@dataclass(frozen=True)
class Layer:
    """Where one layer's keys and values lie."""

    shelf: Shelf
    shelf_index: int
    shelves: int
    index: int  # on its shelf
    head_size: int
    dtype: torch.dtype

    @property
    def heads(self) -> int:
        return self.shelf.width // self.head_size

    @property
    def padded(self) -> int:
        return max(LEAST_DOT, power_of_two(self.head_size))

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.shelf_index, self.shelves, self.index * PAGE * 2 * self.shelf.width

    @property
    def constants(self) -> dict[str, object]:
        dtype = tl.bfloat16 if self.dtype == torch.bfloat16 else tl.float16
        return {
            "HEADS": self.heads,
            "SIZE": self.head_size,
            "PADDED": self.padded,
            "PAGE": PAGE,
            "DTYPE": dtype,
        }


@triton.jit
def read_heads(
    x, stride, rope_table, row, head, live, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr
):
    element = tl.arange(0, PADDED)[None, :]
    at = x + row * stride + head * SIZE
    values = tl.load(at + element, live & (element < SIZE), 0).to(tl.float32)
    if PAIRS > 0:
        rotary = live & (element < 2 * PAIRS)
        partners = tl.load(at + (element + PAIRS) % (2 * PAIRS), rotary, 0).to(tl.float32)
        cosine = rope_table + row * (2 * PAIRS) + element % PAIRS
        sines = tl.load(cosine + PAIRS, rotary, 0)
        values = values * tl.load(cosine, rotary, 1) + partners * tl.where(element < PAIRS, -sines, sines)
    return values


@triton.jit
def slot_keys(
    table, shelves, offset, slot, live, WIDTH: tl.constexpr, PAGE: tl.constexpr, DTYPE: tl.constexpr
):
    """Pointers to the keys of a column of slots. Their values lie WIDTH further."""
    page = tl.load(table + slot // PAGE * shelves, live, 0).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(page, (16, 16)) + offset + slot % PAGE * (2 * WIDTH)


@triton.jit
def _write_kv(
    count, slots, tables, lists, keys, key_stride, rope_table, values, value_stride, shelf, shelves, offset,
    LINES: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    row, head, live = lines(count, HEADS, LINES)
    key = read_heads(keys, key_stride, rope_table, row, head, live, SIZE, PADDED, PAIRS)
    value = read_heads(values, value_stride, None, row, head, live, SIZE, PADDED, 0).to(DTYPE).to(tl.float32)
    table, slot = lists + tl.load(tables + row, live, 0) + shelf, tl.load(slots + row, live, 0)
    element = tl.arange(0, PADDED)[None, :]
    at = slot_keys(table, shelves, offset, slot, live, HEADS * SIZE, PAGE, DTYPE) + head * SIZE + element
    # 0 times NaN would reach rows that only mask this slot. So the key, whose score they drop, carries it.
    sound = tl.abs(value) < float("inf")
    tl.store(at, tl.where(sound, key, float("nan")), live & (element < SIZE))
    tl.store(at + HEADS * SIZE, tl.where(sound, value, 0), live & (element < SIZE))


def write_kv(plan: Parts, layer: Layer, keys: Heads, values: torch.Tensor) -> Launch:
    arguments = plan.counts, plan.slots, plan.tables, plan.lists, *keys.arguments, *strided(values)
    # Each element of a key comes with its partner, a cosine and a sine.
    return by_lines(
        _write_kv,
        layer.heads,
        4 * layer.padded,
        *arguments,
        *layer.arguments,
        PAIRS=keys.pairs,
        **layer.constants,
    )
