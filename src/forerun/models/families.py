"""Which family reads which checkpoint."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import UnsupportedError
from forerun.models.checkpoint import Checkpoint
from forerun.models.fields import Fields, Tensors
from forerun.models.graph import Graph
from forerun.models.llama import Llama

_FAMILIES = {"llama": ("LlamaForCausalLM", Llama)}


def read_family(config: Mapping[str, Any]) -> Llama:
    """Refuses what we cannot run from the config alone, before any weight is downloaded."""
    kind = str(config.get("model_type"))
    if kind not in _FAMILIES:
        raise UnsupportedError(f"The native engine does not know the architecture {kind!r}")
    architecture, family = _FAMILIES[kind]
    fields = Fields(config)
    fields.only("architectures", [architecture], [])
    fields.only("quantization_config")
    fields.only("auto_map")
    model = family.read(fields)
    fields.finish()
    return model


def read_graph(checkpoint: Checkpoint) -> Graph:
    tensors = Tensors(checkpoint.tensors)
    graph = read_family(checkpoint.config).graph(tensors)
    tensors.finish()
    return graph
