"""Types that have no kernel, such as the ternary ones. As they are read, they become float32."""

import math
import warnings
from collections.abc import Mapping

import gguf
import numpy as np

from forerun.errors import ForerunError
from forerun.models.derived import Derived
from forerun.models.graph import BLOCK_TYPES, Weight
from forerun.models.weights import FLOAT_TYPES


def expand(tensors: Mapping[str, Weight], origin: str) -> dict[str, Weight]:
    foreign = {name: each for name, each in tensors.items() if each.dtype not in (*FLOAT_TYPES, *BLOCK_TYPES)}
    kinds = sorted({each.dtype for each in foreign.values()})
    if unreadable := [kind for kind in kinds if not _expandable(kind)]:
        raise ForerunError(
            f"{origin} has weights in {', '.join(unreadable)}, which Forerun cannot read; "
            "use another quantization, such as Q4_K_M."
        )
    expanded = {name: _expanded(each) for name, each in foreign.items()}
    if expanded:
        before, after = (sum(each.nbytes for each in group.values()) / 1e9 for group in (foreign, expanded))
        warnings.warn(
            f"{origin} has weights in {', '.join(kinds)}, which are expanded to float32: they take "
            f"{after:.3g} GB of memory in place of {before:.3g} GB. A Q4_K_M or Q8_0 file runs as it is.",
            stacklevel=1,
        )
    return {**tensors, **expanded}


def _expandable(dtype: str) -> bool:
    """The package has no list of these."""
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _expanded(weight: Weight) -> Weight:
    kind = gguf.GGMLQuantizationType[weight.dtype]
    return Derived(weight.shape, 4 * math.prod(weight.shape), lambda: gguf.dequantize(weight.read(), kind))
