"""A family's strict reading of a checkpoint: no field and no tensor is passed over in silence."""

import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.checkpoint import CONFIG_FILE, GENERATION_FIELDS
from forerun.models.derived import Derived, rows
from forerun.models.graph import Weight

T = TypeVar("T")

# These describe training, saving or other runtimes, or are read elsewhere.
_INERT = GENERATION_FIELDS | frozenset({
    "_attn_implementation_autoset", "_name_or_path", "_num_labels", "architectures", "attention_dropout",
    "cache_implementation", "dtype", "id2label", "initializer_range", "is_llama_config", "label2id",
    "model_type", "pretraining_tp", "task_specific_params", "torch_dtype", "transformers.js_config",
    "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache",
})  # fmt: skip


class Fields:
    """The fields of a config, or of one object in it. A null counts as absent. Errors name the `source`."""

    def __init__(self, values: Mapping[str, Any], source: str = CONFIG_FILE, prefix: str = "") -> None:
        self._values, self.source, self._prefix = dict(values), source, prefix
        self._unread = {name for name in values if name in self}

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def __bool__(self) -> bool:
        return bool(self._values)

    def __or__(self, other: "Fields") -> "Fields":
        return Fields(self._values | other._values, self.source, (other or self)._prefix)

    def assume(self, **defaults: object) -> None:
        """What transformers' class takes for a field that is left out. A null stays."""
        self._values = defaults | self._values

    def ignore(self, *names: str) -> None:
        for name in names:
            self._read(name, None)
            self._values.pop(name, None)

    def size(self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**24) -> int:
        value = self._read(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self._bad(name, value, f"a whole number from {least} to {most}")
        return value

    def sizes(self, name: str, count: int, *, least: int = 1) -> list[int]:
        """A list, or one size that stands for all."""
        if not self.is_list(name):
            return [self.size(name, least=least)] * count
        return [each.size(name, least=least) for each in self._each(name, count)]

    def integers(self, name: str, *, least: int, most: int) -> list[int]:
        """A list of from one to `most` of them."""
        values = self._read(name, None)
        if not isinstance(values, list) or not 0 < len(values) <= most:
            raise self._bad(name, values, f"a list of 1 to {most} whole numbers")
        return [each.size(name, least=least, most=most) for each in self._each(name, len(values))]

    def optional_size(self, name: str) -> int | None:
        return self.size(name) if name in self else None

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._read(name, default)
        if type(value) not in (int, float) or not (0 < value < 1e38 or (zero and value == 0)):
            raise self._bad(name, value, "a positive number")
        return float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        return [each.number(name) for each in self._each(name, count)]

    def is_list(self, name: str) -> bool:
        return isinstance(self._values.get(name), list)

    def flag(self, name: str) -> bool:
        value = self._read(name, False)
        if type(value) is not bool:
            raise self._bad(name, value, "true or false")
        return value

    def choice(self, name: str, supported: Sequence[T], default: T) -> T:
        value: T = self._read(name, default)
        if value not in supported:
            raise self._unsupported(name, value)
        return value

    def only(self, name: str, *supported: object) -> None:
        """Refuse a field that changes the arithmetic, unless it is absent or has one of these values."""
        self.choice(name, [None, *supported], None)

    def listed(self, name: str, supported: Sequence[T], default: list[T] | None = None) -> list[T]:
        """A list as long as its default, or of any length if it has none."""
        values = self._read(name, default or [])
        if not isinstance(values, list) or len(values) != len(default or values):
            raise self._bad(name, values, f"a list of {len(default)}" if default else "a list")
        if unknown := [value for value in values if value not in supported]:
            raise self._unsupported(name, unknown[0])
        return values

    def group(self, name: str) -> "Fields":
        value = self._read(name, {})
        if not isinstance(value, dict):
            raise self._bad(name, value, "an object")
        return Fields(value, self.source, f"{self._prefix}{name}.")

    def groups(self, name: str) -> list["Fields"]:
        """An object of groups, whose names mean nothing."""
        groups = self.group(name)
        if not all(isinstance(each, dict) for each in groups._values.values()):
            raise self.unsupported(name)
        return [groups.group(key) for key in groups._values]

    def numbered(self, name: str) -> dict[int, "Fields"]:
        """An object with a group for some of the layers."""
        groups = self.group(name)
        if not all(re.fullmatch(r"[0-9]{1,9}", key) for key in groups._values):
            raise self._bad(name, groups._values, "keyed by layer")
        return {int(key): groups.group(key) for key in groups._values}

    def unsupported(self, name: str) -> UnsupportedError:
        return self._unsupported(name, self._values.get(name))

    def refuse_rest(self) -> None:
        for name in sorted(self._unread):
            self.only(name)

    def finish(self) -> None:
        """Fields unknown to transformers' own class change nothing there, so they get only a warning."""
        if unknown := sorted(self._prefix + name for name in self._unread - _INERT):
            warnings.warn(f"Ignoring unknown fields of {self.source}: {', '.join(unknown)}.", stacklevel=1)

    def _read(self, name: str, default: object) -> Any:
        self._unread.discard(name)
        return self._values[name] if name in self else default

    def _each(self, name: str, count: int) -> list["Fields"]:
        values = self._read(name, None)
        if not isinstance(values, list) or len(values) != count:
            raise self._bad(name, values, f"a list of {count}")
        return [Fields({name: value}, self.source, self._prefix) for value in values]

    def _unsupported(self, name: str, value: object) -> UnsupportedError:
        shown = json.dumps(self._prefix + name)[1:-1]  # an unknown name may hold anything
        return UnsupportedError(
            f"{self.source} sets {shown:.200} to {json.dumps(value):.200}, which the cpu engine "
            "does not support"
        )

    def _bad(self, name: str, value: object, expected: str) -> ForerunError:
        shown = "missing" if value is None else json.dumps(value)
        return ForerunError(
            f"{self._prefix}{name} in {self.source} is {shown:.200}, but must be {expected}; "
            "fix it or download the model again."
        )


class Tensors:
    """A checkpoint's tensors, each of which must be taken with the shape that the config implies.

    Without a checkpoint it hands out zeros, so that a family can be tried on a config alone.
    `converted` tensors keep those changes of llama.cpp's converter that cannot be undone exactly, or not
    within quantized blocks. A family that has such tensors takes them as they are.
    """

    def __init__(
        self, tensors: Mapping[str, Weight] | None, source: str = CONFIG_FILE, *, converted: bool = False
    ) -> None:
        self.source, self.converted = source, converted
        self.taken: dict[str, tuple[int, ...]] = {}
        self._tensors = tensors
        self._unfused: dict[str, Weight] = {}
        self._spelling: Mapping[str, str] = {}
        # Older checkpoints store the rotary frequencies, which follow from the config.
        self._ignored = [r".*rotary_emb\.inv_freq"]

    def __contains__(self, name: str) -> bool:
        return self._spelled(name) in (self._tensors or ())

    def spell(self, spelling: Mapping[str, str]) -> None:
        """What a family's checkpoints write for parts of the usual names. Converted files have the usual."""
        self._spelling = {} if self.converted else spelling

    def rewrite(self, change: Callable[[Mapping[str, Weight]], Mapping[str, Weight]]) -> None:
        """From here on, the checkpoint has the tensors that `change` makes of the stored ones."""
        self._tensors = self._tensors and change(self._tensors)

    def take(self, usual: str, *shape: int) -> Weight:
        if usual in self._unfused:
            return self._unfused[usual]
        self.taken[name := self._spelled(usual)] = shape
        if self._tensors is None:
            return Derived(shape, 4 * math.prod(shape), lambda: np.zeros(shape, np.float32))
        if name not in self._tensors:
            raise self._disagree(f"they lack {name}")
        if (tensor := self._tensors[name]).shape != shape:
            raise self._disagree(f"{name} has the shape {tensor.shape}, not {shape}")
        return tensor

    def unfuse(self, at: str, fused: str, inputs: int, **outputs: int) -> None:
        """The projections in `outputs` are stored as one, each above the next. They can then be taken."""
        whole, first = self.take(f"{at}.{fused}.weight", sum(outputs.values()), inputs), 0
        for name, count in outputs.items():
            self._unfused[f"{at}.{name}.weight"] = rows(whole, first, count)
            first += count

    def ignore(self, pattern: str) -> None:
        self._ignored.append(pattern)

    def finish(self) -> None:
        for name in sorted(set(self._tensors or ()) - self.taken.keys()):
            if not re.fullmatch("|".join(self._ignored), name):
                raise self._disagree(f"it has no use for {name!r:.200}")

    def _spelled(self, name: str) -> str:
        for usual, own in self._spelling.items():
            name = name.replace(usual, own)
        return name

    def _disagree(self, cause: str) -> ForerunError:
        if self.converted:
            return ForerunError(
                f"The weights of {self.source} disagree with its metadata: {cause}; use another file."
            )
        return ForerunError(f"The weights disagree with {self.source}: {cause}; use the files of one model.")
