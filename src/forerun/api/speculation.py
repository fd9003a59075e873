"""Which drafter a request gets."""

from forerun.api.settings import Options
from forerun.decoding.engine import Engine
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import Drafter
from forerun.drafting.chain import Chain, SampledChain
from forerun.drafting.costs import TimedEngine
from forerun.drafting.function import DraftFunction, Function, Rationed
from forerun.drafting.lookup import Lookup
from forerun.drafting.planner import DraftModel, Planner
from forerun.drafting.small_model import SmallModel

_REJECTION_GUESSES = 4


class Speculation:
    """A model's sources of guesses. Requests share nothing of them but pass times and a cached prefix."""

    def __init__(self, target: Engine, small: Engine | None, function: DraftFunction | None) -> None:
        self.target = TimedEngine(target)
        self.small = None if small is None else TimedEngine(small)
        self.prefixes = None if self.small is None else PrefixCache(self.small)
        self._function = function

    def drafter(self, options: Options, sampler: Sampler, prediction: list[int]) -> Drafter | None:
        if not options.speculate:
            return None
        lookup, model = Lookup(prediction), None
        if self.small is not None and self.prefixes is not None:
            model = DraftModel(SmallModel(self.prefixes, sampler), self.small)
        if options.draft_tokens is None and options.rule == "coupled":
            if self._function is None:
                return Planner(self.target, [lookup], model)
            return Planner(
                self.target, [Rationed(self._function, sampler.vocab_size, self.target.costs), lookup], model
            )

        length = _REJECTION_GUESSES if options.draft_tokens is None else options.draft_tokens
        if self._function is not None and not prediction:
            return Chain(Function(self._function, sampler.vocab_size), length)
        if model is None or prediction:
            return Chain(lookup, length)
        if options.rule == "rejection":
            return SampledChain(model.source, length, sampler)
        return Chain(model.source, length)
