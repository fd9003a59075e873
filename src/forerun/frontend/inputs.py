"""A prompt as the input of each kind of model: a decoder alone, an encoder of text, or Whisper."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

from forerun.decoding.engine import EncoderInput
from forerun.decoding.request import Blank
from forerun.errors import ContextError, ForerunError
from forerun.files import MAX_CHARACTERS
from forerun.frontend.audio import read_audio
from forerun.frontend.no_calls import forbids_calls, with_note
from forerun.loaded import Started
from forerun.settings.call import Options
from forerun.settings.checks import whole_number
from forerun.text.chat.messages import read_messages
from forerun.text.chat.prompt import Prompt, read_prompt
from forerun.text.chat.transcript import transcript_opening

_CHARACTERS_PER_TOKEN = 32  # real text has about four
_MEDIA = ("image_url", "input_audio", "file")


@dataclass(frozen=True)
class Input:
    prompt: list[int]  # the decoder's
    encoder_input: EncoderInput | None = None
    blank: Blank | None = None
    is_chat: bool = False  # the prompt ends where the chat template lets the assistant speak
    begun: str = ""  # of a continued message, the prompt's text after the assistant's header
    bans_calls: bool = False  # the prompt shows tools that the reply may not call


def inputs_for(model: Started) -> Callable[[Prompt | None, Options, float], Input]:
    """The function's last argument is the most tokens that can fit."""
    match model.engine.traits.encoder:
        case "audio":
            return partial(_speech, model, model.decoder_start)
        case "text":
            return partial(_encoded, model, model.decoder_start)
    return partial(_text, model)


def in_range(ids: Iterable[object], vocab_size: int) -> list[int]:
    return [whole_number("A token id", token, 0, vocab_size - 1) for token in ids]


def require_room(name: str, value: object, context_length: int) -> None:
    if _is_longer(value, most := _CHARACTERS_PER_TOKEN * context_length):
        raise ContextError(
            f"{name} is far too long for a context of {context_length} tokens "
            f"(over {most:,} characters); shorten it."
        )


def _is_longer(value: object, most: int) -> bool:
    """Counts a text's characters, or those in any nest of lists and mappings, and stops at the limit."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, Mapping):
            # A part that is not text has an error of its own.
            item = [each for key, each in item.items() if key not in _MEDIA or item.get("type") != key]
        if isinstance(item, Collection) and getattr(item, "shape", None) != ():
            if (most := most - len(item)) < 0:
                return True
            stack += item if isinstance(item, list | tuple) else ()
    return False


def _text(model: Started, prompt: Prompt | None, options: Options, limit: float) -> Input:
    if options.audio is not None:
        raise ForerunError(f"{model.name} reads text, not sound; drop audio, or use a Whisper model.")
    if _is_longer(prompt, MAX_CHARACTERS):
        raise ContextError(f"The prompt has over {MAX_CHARACTERS:,} characters; shorten it.")
    if forbids_calls(options):
        noted = with_note(prompt)
        prompt, options = (prompt, replace(options, tools=())) if noted is None else (noted, options)
    start = model.generation_config.get("bos_token_id")
    read = read_prompt(
        model.tokenizer,
        prompt,
        raw=options.raw,
        template_variables=options.template_variables,
        separators=([start] if isinstance(start, int) else []) + sorted(model.end_tokens),
        limit=limit,
    )
    ids = in_range(read.ids, model.engine.vocab_size)
    return Input(ids, is_chat=read.is_chat, begun=read.begun, bans_calls=forbids_calls(options))


def _encoded(
    model: Started, start: list[int], prompt: Prompt | None, options: Options, limit: float
) -> Input:
    if model.tokenizer.chat_template is None and not options.raw and _is_chat(prompt):
        prompt = _only_message(prompt, options)
    ids, most = _text(model, prompt, options, limit).prompt, min(limit, model.engine.traits.encoder_length)
    if len(ids) > most:
        raise ContextError(f"The prompt has {len(ids)} tokens, and the encoder reads {most}; shorten it.")
    # A constraint starts at the reply's first token, so one that is forced there must come before it.
    if options.processor_config and options.is_constrained:
        start = [*start, *options.processor_config.forced_bos_token_id[:1]]
    return Input(start, EncoderInput(tuple(ids)))


def _is_chat(prompt: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    return isinstance(prompt, Sequence) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


def _only_message(chat: Sequence[Mapping[str, Any]], options: Options) -> str:
    """T5 knows no turns, and a made-up way to join them would give poor replies in silence."""
    messages = read_messages(chat, ())
    if (roles := [each["role"] for each in messages]) != ["user"]:
        has = f"the roles {', '.join(roles[:4])}{' and more' * (len(roles) > 4)}"
        raise ForerunError(
            f"The model has no chat template, so a chat must be one user message, but this one has {has}; "
            "put all its text in one user message."
        )
    if options.continue_final_message:
        raise ForerunError(
            "The model has no chat template to continue a message; drop continue_final_message."
        )
    return str(messages[0]["content"])


def _speech(model: Started, start: list[int], prompt: Prompt | None, options: Options, limit: float) -> Input:
    if options.audio is None:
        raise ForerunError(f"{model.name} reads sound; pass a file or samples as audio= (--audio).")
    encoder_input = EncoderInput(samples=read_audio(options.audio).tobytes())
    if prompt is not None and not isinstance(prompt, str):
        ids = read_prompt(model.tokenizer, prompt, raw=False, template_variables={}, limit=limit).ids
        return Input(in_range(ids, model.engine.vocab_size), encoder_input)
    ids, place, languages = transcript_opening(
        model.tokenizer, model.generation_config, start[0], prompt or ""
    )
    blank = Blank(place, languages) if languages else None
    return Input(in_range(ids, model.engine.vocab_size), encoder_input, blank)
