"""From names to a `Model`."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from forerun.api.model import Model, Parts
from forerun.api.settings import checkpoint_defaults, whole_number
from forerun.api.speculation import Speculation
from forerun.decoding.loop import Loop
from forerun.decoding.runner import Runner
from forerun.drafting.function import DraftFunction
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.lowering import Bits, resident_bytes
from forerun.engines.cpu.machine import start_machine
from forerun.errors import ForerunError
from forerun.models.checkpoint import Checkpoint, read_checkpoint, read_config
from forerun.models.families import read_family, read_graph
from forerun.models.graph import Graph
from forerun.models.hub import locate
from forerun.models.siblings import sibling
from forerun.text.tokenizer import Tokenizer

Name = str | os.PathLike[str]

_MAX_THREADS = 1024
_DRAFTER_BITS: Bits = 8


@dataclass(frozen=True)
class Progress:
    """Where loading reports. `task` takes a description and a total, and its result hears of each part."""

    say: Callable[[str], None] = logging.getLogger("forerun").warning
    task: Callable[[str, int], Callable[[int], None]] = lambda description, total: lambda done: None


@dataclass(frozen=True)
class _Found:
    """A model whose files have been read and checked, though none of its weights."""

    name: str
    checkpoint: Checkpoint
    graph: Graph
    tokenizer: Tokenizer


def load(
    model: Name,
    *,
    draft: Name | DraftFunction = "auto",
    engine: Literal["auto", "cpu"] = "auto",
    threads: int | None = None,
    context_length: int | None = None,
    revision: str | None = None,
) -> Model:
    """Load a Hugging Face name or a folder. A cached model loads with no network.

    `draft` is "auto" (a small sibling where one is known, and lookup), "lookup", "quantized" (a 4-bit
    copy of the model), another model, or a function from the token ids so far to guessed ids.
    Under the default rule it changes only the speed.
    """
    return Model(load_parts(model, draft, engine, threads, context_length, revision, Progress()))


def load_parts(
    model: Name,
    draft: Name | DraftFunction,
    engine: str,
    threads: int | None,
    context_length: int | None,
    revision: str | None,
    progress: Progress,
) -> Parts:
    if engine not in ("auto", "cpu"):
        raise ForerunError(f"There is no engine {engine!r}; use 'auto' or 'cpu'.")
    if not isinstance(model, str | os.PathLike):
        raise ForerunError(f"The model is {model!r:.60}, but must be a Hugging Face name or a folder.")
    if not isinstance(draft, str | os.PathLike) and not callable(draft):
        raise ForerunError(
            f"draft is {draft!r:.60}, but must be 'auto', 'lookup', 'quantized', a model or a function."
        )
    if not isinstance(revision, str | None):
        raise ForerunError(f"revision is {revision!r:.60}, but must be the name of a branch, tag or commit.")
    machine = start_machine(None if threads is None else whole_number("threads", threads, 1, _MAX_THREADS))

    target = _find(model, revision, progress)
    if context_length is not None:
        length = whole_number("context_length", context_length, 2, target.graph.context_length)
        target = replace(target, graph=replace(target.graph, context_length=length))
    defaults = checkpoint_defaults(target.checkpoint.generation_config, target.graph.vocab_size)
    automatic = draft == "auto"
    name = None if callable(draft) or draft == "lookup" else draft
    if automatic:
        name = sibling(target.checkpoint.config)
    small, small_engine = None, None
    with _dispensable(name, automatic):
        if name is not None:
            small = target if name == "quantized" else _find_drafter(name, target, progress)
    bits: Bits = 4 if small is target else _DRAFTER_BITS

    def start(found: _Found, bits: Bits) -> CpuEngine:
        advance = progress.task(f"Loading {found.name}", resident_bytes(found.graph, bits))
        return CpuEngine(found.graph, machine, bits, advance)

    main = start(target, None)
    drafted_by = "lookup"
    with _dispensable(name, automatic):
        if small is not None:
            small_engine = start(small, bits)
            drafted_by = f"{small.name} at {bits} bits and lookup"
    speculation = Speculation(main, small_engine, draft if callable(draft) else None)
    run_by = f"{machine.instruction_set}, {machine.threads} threads"
    return Parts(
        engine=main,
        tokenizer=target.tokenizer,
        end_tokens=target.checkpoint.end_token_ids | target.tokenizer.end_token_ids,
        defaults=defaults,
        speculation=speculation,
        runner=Runner(Loop(speculation.target)),
        summary=f"{target.name}, drafted by {drafted_by}; {run_by}",
    )


def _find(name: Name, revision: str | None, progress: Progress) -> _Found:
    def vet(folder: Path) -> None:
        read_family(read_config(folder))

    folder = locate(name, revision=revision, announce=progress.say, vet=vet)
    vet(folder)
    checkpoint = read_checkpoint(folder)
    return _Found(Path(name).name or os.fspath(name), checkpoint, read_graph(checkpoint), Tokenizer(folder))


@contextmanager
def _dispensable(drafter: Name | None, automatic: bool) -> Iterator[None]:
    """A drafter that the user did not ask for may fail with only a warning."""
    try:
        yield
    except ForerunError as error:
        if not automatic:
            raise
        warnings.warn(f"Drafting by lookup alone, without {drafter}: {error}", stacklevel=1)


def _find_drafter(draft: Name, target: _Found, progress: Progress) -> _Found:
    found = _find(draft, None, progress)
    ours, theirs = target.tokenizer.vocabulary(), found.tokenizer.vocabulary()
    # Either may have added tokens of its own past the other's last.
    shared = min(max(ours.values(), default=0), max(theirs.values(), default=0))
    if differing := [(index, token) for token, index in ours.items() ^ theirs.items() if index <= shared]:
        raise ForerunError(
            f"The drafter {found.name} has another vocabulary than {target.name}, first at token "
            f"{min(differing)[0]}; use a model of the same family, or draft='lookup'."
        )
    return found
