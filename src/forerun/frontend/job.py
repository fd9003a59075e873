"""One reply to make, checked and ready to run."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from forerun.decoding.request import DraftSettings
from forerun.decoding.scoring import ScoreTree
from forerun.frontend.inputs import Input
from forerun.frontend.structure import Shape
from forerun.settings.call import Options


@dataclass(frozen=True, slots=True)
class Job:
    """It holds no state, and shares its fields with the call's other jobs, so a waiting one costs little."""

    input: Input
    options: Options
    max_tokens: int  # lowered to what the context has room for
    end_tokens: Set[int] = frozenset()
    shape: Shape = Shape()  # noqa: RUF009
    draft: DraftSettings | None = None
    choice: int = 0  # the index among a prompt's `n` choices
    after: int | None = None  # the index in its call of an earlier job that must end first
    scored: Sequence[int] = ()  # if any, the reply is these tokens, for their log-probabilities
    score_tree: ScoreTree | None = None  # the reply is a record for each of its edges
    starts_text: bool = False  # the reply starts a text, though its prompt holds another

    @property
    def prompt_tokens(self) -> int:
        """As a usage counts them."""
        encoded = self.input.encoder_input
        return len(self.input.prompt if encoded is None else encoded.tokens) + len(self.scored)

    @property
    def text_before(self) -> Sequence[int]:
        """The tokens that the reply goes on from. They decide whether its first word keeps a space."""
        return () if self.starts_text else self.input.prompt

    @property
    def exact(self) -> bool:
        return self.options.lenience == 1 or not self.options.speculate

    @property
    def logprobs_per_token(self) -> int:
        return self.options.top_logprobs + 1 if self.options.logprobs or self.options.top_logprobs else 0

    @property
    def min_tokens(self) -> int:
        """What the reply is sure to have."""
        if self.scored or not (
            self.end_tokens or self.options.stop or self.shape.grammar or self.shape.choices
        ):
            return self.max_tokens
        return min(self.max_tokens, self.options.min_tokens or 1)

    @property
    def spaceless_starts(self) -> Set[int]:
        """Under `choices`, the first tokens whose leading space, if they have one, is no part of the text."""
        texts, spellings = self.options.choices or (), self.shape.choices or {}
        return {path[0] for path, index in spellings.items() if not texts[index][0].isspace()}

    def shown_tokens(self, special_tokens: Set[int]) -> Set[int]:
        """The special tokens that count as text."""
        return self.shape.markers if self.options.skip_special_tokens else special_tokens

    def silent_tokens(self, special_tokens: Set[int]) -> Set[int]:
        """The tokens that add nothing to a plain reply's text."""
        hidden = special_tokens - self.shown_tokens(special_tokens)
        return hidden if self.options.include_stop_str_in_output else hidden | self.end_tokens
