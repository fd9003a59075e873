"""A family's strict reading of a checkpoint: no field and no tensor is passed over in silence."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.weights import Tensor

# These describe training, saving or other runtimes, or are read elsewhere.
_INERT = frozenset({
    "_attn_implementation_autoset", "_name_or_path", "architectures", "attention_dropout", "bos_token_id",
    "dtype", "eos_token_id", "initializer_range", "is_llama_config", "model_type", "pad_token_id",
    "pretraining_tp", "torch_dtype", "transformers.js_config", "transformers_version", "use_cache",
})  # fmt: skip


class Fields:
    """The fields of config.json, or of one object in it. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._unread = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    def size(self, name: str, default: int | None = None) -> int:
        value = self._unread.pop(name, default)
        if type(value) is not int or not 0 < value <= 2**24:
            raise self._bad(name, value, "a whole number from 1 to 16777216")
        return value

    def number(self, name: str, default: float) -> float:
        value = self._unread.pop(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._bad(name, value, "a positive number")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self._unread.pop(name, False)
        if type(value) is not bool:
            raise self._bad(name, value, "true or false")
        return value

    def group(self, name: str) -> "Fields":
        value = self._unread.pop(name, {})
        if not isinstance(value, dict):
            raise self._bad(name, value, "an object")
        return Fields(value, f"{self._prefix}{name}.")

    def only(self, name: str, *supported: object) -> None:
        """Refuse a field that changes the arithmetic, unless it is absent or has one of these values."""
        if name in self._unread and (value := self._unread.pop(name)) not in supported:
            raise UnsupportedError(
                f"config.json sets {self._prefix}{name} to {json.dumps(value):.200}, which the native engine "
                "does not support"
            )

    def finish(self) -> None:
        """Fields unknown to transformers' own class change nothing there, so they get only a warning."""
        if unknown := sorted(self._prefix + name for name in self._unread.keys() - _INERT):
            warnings.warn(f"Ignoring unknown fields of config.json: {', '.join(unknown)}.", stacklevel=1)

    def _bad(self, name: str, value: object, expected: str) -> ForerunError:
        return ForerunError(
            f"{self._prefix}{name} in config.json is {json.dumps(value)}, but must be {expected}; "
            "fix it or download the model again."
        )


class Tensors:
    """A checkpoint's tensors, each of which must be taken with the shape that the config implies."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._untaken = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise self._disagree(f"they lack {name}")
        tensor = self._untaken.pop(name)
        if tensor.shape != shape:
            raise self._disagree(f"{name} has the shape {tensor.shape}, not {shape}")
        return tensor

    def finish(self) -> None:
        # Older checkpoints store the rotary frequencies, which follow from the config.
        if extra := [name for name in self._untaken if not name.endswith("rotary_emb.inv_freq")]:
            raise self._disagree(f"it has no use for {min(extra)!r}")

    def _disagree(self, cause: str) -> ForerunError:
        return ForerunError(f"The weights disagree with config.json: {cause}; use the files of one model.")
