"""A model's folder, read: its two configs and the list of its tensors."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.files import read_object
from forerun.models.weights import Tensor, read_tensors

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """What a folder declares. No weight is in memory until its tensor is read."""

    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tensors: Mapping[str, Tensor] = field(repr=False)
    end_token_ids: frozenset[int] = field(init=False)

    def __post_init__(self) -> None:
        # Chat models often name the end of a text in one file, and the end of a turn in the other.
        ids = end_token_ids(self.config, self.folder / CONFIG_FILE)
        if isinstance(text_config := self.config.get("text_config"), dict):
            ids |= end_token_ids(text_config, self.folder / CONFIG_FILE)
        ids |= end_token_ids(self.generation_config, self.folder / GENERATION_CONFIG_FILE)
        object.__setattr__(self, "end_token_ids", ids)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Read the configs and the weight files' headers."""
    config = read_config(folder)
    path = folder / GENERATION_CONFIG_FILE
    generation_config = read_object(path) if path.exists() else {}
    return Checkpoint(folder, config, generation_config, read_tensors(folder))


def read_config(folder: Path) -> dict[str, Any]:
    """Read config.json, which needs no other file beside it."""
    if not os.path.lexists(folder / CONFIG_FILE):
        cause = f"has no {CONFIG_FILE}" if any(folder.glob("*")) else "is empty"
        raise ForerunError(f"{folder} {cause}; give the folder that holds {CONFIG_FILE} and the weights.")
    return read_object(folder / CONFIG_FILE)


def end_token_ids(config: Mapping[str, Any], path: Path | str) -> frozenset[int]:
    declared = config.get("eos_token_id")
    if declared is None:
        return frozenset()
    ids = declared if isinstance(declared, list) else [declared]
    # isinstance would let true and false through.
    if not all(type(token) is int and token >= 0 for token in ids):
        raise ForerunError(
            f"eos_token_id in {path} is {json.dumps(declared)}; make it a token id, a list of them or null."
        )
    return frozenset(ids)
