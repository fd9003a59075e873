"""/v1/messages and /v1/messages/count_tokens"""

from collections.abc import Callable

from forerun.errors import ContextError
from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Body, Json, optional
from forerun.protocols.call import Call, answered
from forerun.protocols.messages.api import ANTHROPIC
from forerun.protocols.messages.reply import Events, Message
from forerun.protocols.messages.request import TRANSLATED, as_chat, shows_thinking
from forerun.protocols.replay import replay_fields
from forerun.protocols.route import Route, Service
from forerun.settings.checks import whole_number

_COUNTED = 32  # characters for each token of the context; a longer prompt is refused without its count


def _create(service: Service, body: Body, check: Callable[[], None]) -> Call:
    frontend, streams = service.frontend, bool(optional(body, "stream", bool))
    max_tokens = whole_number("max_tokens", body.get("max_tokens"), int(streams))
    chat: Json = as_chat(body) | {"max_tokens": max_tokens or 1}
    settings = service.settings(chat, "chat", TRANSLATED)
    try:
        [job] = frontend.prepare(chat["messages"], settings, salt=service.salt(chat))
    except ContextError as error:
        raise _too_long(frontend, chat["messages"], settings, error) from error
    head = {"model": frontend.name, **replay_fields(service, [job])}
    message = Message(job, head, max_tokens and settings["max_tokens"], shows_thinking=shows_thinking(body))
    return Call([job], Events(message) if streams else None, message.whole)


def _too_long(frontend: Frontend, messages: list[Json], settings: Json, error: ContextError) -> ContextError:
    """In the words at which Claude Code compacts. From the numbers it learns how much it must drop."""
    most, cause = frontend.context_length - 1, str(error)
    if sum(len(message["content"]) for message in messages) < _COUNTED * most:
        if (count := len(frontend.tokenize(messages, settings, must_fit=False))) <= most:
            return ContextError(cause)
        cause = f"{count} tokens > {most} maximum"
    return ContextError(f"prompt is too long: {cause}")


def _count(service: Service, body: Body, check: Callable[[], None]) -> Call:
    chat = as_chat(body)
    settings = service.settings(chat, "chat", TRANSLATED)
    ids = service.frontend.tokenize(chat["messages"], settings, must_fit=False)
    return answered({"input_tokens": len(ids)})


CREATE, COUNT = Route(ANTHROPIC, _create), Route(ANTHROPIC, _count)
