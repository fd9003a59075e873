"""`tool_choice="none"`.

A ban alone makes a model that sees tools write its call in some other way. So a first turn is shown none.
Later they stay in the prompt, for the prefix cache, and a note tells the model what the ban enforces.
"""

from collections.abc import Mapping
from functools import partial

from forerun.decoding.processors import ProcessorConfig
from forerun.settings.call import Options
from forerun.text.chat.prompt import Prompt
from forerun.text.parsing.response_format import TAG, ResponseFormat
from forerun.text.tokenizer.pieces import encode_pieces
from forerun.text.tokenizer.tokenizer import Tokenizer

_BARE_OPENINGS = ("{", '{"')
_NOTE = "\n\nTools are switched off for this reply. Answer without calling one."


def forbids_calls(options: Options) -> bool:
    """A constraint leaves no room for a call anyway."""
    return options.tool_choice == "none" and bool(options.tools) and not options.is_constrained


def with_note(prompt: Prompt | None) -> Prompt | None:
    """None for a first turn. In a message of its own, the note would make templates drop past thinking."""
    match prompt:
        case [*earlier, Mapping() as last] if any(map(_is_reply, earlier)):
            match None if _is_reply(last) else last.get("content"):
                case str(text):
                    return [*earlier, {**last, "content": text + _NOTE}]
                case [*parts]:
                    return [*earlier, {**last, "content": [*parts, _NOTE]}]
            return prompt
    return None


def _is_reply(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "assistant"


def call_bans(form: ResponseFormat, tokenizer: Tokenizer, thinks: bool) -> ProcessorConfig | None:
    if not ((calls := form.regions.get("calls")) and calls.open):
        return None
    encode = partial(tokenizer.encode, add_special_tokens=False)
    texts = [
        *calls.open.literals,
        calls.open.spelled("f") or "",
        (calls.open.trigger or "").replace("\\", ""),
    ]
    tags = [tag[0] for text in texts if (tag := TAG.match(text.lstrip()))]
    # With the space that SentencePiece puts before a text, and without it.
    markers = [ids for tag in tags for ids in (encode(tag), encode_pieces(tokenizer, [tag]))]
    # A marker of several tokens is stopped only at its last one, so the reply may not begin like it.
    openings = [*markers, *map(encode, _BARE_OPENINGS if calls.open.spelling == "" else ())]
    thoughts = (encode(form.think), encode_pieces(tokenizer, [form.think])) if thinks else ()
    firsts = {ids[0] for ids in openings} - {ids[0] for ids in thoughts if ids}
    if form.call_starts:
        markers = [encode(before) + encode(start)[:1] for before, start in form.call_starts]
    return ProcessorConfig(bad_words_ids=markers, begin_suppress_tokens=[*firsts])
