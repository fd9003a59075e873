"""What each value of `draft=` means: `find_draft` checks its files, and `start_draft` reads its weights."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias, cast

from forerun.drafting.answers import DraftFunction
from forerun.engines.cpu.host import free_memory
from forerun.engines.cpu.lowering import pass_bytes
from forerun.errors import ForerunError, HeadError, must_be
from forerun.loaded import Draft, Started
from forerun.loading.bridging import bridged
from forerun.loading.finding import find_model
from forerun.loading.found import DownloadTerms, Found
from forerun.loading.function_file import names_function, read_function
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import Hardware
from forerun.loading.head_files import Terms, find_head, own_head, separate_heads
from forerun.loading.heads import FoundHead, head_bytes
from forerun.loading.ngram_text import NgramText, count_ngrams, read_ngram_text
from forerun.loading.progress import Progress
from forerun.loading.room import require_room_beside
from forerun.models.graph import Bits, Graph
from forerun.models.heads.head import Head
from forerun.models.siblings import sibling
from forerun.settings.load import EngineName, LoadedModel, LoadOptions, Name, is_loaded

_NAMED_BITS: Bits = 8
_SIBLING_BITS: Bits = 5  # against 8, a third less time for 2% fewer tokens in a round
_SELF_DRAFT_BITS: Bits = 4
_WORTH_A_COPY = 10**9  # a self-draft pays only if the target's pass reads this many bytes
_COPY_SHARE = 0.4  # and its own pass, like a sibling's, at most this share of them
# An encoder-decoder's sibling is often wrong, and must encode the input too. A self-draft comes before it
# where it is this much smaller than the target, as it is for fp32, and then also pays for a smaller target.
_CHEAP_COPY_SHARE, _WORTH_A_CHEAP_COPY = 0.2, 3 * 10**8
# Times the target's weights, the most that "auto" downloads for a head. Qwen3-4B's DSpark is as large as that
# model at 5 bits.
_HEAD_DOWNLOAD = 1.5
# For a sibling, "auto" downloads at most as much as the target's weights take, or else this many bytes.
_SMALL_DOWNLOAD = 10**9
_NO_ROOM = "It would leave too little memory for the KV caches."


@dataclass(frozen=True)
class DraftModel:
    model: Found
    bits: Bits


@dataclass(frozen=True)
class SelfDraft:
    target: GraphModel


@dataclass(frozen=True)
class AutoDraft:
    """Chosen after the target has started, since only then is it known whether a download would pay."""

    target: Found
    sibling: LoadOptions | None
    revision: str | None  # the target's


DraftChoice: TypeAlias = Name | LoadedModel | DraftFunction
FoundDraft: TypeAlias = Draft | NgramText | DraftModel | FoundHead | SelfDraft | AutoDraft


def check_draft(draft: object) -> None:
    if not isinstance(draft, str | os.PathLike) and not callable(draft):
        names = "'auto', 'lookup', 'quantized', 'unigram:FILE', 'bigram:FILE'"
        raise must_be("draft", draft, f"{names}, a model, a draft head or a function")


def find_draft(
    draft: DraftChoice, target: Found, options: LoadOptions, hardware: Hardware, progress: Progress
) -> FoundDraft:
    """`options` are the target's."""
    if callable(draft) and not is_loaded(draft):
        return Draft("a function and lookup", function=draft)
    if draft == "lookup":
        return Draft("lookup")
    if draft == "auto":
        name = sibling(target.config)
        own = None if name is None else _drafter_options(name, options, hardware)
        return AutoDraft(target, own, options.revision)
    if draft == "quantized":
        if hardware.gpu is not None:
            raise ForerunError("The cuda engine makes no quantized copy; use another draft, or engine='cpu'.")
        return SelfDraft(target) if isinstance(target, GraphModel) else _find_copy(options, progress)
    if isinstance(draft, str) and draft.startswith(("unigram:", "bigram:")):
        return read_ngram_text(draft)
    if isinstance(draft, str) and names_function(draft):
        return read_function(draft)
    own = _drafter_options(cast(Name | LoadedModel, draft), options, hardware)
    terms = DownloadTerms(lambda model: require_room_beside(target, model, _NAMED_BITS, hardware))
    try:
        return DraftModel(find_model(own, progress, terms), _NAMED_BITS)
    except HeadError:
        pass
    return find_head(cast(Name, draft), target, hardware, progress, Terms())


def start_draft(draft: FoundDraft, target: Started, hardware: Hardware, progress: Progress) -> Draft:
    match draft:
        case Draft():
            return draft
        case NgramText():
            return count_ngrams(draft, target)
        case DraftModel(model, bits):
            return bridged(target, model.start(hardware, progress, bits))
        case FoundHead():
            return draft.start(hardware, progress)
        case SelfDraft(model):
            copy = replace(model, graph=_copied(model.graph)).start_unchecked(
                hardware, progress, _SELF_DRAFT_BITS
            )
            return replace(bridged(target, copy), self_draft=True)
        case AutoDraft():
            return _start_auto(draft, target, hardware, progress)


def _drafter_options(model: Name | LoadedModel, options: LoadOptions, hardware: Hardware) -> LoadOptions:
    engine: EngineName = "auto" if hardware.gpu is None or is_loaded(model) else "cuda"
    own = replace(options, revision=None, context_length=None, quantize=None, chat_template=None)
    return replace(own, model=model, engine=engine, adapter=None)


def _find_copy(options: LoadOptions, progress: Progress) -> DraftModel:
    """A target on the transformers engine is copied onto the cpu engine, with a KV cache of its own."""
    try:
        copy = find_model(replace(options, engine="cpu", context_length=None), progress)
    except ForerunError as error:
        raise ForerunError(
            "draft='quantized' needs a name or folder that the cpu engine can run; use another draft."
        ) from error
    return DraftModel(copy, _SELF_DRAFT_BITS)


def _start_auto(auto: AutoDraft, target: Started, hardware: Hardware, progress: Progress) -> Draft:
    """A head, or else a sibling, or else a self-draft where that pays, or else lookup alone."""
    if target.low_precision:
        return Draft("lookup on request", on_request=True)
    if head := _start_auto_head(auto, hardware, progress):
        return head
    copy = _paying_self_draft(auto.target, target, hardware)
    if auto.sibling is not None and not (copy and _is_cheap(copy.target.graph, target)):
        with _dispensable(auto.sibling.model):
            most_bytes = max(_SMALL_DOWNLOAD, sum(each.nbytes for each in auto.target.tensors))
            terms = DownloadTerms(partial(_admit_sibling, target, hardware), most_bytes)
            _require_fit(model := find_model(auto.sibling, progress, terms), hardware)
            return start_draft(DraftModel(model, _SIBLING_BITS), target, hardware, progress)
    with _dispensable("a quantized copy"):
        if copy is not None:
            return start_draft(copy, target, hardware, progress)
    return Draft("lookup")


def _admit_sibling(target: Started, hardware: Hardware, model: Found) -> None:
    _require_fit(model, hardware)
    if not isinstance(model, GraphModel) or hardware.gpu is not None:
        return
    if pass_bytes(model.graph, _SIBLING_BITS) > _COPY_SHARE * target.engine.pass_bytes:
        raise ForerunError("It would be too slow beside this model to be worth its download.")


def _require_fit(sibling: Found, hardware: Hardware) -> None:
    if not _fits(sibling, _SIBLING_BITS, hardware):
        raise ForerunError(_NO_ROOM)


def _start_auto_head(auto: AutoDraft, hardware: Hardware, progress: Progress) -> Draft | None:
    """The checkpoint's own, or else one that was published for it."""
    model = auto.target
    if not isinstance(model, GraphModel) or hardware.gpu is not None:
        return None

    def require_room(head: Head) -> None:
        if 2 * head_bytes(head, hardware) > free_memory():
            raise ForerunError(_NO_ROOM)

    terms = Terms(most_bytes=_HEAD_DOWNLOAD * sum(each.nbytes for each in model.tensors), vet=require_room)
    if model.head is not None:
        with _dispensable("the MTP layer"):
            return own_head(model, terms).start(hardware, progress)
    for name, revision in separate_heads(model, auto.revision).items():
        with _dispensable("a head"):
            found = find_head(name, model, hardware, progress, replace(terms, revision=revision))
            return found.start(hardware, progress)
    return None


def _copied(graph: Graph) -> Graph:
    """A self-draft reads what the target has encoded, so its encoder takes no memory and never runs."""
    return replace(graph, encoder=graph.encoder and replace(graph.encoder, target=graph.encoder))


def _paying_self_draft(model: Found, target: Started, hardware: Hardware) -> SelfDraft | None:
    """With experts, verification costs too much for so slow a drafter."""
    if not isinstance(model, GraphModel) or hardware.gpu is not None or model.graph.mixtures:
        return None
    graph, whole = _copied(model.graph), target.engine.pass_bytes
    least = _WORTH_A_CHEAP_COPY if _is_cheap(graph, target) else _WORTH_A_COPY
    pays = whole >= least and pass_bytes(graph, _SELF_DRAFT_BITS) <= _COPY_SHARE * whole
    return (
        SelfDraft(model) if pays and _fits(replace(model, graph=graph), _SELF_DRAFT_BITS, hardware) else None
    )


def _is_cheap(graph: Graph, target: Started) -> bool:
    if graph.encoder is None:
        return False
    return pass_bytes(graph, _SELF_DRAFT_BITS) / target.engine.pass_bytes <= _CHEAP_COPY_SHARE


def _fits(drafter: Found, bits: Bits, hardware: Hardware) -> bool:
    """Whether it would leave half of the free memory."""
    free = free_memory() if hardware.gpu is None else hardware.gpu.free_memory()
    return 2 * drafter.weight_bytes(hardware, bits) <= free


@contextmanager
def _dispensable(drafter: object) -> Iterator[None]:
    """A drafter that the user did not ask for may fail with only a warning."""
    try:
        yield
    except ForerunError as error:
        warnings.warn(f"Drafting without {drafter}: {error}", stacklevel=1)
