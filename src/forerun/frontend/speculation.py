"""Which drafter and which rule a request gets."""

from functools import partial

from forerun.decoding import rules
from forerun.decoding.beam import BeamDrafter
from forerun.decoding.engine import Engine
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request
from forerun.decoding.tree import Drafter
from forerun.drafting.beams import GuessedBeams
from forerun.drafting.chain import Chain, SampledChain
from forerun.drafting.costs import TimedEngine
from forerun.drafting.forced import Forced
from forerun.drafting.function import Function, Rationed
from forerun.drafting.lookup import Lookup
from forerun.drafting.planner import DraftModel, Planner
from forerun.drafting.small_model import SmallModel
from forerun.drafting.source import Source
from forerun.drafting.twin import Twin
from forerun.errors import ForerunError
from forerun.loaded import Draft
from forerun.settings.call import Options

_REJECTION_GUESSES = 4


class Speculation:
    """A model's sources of guesses. Requests share nothing of them but pass times and cached prefixes."""

    def __init__(self, target: Engine, draft: Draft) -> None:
        self.name = draft.name
        self.target = TimedEngine(target)
        self.small = None if draft.engine is None else TimedEngine(draft.engine)
        self.prefixes = None if self.small is None else PrefixCache(self.small)
        self._bridge, self._function, self._twin = draft.bridge, draft.function, draft.self_draft
        self._on_request = draft.on_request

    def sources(self, request: Request, prediction: list[int]) -> tuple[Lookup, DraftModel | None]:
        lookup = Lookup(prediction, () if request.encoder_input is None else request.encoder_input.tokens)
        if self.small is None or self.prefixes is None:
            return lookup, None
        if self._twin:
            return lookup, DraftModel(Twin(self.prefixes, request), self.small)
        return lookup, DraftModel(
            SmallModel(self.prefixes, request.sampler, self._bridge, request.encoder_input, request.privacy),
            self.small,
        )

    def drafter(self, options: Options, request: Request, prediction: list[int]) -> Drafter | None:
        if not self._guesses(options):
            return None
        if self.target.traits.draft_shapes == "none":
            if options.draft_tokens or options.lenience < 1:
                raise ForerunError(
                    "This model cannot take a wrong guess back; leave draft_tokens and lenience out."
                )
            return None
        (lookup, model), sampler = self.sources(request, prediction), request.sampler
        if options.draft_tokens is None and options.rule == "coupled":
            free: list[Source] = [lookup, Forced(sampler)]
            if self._function is not None:
                free.insert(0, Rationed(self._function, sampler.vocab_size, self.target.costs))
            return Planner(self.target, free, model, request.encoder_input)

        length = _REJECTION_GUESSES if options.draft_tokens is None else options.draft_tokens
        if self._function is not None and not prediction:
            return Chain(Function(self._function, sampler.vocab_size), length)
        if model is None or prediction:
            return Chain(lookup, length)
        if options.rule == "rejection":
            return SampledChain(model.source, length, sampler)
        return Chain(model.source, length)

    def beam_drafter(self, options: Options, request: Request, prediction: list[int]) -> BeamDrafter | None:
        if self.target.traits.draft_shapes != "trees":
            raise ForerunError(
                "Beam search needs a model that runs trees of rows, and this one does not; pass num_beams=1."
            )
        if not self._guesses(options):
            return None
        lookup, model = self.sources(request, prediction)
        if prediction or (model is not None and model.engine.traits.draft_shapes != "trees"):
            model = None
        return GuessedBeams(self.target, lookup, model, options.num_beams, options.draft_tokens)

    def _guesses(self, options: Options) -> bool:
        return options.speculate and (options.asks_to_speculate or not self._on_request)


def rule(options: Options) -> rules.Rule:
    if not options.speculate or options.rule == "coupled":
        return rules.coupled
    greedy = options.lenience < 1 and options.sampling.temperature == 0
    return partial(rules.lenient_greedy if greedy else rules.rejection, lenience=options.lenience)
