"""Every form of prompt, checked and turned into token ids."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from forerun.errors import ForerunError
from forerun.text.chat.control_tokens import ControlTokens
from forerun.text.chat.conversation import continues, reply_gap, turn_start
from forerun.text.chat.messages import read_messages
from forerun.text.template.chat_template import ChatTemplate
from forerun.text.tokenizer.pieces import LEADS, encode_pieces
from forerun.text.tokenizer.tokenizer import Tokenizer
from forerun.text.tokenizer.windows import common_prefix_length

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

_WAY_OUT = "Pass a string, a list of messages or a list of token ids."
_EMPTY = "The prompt is empty. Pass some text, a message or a token id."
_CONTROL_TOKENS: WeakKeyDictionary[Tokenizer, ControlTokens] = WeakKeyDictionary()


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    is_chat: bool = False  # it went through the chat template
    begun: str = ""  # of a continued message, the text after the assistant's header


def read_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt | None,
    *,
    raw: bool,
    template_variables: Mapping[str, object],
    separators: Sequence[int] = (),
    limit: float = math.inf,
) -> Encoded:
    """At least one token id. The caller checks their range and their number against the model.

    `separators` are the start and end tokens of the model's config, for a tokenizer that names no start.
    A long text that is sure to pass `limit` tokens raises ContextError before all of it is tokenized.
    """
    if isinstance(prompt, str) and (raw or tokenizer.chat_template is None):
        encoded = Encoded(_document(tokenizer, prompt, separators, limit))
    else:
        encoded = _encode(tokenizer, prompt, raw, template_variables, limit)
    if template_variables.get("documents") and not encoded.is_chat:
        raise ForerunError("Only a chat template takes documents; put their text in the prompt.")
    if not encoded.ids:
        raise ForerunError("The prompt encodes to no tokens. Pass text that the model's tokenizer keeps.")
    return encoded


def encode_continuation(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    text: str,
    *,
    is_chat: bool,
    template_variables: Mapping[str, object],
    limit: float = math.inf,
) -> list[int]:
    """The ids of `text` as it goes on from the decoder's `prompt`. In a chat it is the assistant's."""
    if not text:
        return []
    first, rest = text, list[str]()
    if is_chat and (template := tokenizer.chat_template):
        gap = "" if continues(template_variables) else reply_gap(template)
        control = _control_tokens(tokenizer)
        first, *rest = control.text_pieces(text, control.of_replies)
        first = first if gap.isspace() and text[0].isspace() else gap + first
    last = tokenizer.spelling(prompt[-1]) or ""
    if last not in tokenizer.added_tokens:
        return encode_pieces(tokenizer, [first, *rest], limit, (*LEADS, last.lstrip("▁")))
    if len(prompt) == 1:  # The text starts a document.
        return _starting(tokenizer, [first, *rest], limit)
    # Tokenizers differ in whether a space follows an added token.
    return encode_pieces(tokenizer, [first], limit, (last, *LEADS)) + encode_pieces(tokenizer, rest, limit)


def encode_plain(tokenizer: Tokenizer, text: str, limit: float, *, continues: bool = False) -> list[int]:
    """The ids of a text whose control tokens stay text. Unless it `continues` one, it starts a document."""
    pieces = _control_tokens(tokenizer).text_pieces(text)
    return encode_pieces(tokenizer, pieces, limit) if continues else _starting(tokenizer, pieces, limit)


def filled_document(tokenizer: Tokenizer, parts: Sequence[str], limit: float) -> str | list[int]:
    """A raw prompt of the user's own texts and others' in turns. The others' control tokens stay text."""
    pieces = [""]
    for index, part in enumerate(parts):
        first, *rest = _control_tokens(tokenizer).text_pieces(part) if index % 2 else [part]
        pieces[-1:] = pieces[-1] + first, *rest
    if len(pieces) == 1:
        return pieces[0]
    (before, after), ids = special_tokens_around(tokenizer), _starting(tokenizer, pieces, limit)
    return [*([] if ids[: len(before)] == before else before), *ids, *after]


def special_tokens_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a document, and after it."""
    around, ids = (tokenizer.encode(text, add_special_tokens=True) for text in ("", "a"))
    starts = common_prefix_length(around, ids)
    return around[:starts], around[starts:]


def _encode(
    tokenizer: Tokenizer, prompt: object, raw: bool, variables: Mapping[str, object], limit: float
) -> Encoded:
    if isinstance(prompt, np.ndarray):
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu":
            raise ForerunError(
                f"The prompt is an array of {prompt.dtype} with shape {prompt.shape}. "
                "Pass token ids as one row of integers."
            )
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray | memoryview):
        raise ForerunError(f"The prompt has type {type(prompt).__name__}. {_WAY_OUT}")
    if not prompt:
        raise ForerunError(_EMPTY)

    if isinstance(prompt, str):
        return _encode(tokenizer, [{"role": "user", "content": prompt}], raw, variables, limit)
    if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in prompt):
        return Encoded([int(item) for item in prompt])
    if not all(isinstance(item, Mapping) for item in prompt):
        types = " and ".join(sorted({type(item).__name__ for item in prompt}))
        raise ForerunError(f"The prompt is a list of {types}. {_WAY_OUT}")

    if raw:
        raise ForerunError(
            "raw=True skips the chat template, which messages need. Drop it, or pass a string."
        )
    if tokenizer.chat_template is None:
        raise ForerunError("The model has no chat template for messages. Pass a string, or use a chat model.")
    try:
        return _chat(tokenizer, tokenizer.chat_template, prompt, variables, limit)
    except RecursionError:
        raise ForerunError("The messages or the template's variables nest too deep; flatten them.") from None


def _document(tokenizer: Tokenizer, text: str, separators: Sequence[int], limit: float) -> list[int]:
    around = tokenizer.encode("", add_special_tokens=True)
    if not text:
        return around or [_separator(tokenizer, separators)]
    ids = tokenizer.encode(text, add_special_tokens=True, limit=limit)
    # T5 adds only an EOS, which is no second BOS.
    is_doubled = around and ids[:2] == around[:1] * 2
    return ids[1:] if is_doubled and tokenizer.encode("a", add_special_tokens=True)[0] == ids[0] else ids


def _separator(tokenizer: Tokenizer, others: Sequence[int]) -> int:
    """The token that separated documents in training. A chat model may name a turn's marker as its BOS."""
    added = tokenizer.added_tokens
    tokens = (added.get("<|endoftext|>"), tokenizer.start_token_id, added.get("<|end_of_text|>"))
    for token in (*tokens, *others, *sorted(tokenizer.end_token_ids)):
        if token is not None:
            return token
    raise ForerunError(_EMPTY)


def _chat(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    given: Sequence[Mapping[str, Any]],
    variables: Mapping[str, object],
    limit: float,
) -> Encoded:
    control = _control_tokens(tokenizer)
    messages = read_messages(given, template.words(variables))
    pieces = control.pieces(template, messages, variables)
    # The template writes the special tokens itself.
    ids = _starting(tokenizer, pieces, limit)
    if ids[:2] == [tokenizer.start_token_id] * 2:
        ids = [ids[0], *dropwhile(ids[0].__eq__, ids)]
    if not continues(variables):
        return Encoded(ids, is_chat=True)
    unsaid = control.pieces(template, [*messages[:-1], {"role": "assistant", "content": ""}], variables)
    text = "".join(pieces)
    return Encoded(ids, is_chat=True, begun=text[turn_start(template, text, "".join(unsaid)) :])


def _control_tokens(tokenizer: Tokenizer) -> ControlTokens:
    if (control := _CONTROL_TOKENS.get(tokenizer)) is None:
        template = tokenizer.chat_template or ChatTemplate({"default": ""}, {})
        control = _CONTROL_TOKENS[tokenizer] = ControlTokens.of(tokenizer, template)
    return control


def _starting(tokenizer: Tokenizer, pieces: Sequence[str], limit: float) -> list[int]:
    first = tokenizer.encode(pieces[0], add_special_tokens=False, limit=limit)
    return first + encode_pieces(tokenizer, pieces[1:], limit)
