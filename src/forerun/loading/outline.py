"""What decides a model's default drafter. It can be read with no tokenizer built, and so quickly."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from forerun.errors import UnsupportedError, needs_extra, no_model
from forerun.loading.found import Found
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import Hardware
from forerun.models.checkpoint import read_checkpoint, read_config
from forerun.models.families import expected_tensors, read_graph
from forerun.models.graph import Graph
from forerun.models.heads import MTP, head_kind, refuse_as_model
from forerun.models.heads.mtp import only_mtp, own_mtp
from forerun.models.quantization import refuse_mlx, refuse_undeclared
from forerun.settings.load import Name
from forerun.text.tokenizer.config import read_optional, read_templates
from forerun.text.tokenizer.tokenizer import has_vocabulary


@dataclass(frozen=True)
class Outline:
    name: Name
    config: Mapping[str, Any]
    graph: Graph | None = None  # if it runs on the cpu engine
    has_head: bool = False
    template: str = ""  # the source of its chat templates
    own_name: str = ""  # as a GGUF file states it

    @classmethod
    def of(cls, model: Found, hardware: Hardware) -> Self:
        if not isinstance(model, GraphModel) or hardware.gpu is not None:
            return cls(model.name, model.config)
        source = template.source if (template := model.tokenizer.chat_template) else ""
        return cls(model.name, model.config, model.graph, model.head is not None, source, model.own_name)

    @classmethod
    def of_folder(cls, name: str, folder: Path) -> Self:
        refuse_as_model(name, head_kind(config := read_config(folder)))
        refuse_mlx(config)
        with suppress(UnsupportedError):
            expected_tensors(config)
            if only_mtp((read := read_checkpoint(folder)).tensors):
                raise no_model(name, MTP)
            refuse_undeclared(config, read.tensors.values())
            if has_vocabulary(folder):
                inline = read_optional(folder / "tokenizer_config.json").get("chat_template")
                source = "\n".join(read_templates(folder, inline).values())
                return cls(name, config, read_graph(read), own_mtp(read) is not None, source)
        return cls(name, config)

    @classmethod
    def of_gguf(cls, name: str, path: Path) -> Self:
        with needs_extra("gguf", name):
            from forerun.models.gguf.model import read_gguf
        read = read_gguf(path)
        sources = [
            str(text) for key, text in read.metadata.items() if key.startswith("tokenizer.chat_template")
        ]
        own_name = str(read.metadata.get("general.name", ""))
        return cls(name, read.config, read.graph, read.head is not None, "\n".join(sources), own_name)
