"""What each value of `draft=` means: `find_draft` checks its files, and `start_draft` reads its weights."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, cast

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
from forerun.loading.outline import Outline
from forerun.loading.progress import Progress
from forerun.loading.room import require_room_beside
from forerun.models.graph import Bits, Graph
from forerun.models.hub.failures import UnreachableError
from forerun.models.quantization import quantization_of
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
_LABELS = {"mtp": "the MTP layer", "head": "a head", "copy": "a quantized copy"}
DRAFT_WORDS, NGRAM_PREFIXES = ("auto", "lookup", "quantized"), ("unigram:", "bigram:")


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
    options: LoadOptions  # the target's


@dataclass(frozen=True)
class AutoChoice:
    kind: Literal["mtp", "head", "sibling", "copy"]
    name: str
    revision: str | None = None

    @property
    def has_files(self) -> bool:
        """Of its own, beside the target's."""
        return self.kind in ("head", "sibling")


DraftChoice: TypeAlias = Name | LoadedModel | DraftFunction
FoundDraft: TypeAlias = Draft | NgramText | DraftModel | FoundHead | SelfDraft | AutoDraft


def check_draft(draft: object) -> None:
    if not isinstance(draft, str | os.PathLike) and not callable(draft):
        names = "'auto', 'lookup', 'quantized', 'unigram:FILE', 'bigram:FILE'"
        raise must_be("draft", draft, f"{names}, a model, a draft head or a function")


def names_model(draft: object) -> bool:
    """Whether it is the name of a draft model or a head, and none of the other texts that `draft=` takes."""
    return isinstance(draft, str) and not (
        draft in DRAFT_WORDS or draft.startswith(NGRAM_PREFIXES) or names_function(draft)
    )


def find_draft(
    draft: DraftChoice, target: Found, options: LoadOptions, hardware: Hardware, progress: Progress
) -> FoundDraft:
    """`options` are the target's."""
    if callable(draft) and not is_loaded(draft):
        return Draft("a function and lookup", function=draft)
    if draft == "lookup":
        return Draft("lookup")
    if draft == "auto":
        return AutoDraft(target, options)
    if draft == "quantized":
        if hardware.gpu is not None:
            raise ForerunError("The cuda engine makes no quantized copy; use another draft, or engine='cpu'.")
        return SelfDraft(target) if isinstance(target, GraphModel) else _find_copy(options, progress)
    if isinstance(draft, str) and draft.startswith(NGRAM_PREFIXES):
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
    if target.low_precision:
        return Draft("lookup on request", on_request=True)
    for choice in auto_choices(Outline.of(auto.target, hardware), auto.options.revision):
        with _dispensable(choice):
            if found := _find_choice(choice, auto, target.engine.pass_bytes, 0, hardware, progress):
                return start_draft(found, target, hardware, progress)
    return Draft("lookup")


def fetch_auto(auto: AutoDraft, hardware: Hardware, progress: Progress) -> AutoChoice | None:
    """Downloads what a load would, though the target has not started. None stands for lookup alone."""
    model = auto.target
    held = model.weight_bytes(hardware)
    if not isinstance(model, GraphModel) and quantization_of(model.config):
        return None  # torch will compute it in 16 bits
    whole = pass_bytes(model.graph, None) if isinstance(model, GraphModel) else held
    for choice in auto_choices(Outline.of(model, hardware), auto.options.revision):
        with _dispensable(choice, needs_hub=True):
            if _find_choice(choice, auto, whole, held, hardware, progress):
                return choice
    return None


def auto_choices(target: Outline, revision: str | None) -> Iterator[AutoChoice]:
    """What "auto" tries, in order: heads, a sibling, and a self-draft where that pays."""
    share = None
    if target.graph is not None:
        if target.has_head:
            yield AutoChoice("mtp", "its MTP layer")
        for name, its_revision in separate_heads(target, revision).items():
            yield AutoChoice("head", name, its_revision)
        share = _paying_copy_share(target.graph)
    rest = [AutoChoice("sibling", small)] if (small := sibling(target.config)) else []
    if share is not None:
        rest.insert(0 if _is_cheap(target.graph, share) else len(rest), AutoChoice("copy", "a self-draft"))
    yield from rest


def _find_choice(
    choice: AutoChoice, auto: AutoDraft, whole: int, held: int, hardware: Hardware, progress: Progress
) -> FoundDraft | None:
    """A pass of the target reads `whole` bytes, and starting it has yet to take `held` of the free memory."""
    target, stored = auto.target, sum(each.nbytes for each in auto.target.tensors)

    def fits(size: int) -> bool:
        """Whether it would leave half of the free memory."""
        return 2 * size <= (free_memory() if hardware.gpu is None else hardware.gpu.free_memory()) - held

    def require_fit(size: int) -> None:
        if not fits(size):
            raise ForerunError("It would leave too little memory for the KV caches.")

    def admit(model: Found) -> None:
        require_fit(model.weight_bytes(hardware, _SIBLING_BITS))
        on_cpu = isinstance(model, GraphModel) and hardware.gpu is None and model.graph
        if on_cpu and pass_bytes(on_cpu, _SIBLING_BITS) > _COPY_SHARE * whole:
            raise ForerunError("It would be too slow beside this model to be worth its download.")

    if choice.kind == "sibling":
        own = _drafter_options(choice.name, auto.options, hardware)
        model = find_model(own, progress, DownloadTerms(admit, max(_SMALL_DOWNLOAD, stored)))
        require_fit(model.weight_bytes(hardware, _SIBLING_BITS))
        return DraftModel(model, _SIBLING_BITS)
    assert isinstance(target, GraphModel)
    if choice.kind == "copy":
        size = replace(target, graph=_copied(target.graph)).weight_bytes(hardware, _SELF_DRAFT_BITS)
        return SelfDraft(target) if fits(size) else None
    terms = Terms(
        choice.revision, _HEAD_DOWNLOAD * stored, lambda head: require_fit(head_bytes(head, hardware))
    )
    if choice.kind == "mtp":
        return own_head(target, terms)
    return find_head(choice.name, target, hardware, progress, terms)


def _copied(graph: Graph) -> Graph:
    """A self-draft reads what the target has encoded, so its encoder takes no memory and never runs."""
    return replace(graph, encoder=graph.encoder and replace(graph.encoder, target=graph.encoder))


def _paying_copy_share(graph: Graph) -> float | None:
    """What a self-draft's pass reads, as a share of the target's. None where that would not pay."""
    if graph.mixtures:  # verification then costs too much for so slow a drafter
        return None
    share = pass_bytes(_copied(graph), _SELF_DRAFT_BITS) / (whole := pass_bytes(graph, None))
    least = _WORTH_A_CHEAP_COPY if _is_cheap(graph, share) else _WORTH_A_COPY
    return share if whole >= least and share <= _COPY_SHARE else None


def _is_cheap(graph: Graph | None, share: float) -> bool:
    return graph is not None and graph.encoder is not None and share <= _CHEAP_COPY_SHARE


@contextmanager
def _dispensable(choice: AutoChoice, *, needs_hub: bool = False) -> Iterator[None]:
    """A drafter that the user did not ask for may fail with only a warning."""
    try:
        yield
    except ForerunError as error:
        if needs_hub and any(isinstance(each, UnreachableError) for each in (error, error.__cause__)):
            raise ForerunError(f"The model is cached, but its drafter is not: {error}") from error
        warnings.warn(f"Drafting without {_LABELS.get(choice.kind, choice.name)}: {error}", stacklevel=1)
