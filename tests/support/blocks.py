"""Random weights in GGUF's block types. The gguf package can quantize to only a few of them."""

import gguf
import numpy as np

from forerun.models.derived import Derived

# Which of a block's pairs of bytes are scales, where it is not the first alone.
HALVES = {"Q4_1": [0, 1], "Q5_1": [0, 1], "Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [104]}
HALVES |= {"Q2_K": [40, 41], "Q3_K": [54]}


def block_size(dtype):
    """Its weights and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]


def scales(blocks, dtype):
    """The halves of some [block, byte], as [block, scale]."""
    if dtype == "IQ1_M":
        nibbles = blocks.view(np.uint16)[:, -4:] >> 12
        return (nibbles << np.arange(0, 16, 4)).sum(1, keepdims=True).astype(np.uint16).view(np.float16)
    return blocks.view(np.float16)[:, HALVES.get(dtype, [0])]


def set_scales(blocks, dtype, values):
    halves = np.broadcast_to(values, scales(blocks, dtype).shape).astype(np.float16)
    if dtype == "IQ1_M":
        shorts = blocks.view(np.uint16)[:, -4:]
        shorts[:] = shorts & 0x0FFF | (halves.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 12
    else:
        blocks.view(np.float16)[:, HALVES.get(dtype, [0])] = halves


def random_blocks(dtype, outputs, inputs, seed=0):
    """Every bit but the scales' is random. The weights' root mean square is near 1 / sqrt(inputs)."""
    rng, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[dtype]
    weights, size = block_size(dtype)
    blocks = rng.integers(0, 256, (outputs, inputs // weights, size), np.uint8)
    rows = blocks.reshape(outputs, -1)
    if dtype == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 3 + 124 - inputs.bit_length() // 2
    else:
        each = blocks.reshape(-1, size)
        set_scales(each, dtype, rng.normal(0, 1, scales(each, dtype).shape))
        set_scales(
            each, dtype, scales(each, dtype) * np.float32(inputs**-0.5 / gguf.dequantize(rows, kind).std())
        )
    return Derived((outputs, inputs), rows.nbytes, lambda: rows, dtype)
