"""What adapter_config.json says about a merge. The adapter's tensors tell which modules change."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.files import read_object

ADAPTER_CONFIG = "adapter_config.json"
_MOST_PATTERNS, _MOST_REPEATS = 4096, 3

_READ = {
    "alpha_pattern", "base_model_name_or_path", "ensure_weight_tying", "init_lora_weights", "lora_alpha",
    "modules_to_save", "peft_type", "r", "rank_pattern", "revision", "task_type", "trainable_token_indices",
    "use_dora", "use_rslora",
}  # fmt: skip
_INERT = {
    # The tensors show what these did. peft itself overrules fan_in_fan_out by each layer's kind.
    "bias", "exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform", "lora_bias",
    "modules_to_tie", "target_modules", "target_modules_to_tie",
    # These count only in training, or beside a field that is refused.
    "astra_config", "auto_mapping", "corda_config", "eva_config", "inference_mode", "loftq_config",
    "lora_dropout", "lora_ga_config", "megatron_core", "merge_weights", "peft_version", "qalora_group_size",
    "runtime_config", "unsloth_load_in_4bit", "unsloth_training_method", "velora_config",
}  # fmt: skip
MERGE_IT = "merge it with peft's merge_and_unload, and load the result"
_USE_ANOTHER = "use a plain LoRA adapter"
_WAYS_OUT = {
    "alora_invocation_tokens": f"it acts only after those tokens, so {_USE_ANOTHER}",
    "arrow_config": f"it routes each token among adapters, so {_USE_ANOTHER}",
    "init_lora_weights": f"that changes the base's weights, so convert it to plain LoRA, or {MERGE_IT}",
    "task_type": "use an adapter for generating text",
}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "init_lora_weights": (None, True, False, "eva", "gaussian", "mica", "nora", "orthogonal"),
}


@dataclass(frozen=True)
class AdapterConfig:
    path: Path
    fields: Mapping[str, Any]  # those that decide the merge
    base: str | None
    revision: str | None  # the base's
    rank: int | None  # None if it differs among the modules
    alphas: list[tuple[re.Pattern[str], float]]  # the first that matches a module's name counts
    rank_stabilized: bool
    dora: bool
    keeps_tied: bool
    copied: tuple[str, ...]  # the endings of the modules that were trained as copies of the base's
    tokens: Mapping[str, list[int]]  # the rows that were trained, by the ending of a table's name

    def scale(self, module: str, rank: int) -> float:
        alpha = next(alpha for pattern, alpha in self.alphas if pattern.fullmatch(module))
        return alpha / (math.sqrt(rank) if self.rank_stabilized else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    fields = read_object(path := folder / ADAPTER_CONFIG)
    refused = [name for name, values in _SUPPORTED.items() if fields.get(name) not in values]
    for name in refused + [name for name, value in fields.items() if value and name not in _READ | _INERT]:
        raise ForerunError(
            f"{path} sets {json.dumps(name)[1:-1]:.100} to {json.dumps(fields.get(name)):.100}, which "
            f"Forerun cannot merge; {_WAYS_OUT.get(name, MERGE_IT)}."
        )

    def checked(name: str, value: Any, *kinds: type) -> Any:
        if type(value) not in kinds or (float in kinds and not abs(value) < 1e30):
            raise ForerunError(f"{name} in {path} cannot be {json.dumps(value):.100}; fix it.")
        return value

    def field(name: str, default: Any, *kinds: type) -> Any:
        return default if fields.get(name) is None else checked(name, fields[name], *kinds or [type(default)])

    def each(name: str, values: Any, kind: type) -> list[Any]:
        return [checked(name, value, kind) for value in checked(name, values, list)]

    if len(patterns := field("alpha_pattern", {})) > _MOST_PATTERNS:
        raise ForerunError(f"alpha_pattern in {path} has over {_MOST_PATTERNS:,} entries; {MERGE_IT}.")
    alphas = [(_pattern(key, path), checked("alpha_pattern", patterns[key], int, float)) for key in patterns]
    tokens = field("trainable_token_indices", {}, dict, list)
    return AdapterConfig(
        path,
        fields={name: fields.get(name) for name in sorted(_READ - {"base_model_name_or_path", "revision"})},
        base=field("base_model_name_or_path", "") or None,
        revision=field("revision", "") or None,
        rank=None if field("rank_pattern", {}) else field("r", 8),
        alphas=[*alphas, (re.compile(".*", re.DOTALL), field("lora_alpha", 8, int, float))],
        rank_stabilized=field("use_rslora", False),
        dora=field("use_dora", False),
        keeps_tied=field("ensure_weight_tying", False),
        copied=tuple(each("modules_to_save", field("modules_to_save", []), str)),
        tokens={
            table: each("trainable_token_indices", ids, int)
            for table, ids in (tokens if isinstance(tokens, dict) else {"": tokens}).items()
        },
    )


def _pattern(key: str, path: Path) -> re.Pattern[str]:
    """It matches a name's last parts. One that could take exponential time is refused."""
    if re.search(r"\)[*+{]", key) or len(re.findall(r"[*+{]|(?<!\()\?|\([^()]*\|", key)) > _MOST_REPEATS:
        raise ForerunError(
            f"alpha_pattern in {path} has the too intricate pattern {key!r:.100}; simplify it."
        )
    try:
        return re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError) as error:
        raise ForerunError(f"alpha_pattern in {path} has the bad pattern {key!r:.100}; fix it.") from error
