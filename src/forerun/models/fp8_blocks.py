"""The rows of an FP8 matrix as the core takes them: blocks, each a float32 scale and then 128 codes in E4M3.

A row's last block may have fewer codes.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK, _SCALE_BYTES = 128, 4
_SIZES = np.arange(128)
_MAGNITUDES = np.where(_SIZES < 8, _SIZES * 2, (8 + _SIZES % 8) << _SIZES // 8).astype(np.float32) / 1024
_MAGNITUDES[-1] = np.nan
_VALUES: NDArray[np.float32] = np.concatenate([_MAGNITUDES, -_MAGNITUDES], dtype=np.float32)


def row_bytes(inputs: int) -> int:
    return inputs + _SCALE_BYTES * len(range(0, inputs, BLOCK))


def as_blocks(codes: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Of [output, input] and [output, block]."""
    blocks = np.empty((*scales.shape, _SCALE_BYTES + BLOCK), np.uint8)
    blocks[..., :_SCALE_BYTES].view(np.float32)[..., 0] = scales
    blocks[..., _SCALE_BYTES:] = _cut(codes, BLOCK)
    return np.ascontiguousarray(blocks.reshape(len(codes), -1)[:, : row_bytes(codes.shape[1])])


def dequantized(rows: NDArray[np.uint8], inputs: int) -> NDArray[np.float32]:
    blocks = _cut(rows.reshape(-1, rows.shape[-1]), _SCALE_BYTES + BLOCK)
    values: NDArray[np.float32] = _VALUES[blocks[..., _SCALE_BYTES:]]
    values *= blocks[..., :_SCALE_BYTES].view(np.float32)
    return np.ascontiguousarray(values.reshape(*rows.shape[:-1], -1)[..., :inputs])


def _cut(rows: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    if missing := -rows.shape[1] % size:
        rows = np.pad(rows, [(0, 0), (0, missing)])
    return rows.reshape(len(rows), -1, size)
