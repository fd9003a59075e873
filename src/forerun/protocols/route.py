"""What a protocol gives the server and `batch` for each of its URLs, and what it gets from them."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Body, Json, optional
from forerun.protocols.call import Call
from forerun.protocols.errors import Failure
from forerun.protocols.settings import over_defaults, request_settings
from forerun.protocols.store import Store
from forerun.settings.declaration import Place


@dataclass(frozen=True)
class Api:
    """What one maker's routes have in common."""

    keys: Callable[[Mapping[str, str]], list[str]]  # those that a request's headers offer
    key_hint: str  # how to send one
    error: Callable[[Failure], Json]
    model: Callable[[Frontend, int], Json]  # its card, from the time at which it was loaded
    listing: Callable[[Json], Json]  # of that one card
    statuses: Mapping[int, int] = field(default_factory=dict)  # those that it numbers otherwise


@dataclass(frozen=True)
class Service:
    """A model, as its requests see it."""

    frontend: Frontend
    defaults: Mapping[str, Any]  # the library's settings, for what a body leaves unset
    shared: bool = False  # it has several clients, who must learn nothing from its prefix cache
    store: Store | None = None

    def settings(self, body: Body, place: Place, others: Collection[str] = ()) -> Json:
        return over_defaults(request_settings(body, place, others), self.defaults)

    def salt(self, body: Body) -> str | None:
        if optional(body, "cache_prompt", bool) is False:
            return self.frontend.single_use_salt()
        if not self.shared:
            return None
        owner = [body.get(name) for name in ("cache_salt", "user", "safety_identifier", "prompt_cache_key")]
        # Unlike `dumps`, this lets other threads run while it writes a large value.
        return hashlib.sha256("".join(json.JSONEncoder().iterencode(owner)).encode()).hexdigest()


@dataclass(frozen=True)
class Route:
    api: Api
    # The last argument raises if the client has left, and is to be called between prompts.
    prepare: Callable[[Service, Body, Callable[[], None]], Call]
    # The replies that a body asks for, so that a full queue can refuse it before any work is done.
    count: Callable[[Body], int] = lambda body: 1
