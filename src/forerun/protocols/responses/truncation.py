"""`truncation: "auto"`, which drops the oldest messages of a conversation that is too long."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from forerun.errors import ContextError
from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Json
from forerun.protocols.responses.stored import packed
from forerun.text.chat.messages import leading_instructions


def truncated(
    frontend: Frontend, messages: list[Json], settings: Json, check: Callable[[], None]
) -> list[Json]:
    """The leading system messages stay, and so does the last turn, even if those alone are too long."""
    context = frontend.context_length
    reply = min(frontend.options(settings).max_tokens or context, context // 4)
    system = leading_instructions(messages)
    rest = messages[len(system) :]

    def fits(cut: int) -> bool:
        check()
        try:
            return len(frontend.tokenize(system + rest[cut:], settings, must_fit=True)) + reply <= context
        except ContextError:
            return False

    if fits(0):
        return messages
    cuts = [0, *_cuts(rest, step=context // 2)]
    return system + rest[cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)] :]


def _cuts(messages: list[Json], step: int) -> Iterator[int]:
    """Places `step` bytes apart, and the last one. None parts a result from its call.

    They stay where they are as the conversation grows, so most of its turns still hit the prefix cache.
    """
    since = last = 0
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            last = index
            if since >= step:
                yield index
                since = 0
        since += len(packed(message))
    yield last
