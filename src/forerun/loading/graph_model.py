"""A model for the cpu and cuda engines, which both run a graph. It is read from a folder or from GGUF."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.decoding.engine import Engine
from forerun.engines.cpu.encoder_decoder import EncoderDecoder
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.lowering import missing_bytes
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import UnsupportedError, no_model
from forerun.loaded import Started
from forerun.loading.adapters import tokenizer_folder
from forerun.loading.fingerprints import adapter_digest, release_digest, weights_digest
from forerun.loading.found import DownloadTerms, ordinary_tokens, short_name
from forerun.loading.hardware import Hardware
from forerun.loading.progress import Progress
from forerun.models.adapter.files import Adapter
from forerun.models.adapter.merge import merged_checkpoint, require_plain
from forerun.models.checkpoint import Checkpoint, read_checkpoint, read_config, read_generation_config
from forerun.models.digest import digest
from forerun.models.families import expected_tensors, has_adopted_code, read_graph
from forerun.models.finite import NotFiniteError, not_finite, require_finite, saturating
from forerun.models.graph import UNLIMITED, Bits, Graph
from forerun.models.heads import MTP, head_kind, refuse_as_model
from forerun.models.heads.head import Head
from forerun.models.heads.mtp import only_mtp, own_mtp
from forerun.models.hub import locate
from forerun.models.hub.gguf import locate_gguf, names_gguf
from forerun.models.hub.preview import Offer
from forerun.models.quantization import refuse_mlx, refuse_undeclared
from forerun.models.weights import Tensor
from forerun.models.zeros import refuse_holes
from forerun.settings.load import LoadOptions, Name
from forerun.text.tokenizer.tokenizer import FileTokenizer, Tokenizer, has_vocabulary

if TYPE_CHECKING:
    from forerun.models.gguf.header import Header


@dataclass(frozen=True)
class GraphModel:
    name: Name
    config: Mapping[str, Any]
    graph: Graph
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    tensors: Sequence[Tensor]
    end_tokens: frozenset[int] = frozenset()  # besides the tokenizer's
    offset_gains: bool = False  # norms store their gains less one
    head: Callable[[Graph], Head] | None = None  # reads the MTP layer that its own files hold
    head_tensors: Sequence[Tensor] = ()
    own_name: str = ""  # as a GGUF file states it
    adapter: Adapter | None = None
    needs_fingerprint: bool = True

    def weight_bytes(self, hardware: Hardware, draft_bits: Bits = None) -> int:
        if hardware.gpu is None:
            return missing_bytes(self.graph, hardware.machine, draft_bits)
        from forerun.engines.cuda.loading import weight_bytes

        return weight_bytes(self.graph)

    def start(self, hardware: Hardware, progress: Progress, draft_bits: Bits = None) -> Started:
        started = self.start_unchecked(hardware, progress, draft_bits)
        # These checks come second because the engine has left the files in the page cache.
        refuse_holes(self.tensors, ordinary_tokens(self.tokenizer), gains_may_be_zero=self.offset_gains)
        with self._named_in_errors():
            require_finite(saturating(self.graph), hardware.machine.threads)
        return started

    def start_unchecked(self, hardware: Hardware, progress: Progress, draft_bits: Bits) -> Started:
        """Enough for a self-draft, whose files the target's start has checked for damage."""
        graph, machine, gpu, title = self.graph, hardware.machine, hardware.gpu, short_name(self.name)
        engine: Engine
        advance = progress.task(f"Loading {title}", self.weight_bytes(hardware, draft_bits))
        with self._named_in_errors():
            if gpu is None:
                engine = (EncoderDecoder if graph.encoder else CpuEngine)(graph, machine, draft_bits, advance)
                run_by = f"{machine.instruction_set}, {machine.threads} thread{'s' * (machine.threads > 1)}"
                if engine.pass_bytes < sum(weight.nbytes for weight in graph.matrices):
                    title += f" at {draft_bits or graph.bits} bits"
            else:
                from forerun.engines.cuda.loading import start_engine

                engine = start_engine(graph, gpu, advance, drafts=draft_bits is not None)
                run_by = f"{str(gpu.precision(graph)).removeprefix('torch.')} on the {gpu.name}, 1 thread"
                if draft_bits is not None:  # sampling notices only a target's NaN
                    require_finite([*graph.tables, *graph.matrices], machine.threads)
        ends = self.end_tokens | self.tokenizer.end_token_ids
        how = "cpu" if gpu is None else gpu.kind, graph.context_length, graph.bits, draft_bits

        @cache
        def identify() -> str:
            weights = weights_digest(self.tensors), adapter_digest(self.adapter)
            return digest(release_digest(), *weights, self.config, how)

        for each in self.tensors:
            each.require_unchanged()
        if self.needs_fingerprint:
            identify()
        return Started(title, engine, self.tokenizer, self.generation_config, ends, run_by, identify)

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except NotFiniteError as error:
            raise not_finite(os.fspath(self.name)) from error


def find_graph_model(
    name: Name, options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None
) -> GraphModel:
    """An `UnsupportedError` means that the transformers engine may still run it."""
    model = _find(name, options, progress, terms, adapter)
    if (longer := model.graph.longer) and options.context_length is None:
        progress.say(
            f"{short_name(name)} has a context of {model.graph.context_length} tokens. A context_length "
            f"of up to {longer.context_length} switches it to its RoPE for long texts."
        )
    return model


def _find(
    name: Name, options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None
) -> GraphModel:
    where: dict[str, Any] = {
        "revision": options.revision,
        "announce": progress.say,
        "most_bytes": terms.most_bytes,
    }
    if names_gguf(name):
        path = locate_gguf(
            name, preview=lambda parts: terms.admit(_read_gguf(name, options, parts[0].path, parts)), **where
        )
        return _read_gguf(name, options, path)

    def vet(folder: Path) -> None:
        _vet_config(name, config := read_config(folder), adapter)
        expected_tensors(config)

    def preview(folder: Path, offer: Offer) -> None:
        terms.admit(_read_folder(name, options, _offered(folder, offer), adapter))

    folder = locate(name, vet=vet, preview=preview, **where)
    _vet_config(name, read_config(folder), adapter)
    return _read_folder(name, options, read_checkpoint(folder), adapter)


def _vet_config(name: Name, config: Mapping[str, Any], adapter: Adapter | None) -> None:
    refuse_as_model(name, head_kind(config))
    require_plain(config, adapter)
    refuse_mlx(config)


def _offered(folder: Path, offer: Offer) -> Checkpoint:
    """Pickled weights are taken to be those that the config implies, in the type that their size implies."""
    config, tensors = read_config(folder), offer.tensors
    if tensors is None:
        shapes = expected_tensors(config)
        dtype, width = ("F32", 4) if offer.nbytes > 3 * sum(map(math.prod, shapes.values())) else ("F16", 2)
        tensors = {
            name: Tensor(name, shape, dtype, width * math.prod(shape), folder, 0)
            for name, shape in shapes.items()
        }
    return Checkpoint(folder, config, read_generation_config(folder, config), tensors)


def _with_options(model: GraphModel, options: LoadOptions) -> GraphModel:
    if (longer := model.graph.longer) and (options.context_length or 0) > model.graph.context_length:
        model = replace(model, graph=longer)
    longest, encoder = model.graph.context_length, model.graph.encoder
    context_length = options.context_within(None if longest == UNLIMITED else longest)
    if encoder is not None:
        own = encoder.context_length
        encoder = replace(
            encoder, context_length=context_length if own == UNLIMITED else own, bits=options.bits
        )
    graph = replace(model.graph, context_length=context_length, bits=options.bits, encoder=encoder)
    if options.engine == "cuda":
        require_covered(graph)
    if not options.needs_fingerprint:
        for each in model.tensors:
            each.put_off_digest()
    return replace(model, graph=graph, needs_fingerprint=options.needs_fingerprint)


def _read_folder(name: Name, options: LoadOptions, read: Checkpoint, adapter: Adapter | None) -> GraphModel:
    if only_mtp(read.tensors):
        raise no_model(name, MTP)
    if options.trust_remote_code and options.engine == "auto" and has_adopted_code(read.config):
        raise UnsupportedError("trust_remote_code asks for the checkpoint's own code")
    refuse_undeclared(read.config, read.tensors.values())
    if not has_vocabulary(folder := read.folder):
        raise UnsupportedError(f"{short_name(name)} has no tokenizer.json, which the cpu engine needs")
    read, merged = (read, {}) if adapter is None else merged_checkpoint(read, adapter)
    graph, tensors = read_graph(read, merged), list(read.tensors.values())
    with tokenizer_folder(folder, adapter) as place:
        tokenizer = FileTokenizer(place, options.chat_template)
    offset_gains = str(read.config["model_type"]).startswith(("gemma3", "qwen3_5"))
    model = GraphModel(
        name, read.config, graph, tokenizer, read.generation_config, tensors, read.end_token_ids, offset_gains
    )
    head_tensors = [each for each in tensors if "mtp." in each.name]
    return _with_options(
        replace(model, head=own_mtp(read), head_tensors=head_tensors, adapter=adapter), options
    )


def _read_gguf(name: Name, options: LoadOptions, path: Path, parts: Sequence["Header"] = ()) -> GraphModel:
    # These need the gguf extra, whose absence `locate_gguf` reports.
    from forerun.models.gguf.model import read_gguf
    from forerun.text.tokenizer.gguf import gguf_tokenizer

    read = read_gguf(path, parts)
    tokenizer = gguf_tokenizer(read.metadata, path, options.chat_template)
    model = GraphModel(name, read.config, read.graph, tokenizer, read.generation_config, read.tensors)
    own_name = str(read.metadata.get("general.name", ""))
    model = replace(model, head=read.head, head_tensors=read.head_tensors, own_name=own_name)
    return _with_options(model, options)
