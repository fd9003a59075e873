"""The tokens that a grammar allows, from llguidance."""

import copy
import re
import time
from collections.abc import Callable, Sequence, Set
from functools import cache
from typing import Self, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.text.tokenizer.detokenizer import bytes_in_text
from forerun.text.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")

MAX_GAP = 4  # characters of whitespace between the parts of a reply

# Each optional property takes four Earley items.
_LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)
# For each mask, llguidance tokenizes all text that is forced from there on, and uses only the first token.
_FORCED_BYTES = 1024
_TOKENS_PER_CALL = 64  # Consuming tokens holds the GIL. Compiling and masking release it.
_DRAFT_SECONDS = 0.001  # the mean time that a draft token's mask may take, since every request waits for it


class _Spellings:
    """A tokenizer as llguidance takes it. One extra id stands for all of the model's end tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, hidden: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("\n", add_special_tokens=False)
        data = bytes_in_text(tokenizer)
        self.tokens = [b"" if i in hidden else data(i) for i in range(size)]
        self._ids = {text: token for token, text in enumerate(self.tokens) if text}
        self._longest = max(map(len, self.tokens))
        self.tokens.append(b"<end>")
        self.eos_token_id, self.special_token_ids = size, [size]

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text[:_FORCED_BYTES].decode(errors="ignore").encode())

    def encode(self, text: bytes) -> list[int]:
        """Tokens with exactly these bytes, as the tokenizer gives them in the middle of a text."""
        # Many tokenizers put a space before a text's first word.
        for lead, skip in (("", 0), ("\n", len(self._lead))):
            ids = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)[skip:]
            pieces = [self.tokens[token] if token < self.eos_token_id else b"" for token in ids]
            if all(pieces) and b"".join(pieces) == text:
                return ids
        ids, place = [], 0
        while found := [n for n in range(1, self._longest + 1) if text[place : place + n] in self._ids]:
            ids.append(self._ids[text[place : place + found[-1]]])
            place += found[-1]
        return ids


class _Bytes:
    """A tokenizer of single bytes, for testing whether a grammar compiles."""

    bos_token_id, eos_token_id, special_token_ids = None, 256, (256,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()))


def fault(lark: str, steps: int = 1) -> str | None:
    """Why llguidance cannot compile the grammar, or cannot take its first `steps` bytes."""
    matcher = LLMatcher(_bytes(), lark, log_level=0, limits=_LIMITS)
    for _ in range(steps):
        if not matcher.is_stopped() and (last := matcher.compute_logit_bias()[:256].rstrip(b"\0")):
            matcher.consume_token(len(last) - 1)
    return _cause(matcher)


def unenforceable(cause: str, subject: str = "schema") -> ForerunError:
    return ForerunError(f"The {subject} cannot be enforced: {cause:.300}. Change or simplify it.")


def _cause(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    # The rest of the message quotes the grammar, which is not what the user wrote.
    cause = re.split(r"\n\s*\d* *\|", matcher.get_error())[0]
    # A long regex would push its own fault out of the message.
    if found := re.search(r"regex parse error:\n(.*)\n( *)\^+\nerror: (.*)", cause):
        cause = f'{found[3]}, in the regex at "{found[1][len(found[2]) :]:.40}"'
    cause = " ".join(re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", cause).split())
    return cause.removesuffix(" <non-verbose/>").replace("NoExtensionBias", "no token can go on with it")


class Vocabulary:
    """One model's tokens, indexed for masks. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Set[int], markers: Set[int]) -> None:
        """Of the special tokens only the `markers` are text, so no grammar allows another."""
        self.size, self.ends = size, [token for token in ends if token < size]
        hidden = (tokenizer.special_token_ids - markers) | ends
        spellings = _Spellings(tokenizer, size, frozenset(hidden))
        self.tokens, self.encode = LLTokenizer(TokenizerWrapper(spellings)), spellings.encode


class Grammar:
    """Gives the mask after any reply. Each must agree with the tokens that `follow` has committed."""

    def __init__(self, vocabulary: Vocabulary, lark: str, subject: str = "schema") -> None:
        """Errors call it the `subject`."""
        self._vocabulary, self._subject, self._ends = vocabulary, subject, vocabulary.ends
        self._matcher = LLMatcher(vocabulary.tokens, lark, log_level=0, limits=_LIMITS)
        self._consumed: list[int] = []
        self._committed = [0]  # how many tokens `follow` has seen; shared with copies
        self._final = 0  # how many of the consumed tokens are committed ones, which need no comparing
        self._stop_tokens: list[int] = []
        self._draft_credit: float | None = None  # in seconds; only a copy for draft tokens has any
        # Whitespace may come first, and would hide that nothing can follow it.
        self.allowed(vocabulary.tokens.tokenize_str(" " * MAX_GAP))
        self._seek([])

    def for_new_reply(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._consumed = self._matcher.deep_copy(), list(self._consumed)
        other._committed, other._final = [0], 0
        return other

    def copy(self) -> Self:
        """For the same reply's draft tokens. Where masks are costly, it answers most questions with None."""
        other = self.for_new_reply()
        other._committed, other._draft_credit = self._committed, 100 * _DRAFT_SECONDS
        return other

    def without_ends(self) -> Self:
        """A copy after whose text the reply must go on."""
        other = self.for_new_reply()
        other._ends = []
        return other

    def continuing(self, begun: str, stop_tokens: Sequence[int]) -> Self | None:
        """A copy after the text that the prompt has `begun`, if that fits. `stop_tokens` may end it too."""
        other, tokens = self.for_new_reply(), self._vocabulary.encode(begun.encode())
        other._stop_tokens = list(stop_tokens)
        spelled = self._vocabulary.tokens.decode_bytes(tokens) == begun.encode()
        runs = (tokens[at : at + _TOKENS_PER_CALL] for at in range(0, len(tokens), _TOKENS_PER_CALL))
        fits = spelled and all(other._matcher.try_consume_tokens(run) == len(run) for run in runs)
        return other if fits else None

    def allowed(self, reply: Sequence[int]) -> NDArray[np.bool_] | None:
        """None after a reply that is over, or that the grammar forbids: only draft tokens lead there."""
        return self._rationed(self._allowed, reply)

    def forced(self, reply: Sequence[int]) -> int | None:
        return self._rationed(self._forced, reply)

    def taken(self, reply: Sequence[int]) -> int:
        """How many of the reply's first tokens it allows."""
        self._seek(reply)
        return len(self._consumed)

    def is_complete(self, reply: Sequence[int]) -> bool:
        return self._seek(reply) and self._matcher.is_accepting()

    def follow(self, reply: Sequence[int]) -> bool:
        """Commits the reply so far, and tells whether it is complete. A forbidden token raises."""
        if reply[-1] in self._stop_tokens:
            return True
        ended = reply[-1] in self._vocabulary.ends
        if not self._seek(reply[:-1] if ended else reply) or (ended and not self._matcher.is_accepting()):
            wanted = self._matcher.compute_ff_bytes().decode(errors="ignore")[:20]
            raise ForerunError(
                f"The model has no tokens for what the {self._subject} asks next"
                f"{f', {wanted!r}' * bool(wanted)}; change the {self._subject}, or use another model."
            )
        self._committed[0] = len(reply) - ended
        return self._matcher.is_stopped()

    def _rationed(self, answer: Callable[[Sequence[int]], T], reply: Sequence[int]) -> T | None:
        if self._draft_credit is None:
            return answer(reply)
        self._draft_credit += _DRAFT_SECONDS
        start = time.thread_time()
        result = answer(reply) if self._draft_credit > 0 else None
        self._draft_credit -= time.thread_time() - start
        return result

    def _allowed(self, reply: Sequence[int]) -> NDArray[np.bool_] | None:
        if not self._seek(reply):
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocabulary.size + 1, bitorder="little").view(np.bool_)
        mask[self._ends] = mask[-1]
        mask[self._stop_tokens] |= mask[-1]
        return mask[:-1] if mask[:-1].any() else None

    def _forced(self, reply: Sequence[int]) -> int | None:
        tokens = self._matcher.compute_ff_tokens() if self._seek(reply) else []
        return tokens[0] if tokens and tokens[0] < self._vocabulary.size else None

    def _seek(self, reply: Sequence[int]) -> bool:
        """Moves the matcher to the reply's end, and tells whether the grammar allows all of it."""
        consumed, shared = self._consumed, min(self._final, len(reply))
        while shared < min(len(reply), len(consumed)) and reply[shared] == consumed[shared]:
            shared += 1
        if shared < len(consumed):
            self._matcher.rollback(len(consumed) - shared)
        new = list(reply[shared:])
        consumed[shared:] = new[: self._matcher.try_consume_tokens(new)] if new else ()
        self._final = min(len(consumed), self._committed[0])
        self._check()
        return len(consumed) == len(reply)

    def _check(self) -> None:
        if cause := _cause(self._matcher):
            raise unenforceable(cause, self._subject)
