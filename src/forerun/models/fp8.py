"""FP8 in safetensors, where a matrix is a tensor of codes and one of scales."""

import math
import re
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.derived import Array, Derived, Stack, constant, floats
from forerun.models.fields import Fields, Tensors
from forerun.models.finite import not_finite
from forerun.models.fp8_blocks import BLOCK, as_blocks, row_bytes
from forerun.models.fp8_config import Block, read_block
from forerun.models.graph import FP8, Weight
from forerun.models.weights import FLOAT_TYPES, Tensor

# The scales of activations and of the KV cache, and the zeros that older symmetric checkpoints keep.
_UNUSED = re.compile(
    r".*[._]((act|activation|input|output)_scale(_ub)?|(input|output|weight)_zero_point)"
    r"|.*\.(k|kv|prob|q|v)_(scale|zero_point)"
)
_SCALES = "_scale_inv", "_scale"  # both multiply the codes
_EXPONENTS = "F8_E8M0", "U8"
_POWERS = np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32("nan"))


def read_fp8(tensors: Tensors, *configs: Fields) -> None:
    """Joins each FP8 tensor with its scales, if a config is quantized. Any other quantization is refused."""
    methods = [each.group("quantization_config") for each in configs]
    if blocks := [read_block(each) for each in methods if each]:
        tensors.rewrite(partial(_joined, block=blocks[0]))


def _joined(stored: Mapping[str, Weight], block: Block | None) -> dict[str, Weight]:
    weights = {name: each for name, each in stored.items() if not _UNUSED.fullmatch(name)}
    for name, codes in list(weights.items()):
        if name.endswith(_SCALES) or not isinstance(codes, Tensor) or not codes.dtype.startswith("F8"):
            continue
        if codes.dtype != "F8_E4M3" or len(codes.shape) not in (2, 3):
            raise _unsupported(codes)
        scales = next((weights.pop(name + end) for end in _SCALES if name + end in weights), None)
        if not isinstance(scales, Tensor):
            raise ForerunError(f"The model's {codes.name!r:.200} has no scales; use the files of one model.")
        if scales.dtype not in (*FLOAT_TYPES, *_EXPONENTS):
            raise _unsupported(scales)
        weights[name] = _weight(codes, scales, _fitting_block(codes, scales, block))
    return weights


def _unsupported(tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"The cpu engine cannot read {tensor.name!r:.200}, which is {tensor.dtype:.20} of the shape "
        f"{tensor.shape!s:.60}"
    )


def _grid(codes: Tensor, block: Block) -> tuple[int, ...]:
    *experts, outputs, inputs = codes.shape
    return *experts, -(-outputs // block[0]), -(-inputs // block[1])


def _fitting_block(codes: Tensor, scales: Tensor, declared: Block | None) -> Block:
    """The scales may lack last axes of one."""
    outputs, inputs = (max(size, 1) for size in codes.shape[-2:])
    for block in (declared, (1, inputs), (outputs, inputs)):
        if block and (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape))) == _grid(codes, block):
            return block
    raise ForerunError(
        f"The model's {scales.name!r:.200} has the shape {scales.shape!s:.60}, which fits neither its "
        f"matrix of {codes.shape} nor the quantization_config; use the files of one model."
    )


def _weight(codes: Tensor, scales: Tensor, block: Block) -> Weight:
    *experts, outputs, inputs = codes.shape
    nbytes = outputs * row_bytes(inputs)

    def matrix(*expert: int) -> Derived:
        return Derived((outputs, inputs), nbytes, partial(_read, codes, scales, block, expert), FP8)

    if not experts:
        return matrix()
    return Stack(
        codes.shape,
        math.prod(experts) * nbytes,
        lambda: np.stack([matrix(expert).read() for expert in range(*experts)]),
        FP8,
        matrix=matrix,
    )


def _read(codes: Tensor, scales: Tensor, block: Block, expert: tuple[int, ...]) -> Array:
    own, grid = codes.mapped().reshape(codes.shape)[expert], _scales(scales, _grid(codes, block), expert)
    # NaN has the largest code of each sign.
    if own.max() == 0xFF or own.view(np.int8).max() == 0x7F or not np.isfinite(grid).all():
        raise not_finite()
    outputs, inputs = np.arange(own.shape[0]), np.arange(0, own.shape[1], BLOCK)
    return as_blocks(own, grid[:, inputs // block[1]][outputs // block[0]])


def _scales(scales: Tensor, grid: tuple[int, ...], expert: tuple[int, ...]) -> NDArray[np.float32]:
    if scales.dtype in _EXPONENTS:
        powers: NDArray[np.float32] = _POWERS[scales.mapped().reshape(grid)[expert]]
        return powers
    return floats(constant(scales.read().reshape(grid)[expert]))
