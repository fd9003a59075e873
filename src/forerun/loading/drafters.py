"""What each value of `draft=` means."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np

from forerun.drafting.bridge import Bridge, SameTokens, ThroughText
from forerun.drafting.function import DraftFunction
from forerun.engines.cpu.host import free_memory
from forerun.engines.cpu.lowering import missing_bytes, pass_bytes
from forerun.engines.ngram import NgramEngine
from forerun.errors import ForerunError, must_be
from forerun.files import read_text
from forerun.loaded import Draft, Started
from forerun.loading.finding import Finder
from forerun.loading.found import Found
from forerun.models.graph import Bits
from forerun.models.siblings import sibling
from forerun.settings.load import LoadedModel, Name, is_loaded

DraftChoice: TypeAlias = Name | LoadedModel | DraftFunction
Starter: TypeAlias = Callable[[Started], Draft]

_LOOKUP = Draft("lookup")
_ON_REQUEST = Draft("lookup on request", on_request=True)
_SIBLING_BITS: Bits = 5  # against 8, a third less time for 2% fewer tokens in a round
_WORTH_A_COPY = 10**9  # bytes that a pass reads
_COPY_SHARE = 0.4  # of those, the most that a copy may read
_MAX_CHARACTERS = 50_000_000
_LINES_AT_ONCE = 1000  # a tokenizer takes some hundred bytes for each token of one call


def check_draft(draft: object) -> None:
    if not isinstance(draft, str | os.PathLike) and not callable(draft):
        names = "'auto', 'lookup', 'quantized', 'unigram:FILE', 'bigram:FILE'"
        raise must_be("draft", draft, f"{names}, a model or a function")


def find_draft(
    draft: DraftChoice, finder: Finder, model: Name | LoadedModel, revision: str | None, target: Found
) -> Starter:
    if callable(draft) and not is_loaded(draft):
        return lambda _: Draft("a function and lookup", function=draft)
    if draft == "lookup":
        return lambda _: _LOOKUP
    if draft == "auto":
        return _automatic(finder, target)
    if draft == "quantized":
        if finder.gpu is not None:
            raise ForerunError("The cuda engine makes no quantized copy; use another draft, or engine='cpu'.")
        try:
            copy = target if target.graph else finder.find(model, "cpu", revision)
        except ForerunError as error:
            raise ForerunError(
                "draft='quantized' needs a name or folder that the native engine can run; use another draft."
            ) from error
        return lambda started: replace(_model(started, copy.start(4)), self_draft=copy is target)
    if isinstance(draft, str) and draft.startswith(("unigram:", "bigram:")):
        kind, _, path = draft.partition(":")
        text = read_text(Path(os.path.expanduser(path)), path, _MAX_CHARACTERS)  # noqa: PTH111
        lines = text.rstrip("\n").splitlines(keepends=True)
        return lambda started: _table(started, kind, path, lines)
    found = finder.find(cast(Name | LoadedModel, draft))
    return lambda started: _model(started, found.start(8))


def _automatic(finder: Finder, target: Found) -> Starter:
    """A sibling, or else a quantized copy where that pays, or else lookup alone."""
    name = sibling(target.config)

    # Only the started target tells whether a sibling is worth its download.
    def start(started: Started) -> Draft:
        if started.low_precision:
            return _ON_REQUEST
        with _dispensable(name):
            if name is not None:
                found = finder.find(name)
                if not _fits(finder, found, _SIBLING_BITS):
                    raise ForerunError("It would leave too little memory for the caches.")
                return _model(started, found.start(_SIBLING_BITS))
        with _dispensable("a quantized copy"):
            if _copy_pays(finder, target, started):
                return replace(_model(started, target.start(4)), self_draft=True)
        return _LOOKUP

    return start


def _copy_pays(finder: Finder, target: Found, started: Started) -> bool:
    """With experts, checking guesses costs too much for so slow a drafter."""
    if finder.gpu is not None or target.graph is None or target.graph.mixtures:
        return False
    whole, copy = started.engine.pass_bytes, pass_bytes(target.graph, 4)
    return whole >= _WORTH_A_COPY and copy <= _COPY_SHARE * whole and _fits(finder, target, 4)


def _fits(finder: Finder, drafter: Found, bits: Bits) -> bool:
    if finder.gpu is not None and drafter.graph is not None:
        return finder.gpu.has_room(drafter.graph)
    return drafter.graph is None or 2 * missing_bytes(drafter.graph, finder.machine, bits) <= free_memory()


@contextmanager
def _dispensable(drafter: str | None) -> Iterator[None]:
    """A drafter that the user did not ask for may fail with only a warning."""
    try:
        yield
    except ForerunError as error:
        warnings.warn(f"Drafting without {drafter}: {error}", stacklevel=1)


def _model(target: Started, small: Started) -> Draft:
    ours, theirs = target.engine.traits, small.engine.traits
    if theirs.draft_shapes == "none":
        raise ForerunError(f"The drafter {small.name} cannot take a wrong guess back; use another.")
    if theirs.encoder == "audio" != ours.encoder:
        raise ForerunError(f"The drafter {small.name} reads sound, and {target.name} text; use another.")
    bridge: Bridge
    if ours.encoder == theirs.encoder and _same_tokens(target, small):
        bridge, how = SameTokens(target.engine.vocab_size, small.engine.vocab_size), ""
    elif target.tokenizer.vocabulary() and small.tokenizer.vocabulary():
        start = small.decoder_start if theirs.encoder == "text" else []
        sizes = target.engine.vocab_size, small.engine.vocab_size
        bridge = ThroughText(target.tokenizer, sizes[0], small.tokenizer, sizes[1], start)
        how = " (through text)"
    else:
        raise ForerunError(
            f"{small.name} can draft for {target.name} only through text; give both a tokenizer."
        )
    return Draft(f"{small.name}{how} and lookup", small.engine, bridge)


def _same_tokens(target: Started, small: Started) -> bool:
    ours, theirs = target.tokenizer.vocabulary(), small.tokenizer.vocabulary()
    # Either may have added tokens of its own past the other's last. One with no tokenizer is taken on trust.
    shared = min(max(ours.values(), default=-1), max(theirs.values(), default=-1))
    return all(index > shared for _, index in ours.items() ^ theirs.items())


def _table(target: Started, kind: str, path: str, lines: list[str]) -> Draft:
    texts = ["".join(lines[start : start + _LINES_AT_ONCE]) for start in range(0, len(lines), _LINES_AT_ONCE)]
    parts = [
        np.array(target.tokenizer.encode(text, add_special_tokens=False), np.int64) for text in texts or [""]
    ]
    tokens, size = np.concatenate(parts), target.engine.vocab_size
    tokens = tokens[tokens < size]
    if len(tokens) < 2:
        raise ForerunError(f"{path} has too little text for a {kind} table; give a longer one.")
    table = NgramEngine(tokens, size, bigrams=kind == "bigram")
    return Draft(f"the {kind}s of {Path(path).name} and lookup", table, SameTokens(size, size))
