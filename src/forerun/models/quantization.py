"""Quantized checkpoints that no engine can read, and that transformers would take for plain numbers."""

from collections.abc import Iterable, Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.models.weights import FLOAT_TYPES, OTHER_PARTS, Tensor

WAY_OUT = "use its unquantized weights, or a GGUF file"


def quantization_of(config: Mapping[str, Any]) -> Any:
    """The quantization_config of the model or of its text model, as it stands. None if there is none."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    return next(filter(None, (part.get("quantization_config") for part in parts)), None)


def refuse_mlx(config: Mapping[str, Any]) -> None:
    """MLX repeats its field as quantization_config, but names no method there."""
    if isinstance(own := config.get("quantization"), Mapping) and {"bits", "group_size"} <= own.keys():
        raise ForerunError(f"The model is quantized for MLX, whose weights only MLX reads; {WAY_OUT}.")


def refuse_undeclared(config: Mapping[str, Any], tensors: Iterable[Tensor]) -> None:
    """NVIDIA's older checkpoints, for one, declare their method only in a file of their own."""
    if quantization_of(config):
        return
    for each in tensors:
        is_matrix = each.name.endswith("weight") and len(each.shape) > 1 and not OTHER_PARTS.search(each.name)
        if is_matrix and each.dtype not in (*FLOAT_TYPES, "F64"):
            raise ForerunError(
                f"The model's {each.name!r:.200} is quantized to {each.dtype:.20}, and its config.json "
                f"has no quantization_config to say how; {WAY_OUT}."
            )
