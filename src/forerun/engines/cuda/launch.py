"""A kernel with its arguments, and the device memory that launches share."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

PADDED_ROWS = (1, 8, 16, 32, 64, 128, 256)
"""Each has a CUDA graph. A pass replays the smallest that holds it."""
MAX_ROWS = PADDED_ROWS[-1]
MULTIPROCESSORS = 132
"""An H100's. Sums are split to fill so many on every card, so that a split follows from shapes alone."""

_ELEMENTS = 4096  # of a program that only streams: 32 for each of its threads


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Callable[[int], tuple[int, ...]]  # for a padded row count
    arguments: tuple[object, ...]
    constants: Mapping[str, object]

    @property
    def options(self) -> dict[str, object]:
        # A multiply and an add that were fused for one row of a tile and not for another would differ.
        return {**self.constants, "enable_fp_fusion": False}

    def __call__(self, rows: int) -> None:
        self.kernel[self.grid(rows)](*self.arguments, **self.options)


class Workspace:
    """Tensors that never move, since the graphs hold their addresses. Each starts as zeros."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def get(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (key := (name, shape, dtype)) not in self._tensors:
            self._tensors[key] = torch.zeros(shape, dtype=dtype, device=self._place)
        return self._tensors[key]


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lines_of(size: int) -> int:
    """How many vectors of this size one program takes."""
    return max(1, _ELEMENTS // power_of_two(size))
