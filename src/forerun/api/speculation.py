"""Which drafter a request gets."""

from forerun.api.settings import Options
from forerun.decoding.engine import Engine
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import Drafter
from forerun.drafting.chain import Chain, SampledChain
from forerun.drafting.costs import TimedEngine
from forerun.drafting.function import DraftFunction, Function
from forerun.drafting.lookup import Lookup
from forerun.drafting.planner import DraftModel, Planner
from forerun.drafting.small_model import SmallModel
from forerun.drafting.source import Source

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
        free: list[Source] = [Lookup(prediction)]
        if self._function is not None:
            free.insert(0, Function(self._function, sampler.vocab_size))
        model = None
        if self.small is not None and self.prefixes is not None:
            model = DraftModel(SmallModel(self.prefixes, sampler), self.small)
        if options.draft_tokens is None and options.rule == "coupled":
            return Planner(self.target, free, model)

        length = _REJECTION_GUESSES if options.draft_tokens is None else options.draft_tokens
        if prediction:
            return Chain(free[-1], length)
        if model is None:
            return Chain(free[0], length)
        if options.rule == "rejection":
            return SampledChain(model.source, length, sampler)
        return Chain(model.source, length)
