"""A model for our own two engines: read from either format as a graph, and started on either."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from forerun.engines.cpu import _native
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.lowering import missing_bytes
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import UnsupportedError
from forerun.loaded import Started
from forerun.loading.found import Found, ordinary_tokens, short_name
from forerun.loading.gpu import Gpu
from forerun.loading.progress import Progress
from forerun.models.checkpoint import read_checkpoint, read_config
from forerun.models.families import expected_tensors, read_graph
from forerun.models.finite import NotFiniteError, not_finite, require_finite, saturating
from forerun.models.graph import Bits, Graph
from forerun.models.hub import locate
from forerun.models.hub.gguf import locate_gguf, names_gguf
from forerun.models.weights import Tensor
from forerun.models.zeros import refuse_holes
from forerun.settings.load import LoadOptions, Name
from forerun.text.tokenizer.tokenizer import FileTokenizer, Tokenizer


@dataclass(frozen=True)
class _Files:
    config: Mapping[str, Any]
    graph: Graph
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    tensors: Sequence[Tensor]
    end_tokens: frozenset[int] = frozenset()  # besides the tokenizer's
    offset_gains: bool = False  # norms store their gains less one


def find_native(
    name: Name, options: LoadOptions, machine: _native.Machine, gpu: Gpu | None, progress: Progress
) -> Found:
    """An `UnsupportedError` means that another engine may run it."""
    files = (_read_gguf if names_gguf(name) else _read_folder)(name, options.revision, progress.say)
    context_length = options.context_within(files.graph.context_length)
    graph = replace(files.graph, context_length=context_length, bits=options.bits)
    if gpu is not None:
        require_covered(graph)

    @cache  # a copy needs no second check
    def check() -> None:
        """After the engine's reading, which leaves the files in the page cache."""
        refuse_holes(files.tensors, ordinary_tokens(files.tokenizer), gains_may_be_zero=files.offset_gains)
        require_finite(saturating(graph), machine.threads)

    def start(bits: Bits) -> Started:
        title = short_name(name)
        task = partial(progress.task, f"Loading {title}")
        try:
            if gpu is not None:
                engine, run_by = gpu.start(graph, task, drafts=bits is not None)
                require_finite([] if bits is None else [*graph.tables, *graph.matrices], machine.threads)
            else:
                engine = CpuEngine(graph, machine, bits, task(missing_bytes(graph, machine, bits)))
                run_by = f"{machine.instruction_set}, {machine.threads} thread{'s' * (machine.threads > 1)}"
                if engine.pass_bytes < sum(weight.nbytes for weight in graph.matrices):
                    title += f" at {bits or graph.bits} bits"
            check()
        except NotFiniteError as error:
            raise not_finite(os.fspath(name)) from error
        ends = files.end_tokens | files.tokenizer.end_token_ids
        return Started(title, engine, files.tokenizer, files.generation_config, ends, run_by)

    return Found(files.config, start, graph)


def _read_folder(name: Name, revision: str | None, say: Callable[[str], None]) -> _Files:
    def vet(folder: Path) -> None:
        expected_tensors(read_config(folder))

    folder = locate(name, revision=revision, announce=say, vet=vet)
    read = read_checkpoint(folder)
    if not (folder / "tokenizer.json").exists():
        raise UnsupportedError(f"{short_name(name)} has no tokenizer.json, which the native engine needs")
    graph, tokenizer = read_graph(read), FileTokenizer(folder)
    offset_gains = str(read.config["model_type"]).startswith(("gemma3", "qwen3_5"))
    tensors = list(read.tensors.values())
    return _Files(
        read.config, graph, tokenizer, read.generation_config, tensors, read.end_token_ids, offset_gains
    )


def _read_gguf(name: Name, revision: str | None, say: Callable[[str], None]) -> _Files:
    path = locate_gguf(name, revision=revision, announce=say)
    # Only now, since locating names the extra that these need.
    from forerun.models.gguf.model import read_gguf
    from forerun.text.tokenizer.gguf import gguf_tokenizer

    read = read_gguf(path)
    tokenizer = gguf_tokenizer(read.metadata, path)
    return _Files(read.config, read.graph, tokenizer, read.generation_config, read.tensors)
