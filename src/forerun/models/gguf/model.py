"""A model in GGUF files, read as far as its graph. No matrix is in memory until its tensor is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.families import build_graph
from forerun.models.fields import Tensors
from forerun.models.gguf.configs import read_config
from forerun.models.gguf.configs.keys import Config, Stored
from forerun.models.gguf.expansion import expand
from forerun.models.gguf.header import Header
from forerun.models.gguf.parts import read_parts
from forerun.models.gguf.sampling import generation_config
from forerun.models.gguf.tensors import is_mtp, named_mtp_tensors, named_tensors
from forerun.models.graph import Graph
from forerun.models.heads import MTP, gguf_head_kind, refuse_as_model
from forerun.models.heads.head import Head
from forerun.models.heads.mtp import mtp
from forerun.models.weights import Tensor

_SIDE_FILES = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a projector"}


@dataclass(frozen=True)
class GgufModel:
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(repr=False)
    graph: Graph = field(repr=False)
    tensors: Sequence[Tensor] = field(repr=False)  # without the MTP layer's
    head: Callable[[Graph], Head] | None = field(repr=False)  # reads the file's MTP layer for a target
    head_tensors: Sequence[Tensor] = field(repr=False)


def read_gguf(path: Path, parts: Sequence[Header] = ()) -> GgufModel:
    """`parts` are the headers of files that are not on the disk."""
    parts, origin = parts or read_parts(path), str(path)
    metadata = parts[0].metadata
    stored = {name: each for part in parts for name, each in part.tensors.items()}
    architecture = str(metadata.get("general.architecture"))
    if side := _SIDE_FILES.get("mmproj" if architecture == "clip" else str(metadata.get("general.type"))):
        raise ForerunError(f"{path} is {side}, and no model; give the file of a whole model.")
    refuse_as_model(path, MTP if is_mtp_file(metadata, stored) else gguf_head_kind(metadata, stored))
    try:
        config = read_config(architecture, metadata, stored, origin)
        own = {name: each for name, each in stored.items() if not is_mtp(name, config)}
        tensors = Tensors(expand(named_tensors(own, config), origin), origin, converted=True)
        graph = build_graph(config, tensors)
    except UnsupportedError as error:
        # No other engine reads these files.
        raise ForerunError(f"{error}; use another model, or this one's safetensors version.") from error
    rest = [each for name, each in stored.items() if name not in own]
    head = partial(_own_head, metadata, stored, origin) if rest else None
    generation = generation_config(metadata, origin)
    return GgufModel(config, generation, metadata, graph, list(own.values()), head, rest)


def is_mtp_file(metadata: Mapping[str, Any], stored: Stored) -> bool:
    """Whether it is a side file, which has an MTP layer and none of the target's layers."""
    declared = metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers")
    blocks = {name.split(".")[1] for name in stored if name.startswith("blk.")}
    return bool(declared) and bool(blocks) and "0" not in blocks


def read_mtp(metadata: Mapping[str, Any], stored: Stored, origin: str) -> tuple[Config, Tensors]:
    """What `mtp` takes, from a side file or from the target's own."""
    config = read_config(str(metadata.get("general.architecture")), metadata, stored, origin)
    return config, Tensors(expand(named_mtp_tensors(stored, config), origin), origin, converted=True)


def _own_head(metadata: Mapping[str, Any], stored: Stored, origin: str, target: Graph) -> Head:
    return mtp(*read_mtp(metadata, stored, origin), target)
