"""Whether a reply may think, and the budget that bounds its thinking."""

from collections.abc import Callable, Set
from functools import cached_property, partial

from forerun.errors import ForerunError
from forerun.settings.call import Options
from forerun.text.chat.effort import effort_budget
from forerun.text.parsing.response_format import ResponseFormat
from forerun.text.thinking_budget import ThinkingBudget, ThinkingMarkers
from forerun.text.tokenizer.tokenizer import Tokenizer


class Thinking:
    """One model's. Of the special tokens, only the `shown` are text."""

    def __init__(
        self, tokenizer: Tokenizer, form: ResponseFormat, shown: Set[int], ends: Set[int], vocab_size: int
    ) -> None:
        self._tokenizer, self._format, self._shown = tokenizer, form, shown
        self._ends, self._vocab_size = ends, vocab_size

    @cached_property
    def is_trained(self) -> bool:
        template, think = self._tokenizer.chat_template, self._format.think
        return (
            self._format.anchor is not None
            or len(self._tokenizer.encode(think, add_special_tokens=False)) == 1
            # "think>" also finds a template that only writes the closing marker.
            or (template is not None and template.mentions(think[1:]))
        )

    @cached_property
    def markers(self) -> ThinkingMarkers | None:
        return ThinkingMarkers.of(
            self._tokenizer, self._format, lambda token: token in self._ends or token >= self._vocab_size
        )

    def is_allowed(self, options: Options) -> bool:
        """Under a grammar. A model not trained for it would use it to evade a schema."""
        return self.is_trained if options.thinking is None else options.thinking

    def require_no_budget(self, options: Options) -> None:
        """For a reply that is not split."""
        if options.thinking_budget is not None and self.is_trained:
            raise ForerunError("thinking_budget needs the chat template; give text or messages, without raw.")

    def budget(
        self, options: Options, form: ResponseFormat, opening: str, *, enforced: bool
    ) -> Callable[[], ThinkingBudget] | None:
        """Makes each choice's. The prompt has written the `opening`."""
        limit, template = options.thinking_budget, self._tokenizer.chat_template
        if limit is None and template:
            limit = effort_budget(template, options.template_variables, options.reasoning_effort)
        if limit is None or "reasoning" not in form.regions:
            return None
        if self.markers is None:
            if options.thinking_budget is not None and self.is_trained:
                raise ForerunError("No marker can close this model's thinking; drop thinking_budget.")
            return None
        hidden = self._tokenizer.special_token_ids - self._shown if options.skip_special_tokens else set()
        # Only a response template lets the thinking open after some text, and only outside an enforced reply.
        others = form.openers("text", *["calls"] * bool(options.offered_tools))
        until = others if form.anchor is not None and not enforced else None
        return partial(ThinkingBudget, self.markers, limit, opening, hidden, until)
