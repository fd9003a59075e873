"""From one row of logits to a token: penalties, filters and noise."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.engine import EncoderInput
from forerun.decoding.noise import gumbel, noisy_argmax, request_key
from forerun.decoding.processors import Budget, Grammar, LogitsProcessors
from forerun.decoding.user_processors import Floats, UserProcessor, apply_processors
from forerun.errors import EngineError, ForerunError

_BARELY_POSSIBLE = -1e9  # the score of a token that a bias bans and the budget forces
_NO_TOKENS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Sampling:
    """The settings that shape a position's distribution. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


def require_sound(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(logits.max()):
        raise EngineError("The model gave NaN or infinite logits; its weights are damaged, so get it again.")
    return logits


def log_softmax(logits: NDArray[np.floating]) -> Floats:
    shifted: Floats = logits.astype(np.float64) - logits.max()
    shifted -= numerics.log(numerics.total(numerics.exp(shifted)))
    return shifted


def _nucleus_edge(scores: Floats, top_p: float) -> float:
    """The lowest of the fewest best scores that hold `top_p` of the mass. The highest must be 0."""
    total = numerics.total(numerics.exp(scores))
    # All tokens below this hold less than the mass that is cut, so they need no sorting.
    ranked = np.sort(scores[scores >= numerics.log((1 - top_p) / len(scores))])[::-1]
    return float(ranked[np.searchsorted(np.cumsum(numerics.exp(ranked[:-1])), top_p * total)])


def _atypical(scores: Floats, typical_p: float) -> NDArray[np.intp]:
    """All but the tokens that hold `typical_p` of the mass, with surprise nearest to the entropy."""
    ids = np.flatnonzero(scores > -np.inf)
    logprobs = log_softmax(scores[ids])
    chances = numerics.exp(logprobs)
    distances = np.abs(logprobs - numerics.total(chances * logprobs))
    order = np.argsort(distances, kind="stable")
    last = order[np.searchsorted(np.cumsum(chances[order[:-1]]), typical_p)]
    return np.extract(distances > distances[last], ids)


def filtered(scores: Floats, settings: Sampling) -> Floats:
    """Temperature, top-k, top-p, min-p and typical-p, in turn and in place. Ties stay; the rest get -inf."""
    scores -= scores.max()
    with np.errstate(over="ignore"):
        scores /= settings.temperature
    cut = -np.inf
    if 0 < settings.top_k < len(scores):
        cut = np.partition(scores, -settings.top_k)[-settings.top_k]
    if settings.top_p < 1:
        cut = _nucleus_edge(scores if cut == -np.inf else scores[scores >= cut], settings.top_p)
    if settings.min_p > 0:
        cut = max(cut, float(numerics.log(settings.min_p)))
    scores[scores < cut] = -np.inf
    if settings.typical_p < 1:
        scores[_atypical(scores, settings.typical_p)] = -np.inf
    return scores


class Sampler:
    """One request's way to choose. `history` is always the prompt and all tokens since.

    `choose` and `walk` call the user's processors, so a rule calls one of them once for each token that it
    yields. All else may be asked about any position, and knows nothing of those processors.
    """

    def __init__(
        self,
        settings: Sampling,
        seed: int,
        prompt: Sequence[int],
        vocab_size: int,
        encoder_input: EncoderInput | None = None,
        processors: LogitsProcessors | None = None,
        choice: int = 0,
        grammar: Grammar | None = None,
        budget: Budget | None = None,
        user_processors: Sequence[UserProcessor] = (),
    ) -> None:
        self.settings = settings
        self.vocab_size = vocab_size
        self.key = request_key(seed, prompt, choice, encoder_input)
        self.prompt_length = len(prompt)
        self._processors = processors
        self._grammar = grammar
        self._budget = budget
        self._user_processors = user_processors

    @cached_property
    def rng(self) -> np.random.Generator:
        """Only the rejection rule draws from this, and it uses each number once."""
        return np.random.default_rng(self.key)

    @property
    def can_force(self) -> bool:
        return any(each is not None for each in (self._grammar, self._processors, self._budget))

    @cached_property
    def _draft_grammar(self) -> Grammar | None:
        """Draft tokens get their own copy, so that none can use up a limit of the one that decides."""
        return self._grammar and self._grammar.copy()

    @cached_property
    def _bias(self) -> tuple[NDArray[np.intp], Floats]:
        bias = self.settings.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float64)

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """A pure function of the walked scores and the key, distributed as their `probabilities`."""
        scores = self.walk(logits, history)
        if self.settings.temperature == 0:
            return int(scores.argmax())
        return noisy_argmax(filtered(scores, self.settings), self.key, len(history))

    def walk(self, logits: NDArray[np.float32], history: Sequence[int]) -> Floats:
        """The scores of the reply's next token: `adjusted`, and then through the user's processors."""
        scores = self.adjusted(require_sound(logits), history)
        if not self._user_processors:
            return scores
        processed = apply_processors(self._user_processors, history, scores)
        if processed.max() > -np.inf:
            return processed
        if self._due(history) or self._forced_by_config(history):
            return scores
        raise ForerunError(
            "logits_processors ban every token that the grammar and other settings allow; leave one finite."
        )

    def forced(self, history: Sequence[int]) -> int | None:
        """A token that is all but sure to come next, whatever the logits. It serves only as a draft token."""
        if due := self._due(history):
            return due[0] if len(due) == 1 else None
        if self._draft_grammar is not None:
            with suppress(ForerunError):
                return self._draft_grammar.forced(history[self.prompt_length :])
            return None
        tokens = self._forced_by_config(history)
        return tokens[0] if len(tokens) == 1 else None

    def imitate(self, ids: NDArray[np.int32], logits: NDArray[np.float32], history: Sequence[int]) -> Floats:
        """A drafter's few best logits, moved as `choose` will move the target's. In units of logits."""
        scores = self._penalized(logits, history, ids)
        if due := self._due(history):
            return np.where(np.isin(ids, due), scores, -np.inf)
        if len(banned := self._banned(history)):
            scores[(ids[:, None] == banned).any(1)] = -np.inf
        with suppress(ForerunError):
            grammar = self._draft_grammar
            if grammar and (allowed := grammar.allowed(history[self.prompt_length :])) is not None:
                scores[~allowed[ids]] = -np.inf
        if self.settings.temperature == 0 or not np.isfinite(scores.max()):
            return scores
        noisy = filtered(scores.copy(), self.settings) + gumbel(self.key, len(history), ids)
        moved: Floats = scores.max() + self.settings.temperature * noisy
        return moved

    def distribution(self, logits: NDArray[np.float32], history: Sequence[int]) -> Floats:
        return self.probabilities(self.adjusted(require_sound(logits), history))

    def probabilities(self, scores: Floats) -> Floats:
        if self.settings.temperature == 0:
            return np.eye(1, len(scores), int(scores.argmax())).ravel()
        return numerics.exp(log_softmax(filtered(scores, self.settings)))

    def draw(self, weights: Floats) -> int:
        """A token in proportion to `weights`, and never one of weight 0."""
        ids = np.flatnonzero(weights)
        mass = np.cumsum(weights[ids])
        return int(ids[np.searchsorted(mass, self.rng.random() * mass[-1])])

    def adjusted(self, logits: NDArray[np.floating], history: Sequence[int]) -> Floats:
        """After the bias, the penalties and all that forces or bans tokens, but not the filters."""
        scores = self._penalized(logits, history, slice(None))
        if due := list(self._due(history)):
            only = np.full(len(scores), -np.inf)
            only[due] = np.maximum(scores[due], _BARELY_POSSIBLE)
            return only
        if self._grammar and (allowed := self._grammar.allowed(history[self.prompt_length :])) is not None:
            scores = np.where(allowed, scores, -np.inf)
        if forced := list(self._forced_by_config(history)):
            scores.fill(-np.inf)
            scores[forced] = 0
            return scores
        scores[self._banned(history)] = -np.inf
        if (self._processors or self.settings.logit_bias) and scores.max() == -np.inf:
            raise ForerunError(
                "logit_bias, min_tokens, no_repeat_ngram_size, the bad words or the checkpoint's generation "
                "config ban every token that may come next; ban fewer, or ask for a shorter reply."
            )
        return scores

    def _due(self, history: Sequence[int]) -> Sequence[int]:
        return self._budget.forced(history[self.prompt_length :]) if self._budget else ()

    def _forced_by_config(self, history: Sequence[int]) -> Sequence[int]:
        return self._processors.forced(history) if self._processors and not self._grammar else ()

    def _banned(self, history: Sequence[int]) -> NDArray[np.intp]:
        banned = self._processors.banned(history) if self._processors else _NO_TOKENS
        if self._budget:
            return np.append(banned, np.array(self._budget.banned(history[self.prompt_length :]), np.intp))
        return banned

    def _penalized(
        self, logits: NDArray[np.floating], history: Sequence[int], ids: NDArray[np.int32] | slice
    ) -> Floats:
        settings = self.settings
        scores = logits.astype(np.float64)
        if settings.logit_bias and isinstance(ids, slice):
            scores[self._bias[0]] += self._bias[1]
        elif settings.logit_bias:
            scores += [settings.logit_bias.get(token, 0.0) for token in np.asarray(ids).tolist()]
        if settings.repetition_penalty != 1:
            seen = np.bincount(history, minlength=self.vocab_size)[ids] > 0
            penalty = settings.repetition_penalty
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            reply = np.asarray(history[self.prompt_length :], np.intp)
            counts = np.bincount(reply, minlength=self.vocab_size)[ids]
            scores -= settings.presence_penalty * (counts > 0) + settings.frequency_penalty * counts
        return scores
