"""Weights on the device, in tiles that a program reads from end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from forerun.engines.cuda.launch import divide_up
from forerun.models.graph import Weight

TILE_OUTPUTS, TILE_INPUTS = 128, 64
_UPLOAD_ROWS = 32 * TILE_OUTPUTS  # so that loading needs little room beside the weights


@dataclass(frozen=True)
class Matrix:
    tiles: torch.Tensor  # [output / 128][input / 64][output % 128][input % 64], padded with zeros
    outputs: int
    inputs: int


def pack(weights: Sequence[Weight], dtype: torch.dtype, place: torch.device, *, woven: bool) -> Matrix:
    """One matrix of all the weights' rows: one weight after another, or if `woven`, a row of each in turn."""
    outputs, inputs = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    shape = divide_up(outputs, TILE_OUTPUTS), divide_up(inputs, TILE_INPUTS), TILE_OUTPUTS, TILE_INPUTS
    tiles = torch.zeros(shape, dtype=dtype, device=place)
    rows = torch.arange(outputs, device=place)
    if woven:
        rows = rows.view(-1, len(weights)).T.flatten()
    for weight, own in zip(weights, rows.split([weight.shape[0] for weight in weights]), strict=True):
        _upload(weight, tiles, own)
    return Matrix(tiles, outputs, inputs)


def _upload(weight: Weight, tiles: torch.Tensor, rows: torch.Tensor) -> None:
    array, width = weight.read(), tiles.shape[1] * TILE_INPUTS
    for start in range(0, len(rows), _UPLOAD_ROWS):
        # A copy, because torch takes no array that is mapped read-only.
        values = torch.from_numpy(np.array(array[start : start + _UPLOAD_ROWS], order="C"))
        values = values.view(torch.bfloat16) if weight.dtype == "BF16" else values
        values = values.to(tiles.device).to(tiles.dtype)
        padded = torch.nn.functional.pad(values, (0, width - values.shape[1]))
        to = rows[start : start + _UPLOAD_ROWS]
        tiles[to // TILE_OUTPUTS, :, to % TILE_OUTPUTS] = padded.view(len(to), -1, TILE_INPUTS)
