"""Finding a draft head for a target: its files are downloaded and checked, but no weight is read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from forerun.errors import ForerunError
from forerun.loading.found import Found, short_name
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import Hardware
from forerun.loading.heads import FoundHead, named_in_errors
from forerun.loading.outline import Outline
from forerun.loading.progress import Progress
from forerun.models.checkpoint import read_config
from forerun.models.fields import Tensors
from forerun.models.graph import Graph
from forerun.models.heads import MTP, gguf_head_kind, head_kind, require_built
from forerun.models.heads.dflash import dflash
from forerun.models.heads.head import Head
from forerun.models.heads.mtp import mtp
from forerun.models.heads.published import published_head
from forerun.models.hub import locate
from forerun.models.hub.files import HEAD_FILES, MASK_EMBEDDING
from forerun.models.hub.gguf import locate_gguf, mtp_beside, names_gguf
from forerun.models.hub.mending import with_cut_files_fetched
from forerun.models.hub.preview import Offer
from forerun.models.weights import Tensor, read_tensors
from forerun.settings.load import Name

if TYPE_CHECKING:
    from forerun.models.gguf.header import Header

_Read: TypeAlias = tuple[Head, Mapping[str, Any], list[Tensor]]  # with its config and its stored tensors


@dataclass(frozen=True)
class Terms:
    """On which a head is taken. A user who names one sets none."""

    revision: str | None = None
    most_bytes: float = math.inf  # to download
    vet: Callable[[Head], None] = lambda head: None  # it sees the head's shapes before a download


def find_head(name: Name, target: Found, hardware: Hardware, progress: Progress, terms: Terms) -> FoundHead:
    with named_in_errors(name):
        if not isinstance(target, GraphModel) or hardware.gpu is not None:
            engine = "transformers" if hardware.gpu is None else "cuda"
            raise ForerunError(
                f"A draft head needs its target on the cpu engine, and this one is on the {engine} engine; "
                "load the target with engine='cpu', or use another draft."
            )
        if target.graph.encoder is not None:
            raise ForerunError("A draft head cannot serve an encoder-decoder; use another draft.")
        read = _read_gguf if names_gguf(name) else _read_folder
        head, config, tensors = with_cut_files_fetched(
            name, progress.say, partial(read, name, target.graph, progress, terms)
        )
        terms.vet(head)
    return FoundHead(name, short_name(name), head, config, tensors, target.tokenizer)


def own_head(target: GraphModel, terms: Terms) -> FoundHead:
    assert target.head is not None
    with named_in_errors(target.name):
        terms.vet(head := target.head(target.graph))
    return FoundHead(target.name, "its MTP layer", head, target.config, target.head_tensors, target.tokenizer)


def separate_heads(target: Outline, revision: str | None) -> dict[str, str | None]:
    """The names of those that were made for this model, each with its revision. The best comes first."""
    heads: dict[str, str | None] = {}
    # Gemma's files of that name hold its assistant.
    has_mtp = not target.has_head and target.graph and str(target.graph.family).startswith("qwen3_5")
    if has_mtp and names_gguf(target.name) and (side_file := mtp_beside(target.name, revision)):
        heads[side_file] = revision
    names = short_name(target.name), target.own_name
    if published := published_head(target.config, target.template, names):
        heads[published] = None
    return heads


def _build(kind: str, config: Mapping[str, Any], tensors: Tensors, target: Graph) -> Head:
    return (mtp if kind == MTP else dflash)(config, tensors, target)


def _read_folder(name: Name, target: Graph, progress: Progress, terms: Terms) -> _Read:
    def build(folder: Path, read: Callable[[Path], Mapping[str, Tensor] | None]) -> _Read:
        if (folder / MASK_EMBEDDING).exists():
            raise ForerunError(f"Forerun does not read a head's {MASK_EMBEDDING}; use another head.")
        config = read_config(folder)
        require_built(kind := head_kind(config) or MTP)  # which may have its target's config
        stored = read(folder)
        return _build(kind, config, Tensors(stored), target), config, list((stored or {}).values())

    def vet(folder: Path) -> None:
        terms.vet(build(folder, lambda folder: None)[0])

    def preview(folder: Path, offer: Offer) -> None:
        terms.vet(build(folder, lambda folder: offer.tensors)[0])

    folder = locate(
        name, announce=progress.say, vet=vet, preview=preview, files=HEAD_FILES, most_bytes=terms.most_bytes
    )
    return build(folder, read_tensors)


def _read_gguf(name: Name, target: Graph, progress: Progress, terms: Terms) -> _Read:
    def build(parts: Sequence["Header"]) -> _Read:
        # These need the gguf extra, whose absence `locate_gguf` reports.
        from forerun.models.gguf.dflash import read_dflash
        from forerun.models.gguf.model import read_mtp

        metadata, stored = (
            parts[0].metadata,
            {key: each for part in parts for key, each in part.tensors.items()},
        )
        require_built(kind := gguf_head_kind(metadata, stored) or MTP)
        read = read_mtp if kind == MTP else read_dflash
        config, tensors = read(metadata, stored, short_name(name))
        return _build(kind, config, tensors, target), config, list(stored.values())

    path = locate_gguf(
        name,
        revision=terms.revision,
        announce=progress.say,
        preview=lambda parts: terms.vet(build(parts)[0]),
        heads=True,
        most_bytes=terms.most_bytes,
    )
    from forerun.models.gguf.parts import read_parts

    return build(read_parts(path))
