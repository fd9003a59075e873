"""The core's table of formats, against Python's list and the gguf package."""

import gguf

from forerun.engines.cpu.lowering import BLOCK_SIZES
from forerun.models.graph import BLOCK_TYPES
from forerun.models.weights import FLOAT_TYPES


def test_the_core_has_each_type_that_a_weight_may_keep_in_its_true_size():
    names = [*FLOAT_TYPES, *BLOCK_TYPES]
    sizes = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] for name in names}
    ours = {"Q8_B": sizes["Q8_0"], "F16_F32": sizes["F16"], "BF16_F32": sizes["BF16"], "FP8": (128, 132)}
    assert sizes | ours == BLOCK_SIZES
