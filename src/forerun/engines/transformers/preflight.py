"""What transformers would find out only while it loads the weights, and so after their download."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from forerun.engines.transformers.quiet import quietly
from forerun.engines.transformers.weights import misshapen
from forerun.errors import ForerunError, one_line
from forerun.models.quantization import WAY_OUT, quantization_of
from forerun.models.weights import Tensor


def require_quantizer(config: Mapping[str, Any]) -> None:
    """Each method needs packages of its own, and some a GPU."""
    if not (method := quantization_of(config)):
        return
    with quietly("transformers cannot read the model's quantization_config"):
        try:
            quantizer = AutoHfQuantizer.from_config(dict(method), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        except (ImportError, RuntimeError) as error:
            raise ForerunError(
                f"The model's quant_method is {method.get('quant_method', 'bitsandbytes')!r:.60}, which "
                f"transformers cannot run here ({one_line(error):.300}); {WAY_OUT}."
            ) from error


def skeleton(loader: Any, folder: Path, trust_remote_code: bool) -> Any:
    """The model with no memory for its weights. Building it finds a bad config or a missing package."""
    with quietly("transformers cannot build the model"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return loader.from_config(config, trust_remote_code=trust_remote_code)


def require_sizes(model: Any, tensors: Iterable[Tensor]) -> None:
    """Of those that keep their names in the `skeleton`. transformers may still transpose one as it loads."""
    own, prefix = model.state_dict(), f"{model.base_model_prefix}."
    for each in tensors:
        expected = own.get(each.name, own.get(prefix + each.name))
        if expected is not None and expected.numel() != math.prod(each.shape):
            raise misshapen("The model's weights", each.name, each.shape, expected.shape)
