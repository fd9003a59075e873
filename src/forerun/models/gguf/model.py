"""A model in GGUF files, read as far as its graph. No matrix is in memory until its tensor is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.families import build_graph
from forerun.models.fields import Tensors
from forerun.models.gguf.configs import read_config
from forerun.models.gguf.expansion import expand
from forerun.models.gguf.parts import read_parts
from forerun.models.gguf.sampling import generation_config
from forerun.models.gguf.tensors import named_tensors
from forerun.models.graph import Graph
from forerun.models.weights import Tensor

_SIDE_FILES = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a projector"}


@dataclass(frozen=True)
class GgufModel:
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(repr=False)
    graph: Graph = field(repr=False)
    tensors: Sequence[Tensor] = field(repr=False)


def read_gguf(path: Path) -> GgufModel:
    parts, origin = read_parts(path), str(path)
    metadata = parts[0].metadata
    stored = {name: each for part in parts for name, each in part.tensors.items()}
    architecture = str(metadata.get("general.architecture"))
    if side := _SIDE_FILES.get("mmproj" if architecture == "clip" else str(metadata.get("general.type"))):
        raise ForerunError(f"{path} is {side}, and no model; give the file of a whole model.")
    try:
        config = read_config(architecture, metadata, stored, origin)
        tensors = Tensors(expand(named_tensors(stored, config), origin), origin, converted=True)
        graph = build_graph(config, tensors)
    except UnsupportedError as error:
        # No other engine reads these files.
        raise ForerunError(f"{error}; use another model, or this one's safetensors version.") from error
    return GgufModel(config, generation_config(metadata, origin), metadata, graph, list(stored.values()))
