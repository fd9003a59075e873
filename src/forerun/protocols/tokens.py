"""/tokenize and /detokenize, in vLLM's spelling and in llama.cpp's."""

from collections.abc import Callable

from forerun.errors import ForerunError, must_be
from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Body, Json, optional, required
from forerun.protocols.call import Call, answered
from forerun.protocols.completions.chat import read_messages
from forerun.protocols.openai import OPENAI
from forerun.protocols.route import Route, Service
from forerun.text.chat.prompt import encode_plain, special_tokens_around
from forerun.text.tokenizer.detokenizer import bytes_in_text
from forerun.text.tokenizer.windows import require_within

MAX_TOKENS = 2**20
_INPUTS = ("prompt", "content", "messages")


def _tokenize(service: Service, body: Body, check: Callable[[], None]) -> Call:
    frontend = service.frontend
    with_pieces, with_spellings = (
        optional(body, name, bool) for name in ("with_pieces", "return_token_strs")
    )
    match [name for name in _INPUTS if body.get(name) is not None]:
        case ["messages"]:
            ids = _of_chat(service, body)
        case [name]:
            ids = _of_text(frontend, body, name)
        case _:
            raise ForerunError("Send exactly one of prompt, content and messages.")
    require_within(MAX_TOKENS, [len(ids)])
    data = bytes_in_text(frontend.tokenizer)
    return answered(
        {
            "count": len(ids),
            "max_model_len": frontend.context_length,
            "tokens": (_piece(token, data(token)) for token in ids) if with_pieces else ids,
            "token_strs": map(frontend.tokenizer.spelling, ids) if with_spellings else None,
        }
    )


def _of_chat(service: Service, body: Body) -> list[int]:
    """The tokens that a chat would prefill."""
    if optional(body, "add_special", bool) or optional(body, "parse_special", bool) is False:
        raise ForerunError("add_special and parse_special are only for a text; leave them out.")
    settings = service.settings(body, "chat")
    return service.frontend.tokenize(read_messages(body), settings, must_fit=False, limit=MAX_TOKENS)


def _of_text(frontend: Frontend, body: Body, name: str) -> list[int]:
    tokenizer, text = frontend.tokenizer, required(body, name, str)
    asked = {optional(body, each, bool) for each in ("add_special_tokens", "add_special")} - {None}
    if len(asked) > 1:
        raise ForerunError("add_special_tokens and add_special mean the same and differ; send only one.")
    adds = bool(asked.pop()) if asked else name == "prompt"  # each server's own default
    if optional(body, "parse_special", bool) is False:
        start, end = special_tokens_around(tokenizer) if adds else ([], [])
        return [*start, *encode_plain(tokenizer, text, MAX_TOKENS), *end]
    if adds and text:
        return frontend.tokenize(text, {"raw": True}, must_fit=False, limit=MAX_TOKENS)
    return tokenizer.encode(text, add_special_tokens=adds, limit=MAX_TOKENS)


def _piece(token: int, data: bytes) -> Json:
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def _detokenize(service: Service, body: Body, check: Callable[[], None]) -> Call:
    tokenizer, size = service.frontend.tokenizer, service.frontend.engine.vocab_size
    if len(ids := required(body, "tokens", list)) > MAX_TOKENS:
        raise ForerunError(f"There are over {MAX_TOKENS:,} tokens; send fewer at a time.")
    for token in ids:
        if type(token) is not int or not 0 <= token < size:
            raise must_be("A token id", token, f"a whole number from 0 to {size - 1}")
    # They differ where a tokenizer puts a space before a text: llama.cpp keeps it, and vLLM does not.
    content = b"".join(map(bytes_in_text(tokenizer), ids)).decode(errors="replace")
    return answered({"prompt": tokenizer.decode(ids, skip_special_tokens=False), "content": content})


TOKENIZE, DETOKENIZE = Route(OPENAI, _tokenize), Route(OPENAI, _detokenize)
