"""Any OpenAI-compatible server as a column, timed from the client's side."""

import http.client
import json
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import ForerunError
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import Timing

_TIMEOUT = 600
_OURS_ALONE = ("rule", "draft_tokens", "prediction")
_NO_REPLY = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Server:
    """`url` is the base that an OpenAI client takes, such as http://127.0.0.1:8080/v1."""

    url: str
    model: str
    settings: Mapping[str, object]
    key: str | None = None

    def warm_up(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise ForerunError(f"The server {self.url!r} is no URL; give one like http://127.0.0.1:8080/v1.")
        replace(self, settings={"max_tokens": 4})(Case(0, "", "Say hello."))

    def __call__(self, case: Case) -> Timing:
        text, tokens, first, started = "", None, None, time.perf_counter()
        try:
            for chunk in self._chunks(case):
                if chunk.get("usage"):
                    tokens = int(chunk["usage"]["completion_tokens"])
                if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                    first = first or time.perf_counter()
                    text += piece
        except _NO_REPLY as error:
            raise ForerunError(
                f"The server at {self.url} gave no reply ({error}); check its URL, model and key."
            ) from error
        ended = time.perf_counter()
        if tokens is None:
            raise ForerunError(f"The server at {self.url} streamed no usage; it must honour include_usage.")
        return Timing(text, tokens, (first or ended) - started, ended - (first or ended))

    def _chunks(self, case: Case) -> Iterator[Any]:
        body = {
            "model": self.model,
            "messages": case.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            "top_p": 1.0,
            **{
                name: value
                for name, value in self.settings.items()
                if name not in _OURS_ALONE and value != {}
            },
        }
        address = f"{self.url.rstrip('/')}/chat/completions"
        request = urllib.request.Request(
            address, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if self.key is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as events:
            for line in events:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield json.loads(data)
