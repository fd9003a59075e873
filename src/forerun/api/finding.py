"""From what the user names to a model that is ready to start, on the engine that can run it."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from forerun.api.gpu import Gpu
from forerun.api.settings import whole_number
from forerun.decoding.engine import Engine
from forerun.engines.cpu import _native
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.host import free_memory
from forerun.engines.cpu.lowering import missing_bytes, pass_bytes
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import ForerunError, UnsupportedError, one_line
from forerun.models.checkpoint import end_token_ids, read_checkpoint, read_config
from forerun.models.families import expected_tensors, read_graph
from forerun.models.gguf.locating import locate_gguf, names_gguf
from forerun.models.graph import Bits, Graph
from forerun.models.hub import locate, transformers_files
from forerun.text.tokenizer import FileTokenizer, Tokenizer

Name: TypeAlias = str | os.PathLike[str]

# For models whose positions have no end.
_USUAL_CONTEXT, _LONGEST_CONTEXT = 4096, 2**24
_QUANTIZED: dict[str | None, Bits] = {"int8": 8, "int4": 4}


class LoadedModel(Protocol):
    """A model that transformers has loaded."""

    def can_generate(self) -> bool: ...


@dataclass(frozen=True)
class Progress:
    """Where loading reports. `task` takes a description and a total, and its result hears of each part."""

    say: Callable[[str], None] = logging.getLogger("forerun").warning
    task: Callable[[str, int], Callable[[int], None]] = lambda description, total: lambda done: None


@dataclass(frozen=True)
class Started:
    name: str
    engine: Engine
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]
    run_by: str


@dataclass(frozen=True)
class Found:
    """Its files have been checked, though none of its weights read. A drafter is started with bits.

    Only the cpu engine rounds to them.
    """

    config: Mapping[str, Any]
    start: Callable[[Bits], Started]
    graph: Graph | None = None  # if the cpu or the cuda engine runs it


def is_loaded(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class Finder:
    machine: _native.Machine
    threads: int | None
    trust_remote_code: bool
    progress: Progress
    gpu: Gpu | None = None  # it takes the cpu engine's place, for the target and its drafters
    handovers: set[Callable[[], None]] = field(default_factory=set)  # for the runner, of all that started

    def find(
        self,
        model: Name | LoadedModel,
        engine: str = "auto",
        revision: str | None = None,
        context_length: int | None = None,
        quantize: str | None = None,
    ) -> Found:
        if quantize is not None:
            if not isinstance(quantize, str) or quantize not in _QUANTIZED:
                raise ForerunError(f"quantize is {quantize!r:.60}, but must be 'int8' or 'int4'.")
            if engine not in ("auto", "cpu") or is_loaded(model):
                raise ForerunError("quantize needs a name or a path, on the cpu engine; leave it out.")
        if not isinstance(model, str | os.PathLike):
            if engine in ("cpu", "cuda") or revision is not None:
                raise ForerunError(
                    "A loaded model runs as it is, on transformers; leave engine and revision out."
                )
            return self._loaded(model, context_length)
        if names_gguf(model):
            if engine == "transformers":
                raise ForerunError("A GGUF file runs only on the cpu engine; leave the engine to 'auto'.")
            try:
                return self._gguf(model, revision, context_length, _QUANTIZED.get(quantize))
            except UnsupportedError as error:
                raise ForerunError(f"{error}; run this GGUF file with engine='cpu'.") from error
        if engine == "transformers":
            return self._for_transformers(
                model, revision, context_length, "engine='transformers' needs torch"
            )
        try:
            return self._native(model, revision, context_length, _QUANTIZED.get(quantize))
        except UnsupportedError as error:
            cause = str(error)
            if quantize is not None:
                raise ForerunError(f"{cause}; leave quantize out, or use another model.") from error
            if engine == "cpu":
                raise ForerunError(f"{cause}; leave the engine to 'auto', or use another model.") from error
        found = self._for_transformers(model, revision, context_length, cause)
        self.progress.say(f"{cause}; running it on the transformers engine.")
        return found

    def _native(self, name: Name, revision: str | None, context_length: int | None, asked: Bits) -> Found:
        def vet(folder: Path) -> None:
            expected_tensors(read_config(folder))

        folder = locate(name, revision=revision, announce=self.progress.say, vet=vet)
        vet(folder)
        checkpoint = read_checkpoint(folder)
        if not (folder / "tokenizer.json").exists():
            raise UnsupportedError(f"{_short(name)} has no tokenizer.json, which the native engine needs")
        graph, tokenizer = _as_asked(read_graph(checkpoint), context_length, asked), FileTokenizer(folder)
        start = self._starter(name, graph, tokenizer, checkpoint.generation_config, checkpoint.end_token_ids)
        return Found(checkpoint.config, start, graph)

    def _gguf(self, name: Name, revision: str | None, context_length: int | None, asked: Bits) -> Found:
        path = locate_gguf(name, revision=revision, announce=self.progress.say)
        from forerun.models.gguf.model import read_gguf
        from forerun.text.gguf_tokenizer import gguf_tokenizer

        model = read_gguf(path)
        graph, tokenizer = _as_asked(model.graph, context_length, asked), gguf_tokenizer(model.metadata, path)
        return Found(model.config, self._starter(name, graph, tokenizer, model.generation_config), graph)

    def _starter(
        self,
        name: Name,
        graph: Graph,
        tokenizer: Tokenizer,
        generation_config: Mapping[str, Any],
        end_tokens: frozenset[int] = frozenset(),
    ) -> Callable[[Bits], Started]:
        machine, gpu = self.machine, self.gpu
        if gpu is not None:
            require_covered(graph)

        def start(bits: Bits) -> Started:
            title, task = _short(name), partial(self.progress.task, f"Loading {_short(name)}")
            if gpu is not None:
                engine, run_by = gpu.start(graph, task, drafts=bits is not None)
            else:
                if pass_bytes(graph, bits) < sum(weight.nbytes for weight in graph.matrices):
                    title += f" at {bits or graph.bits} bits"
                engine = CpuEngine(graph, machine, bits, task(missing_bytes(graph, machine, bits)))
                run_by = f"{machine.instruction_set}, {machine.threads} threads"
            ends = end_tokens | tokenizer.end_token_ids
            return Started(title, engine, tokenizer, generation_config, ends, run_by)

        return start

    def _for_transformers(
        self, name: Name, revision: str | None, context_length: int | None, why: str
    ) -> Found:
        _require_extra(why)
        from forerun.engines.transformers import loading

        def vet(folder: Path) -> None:
            loading.auto_class(read_config(folder), self.trust_remote_code)

        files = transformers_files(self.trust_remote_code)
        folder = locate(name, revision=revision, announce=self.progress.say, vet=vet, files=files)
        vet(folder)
        config, tokenizer = read_config(folder), loading.read_tokenizer(folder, self.trust_remote_code)

        def start(bits: Bits) -> Started:
            model = loading.read_model(folder, config, self.trust_remote_code)
            return self._start(_short(name), model, tokenizer, context_length, free_memory() // 2)

        return Found(config, start)

    def _loaded(self, model: Any, context_length: int | None) -> Found:
        _require_extra("A loaded model needs transformers")
        from forerun.engines.transformers import loading

        loading.require_generator(model)
        name, tokenizer = model.name_or_path, loading.tokenizer_of(model, self.trust_remote_code)
        # With no copy of its weights, since their owner may change them.
        return Found(
            model.config.to_dict(),
            lambda bits: self._start(
                _short(name) or type(model).__name__, model, tokenizer, context_length, 0
            ),
        )

    def _start(
        self, name: str, model: Any, tokenizer: Tokenizer, context_length: int | None, spare_bytes: int
    ) -> Started:
        from forerun.engines.transformers import loading, threads

        self.handovers.add(threads.dismiss_workers)
        length = _context(context_length, loading.longest_context(model))
        engine = loading.start_engine(model, length, self.threads, spare_bytes)
        generation = {
            name: value for name, value in model.generation_config.to_dict().items() if value is not None
        }
        ends = end_token_ids(generation, "the generation config") | tokenizer.end_token_ids
        ends |= end_token_ids(model.config.get_text_config(decoder=True).to_dict(), "the config")
        return Started(name, engine, tokenizer, generation, ends, loading.describe(model))


def _short(name: Name) -> str:
    return Path(name).name or os.fspath(name)


def _as_asked(graph: Graph, context_length: int | None, bits: Bits) -> Graph:
    return replace(graph, context_length=_context(context_length, graph.context_length), bits=bits)


def _context(asked: int | None, longest: int | None) -> int:
    if asked is None:
        return longest or _USUAL_CONTEXT
    return whole_number("context_length", asked, 2, longest or _LONGEST_CONTEXT)


def _require_extra(why: str) -> None:
    try:
        import_module("forerun.engines.transformers.loading")
    except ImportError as error:
        raise ForerunError(
            f"{why}, and the transformers engine is not installed ({one_line(error)}); "
            'run `pip install "forerun[transformers]"`.'
        ) from error
