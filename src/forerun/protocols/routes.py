"""The way in: from a URL and a body to a call."""

from collections.abc import Callable, Container

from forerun.errors import must_be
from forerun.frontend.handle import require_few_logprobs
from forerun.protocols import tokens
from forerun.protocols.bodies import Body, plain_number
from forerun.protocols.call import MAX_LOGPROBS, Call
from forerun.protocols.completions import chat, text
from forerun.protocols.errors import HttpError
from forerun.protocols.messages import routes as messages
from forerun.protocols.messages.api import ANTHROPIC
from forerun.protocols.openai import OPENAI
from forerun.protocols.responses import response
from forerun.protocols.route import Api, Service

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES = "/v1/responses"
ROUTES = {
    CHAT: chat.ROUTE,
    RESPONSES: response.ROUTE,
    COMPLETIONS: text.ROUTE,
    "/v1/messages": messages.CREATE,
    "/v1/messages/count_tokens": messages.COUNT,
    "/tokenize": tokens.TOKENIZE,
    "/detokenize": tokens.DETOKENIZE,
}


def api_of(url: str, headers: Container[str]) -> Api:
    """Both makers have /v1/models, and there only a header tells whose client asks."""
    if url in ROUTES:
        return ROUTES[url].api
    return ANTHROPIC if url.startswith("/v1/messages/") or "anthropic-version" in headers else OPENAI


def count_choices(url: str, body: object) -> int:
    fields = _checked(url, body)
    return ROUTES[url].count(fields)


def prepare_call(service: Service, url: str, body: object, check: Callable[[], None] = lambda: None) -> Call:
    fields = _checked(url, body)
    call = ROUTES[url].prepare(service, fields, check)
    # Most replies end long before max_tokens, so the handle counts the rest as they come.
    require_few_logprobs(sum(job.min_tokens * job.logprobs_per_token for job in call.jobs), MAX_LOGPROBS)
    return call


def _checked(url: str, body: object) -> Body:
    if url not in ROUTES:
        raise HttpError(404, f"There is no route {url!r:.60}; use one of {', '.join(ROUTES)}.")
    if not isinstance(body, dict):
        raise must_be("The body", body, "a JSON object")
    return {name: plain_number(value) for name, value in body.items()}
