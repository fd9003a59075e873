"""Large, costly and abandoned requests, and clients that read slowly: none delays the others."""

import json
import socket
from contextlib import ExitStack

import pytest
from support import tiny
from support.server import CHAT, HELLO, eventually, read_response, serving, wide_schema

COMPLETIONS = "/v1/completions"
# A prompt that starts with "held" is logged, and then waits in its preparing while the file GATE exists.
HELD = """
import os, sys, time
from forerun.frontend.frontend import Frontend
from forerun.protocols import routes
from forerun.server import exchange
routes.MAX_LOGPROBS = exchange.MAX_LOGPROBS = 100_000
read = Frontend._input
def held(self, prompt, options):
    if (prompt if isinstance(prompt, str) else repr(prompt[0])).count("held", 0, 40):
        os.write(2, b"preparing\\n")
        while os.path.exists({gate!r}):
            time.sleep(0.02)
    return read(self, prompt, options)
Frontend._input = held
"""
SLOW = [{"role": "user", "content": "held"}]


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def running(tmp_path_factory, gate):
    folder = tiny.save(
        tmp_path_factory.mktemp("long"),
        generation={"eos_token_id": tiny.END},
        max_position_embeddings=131_072,
    )
    flags = "--max-queue", 512, "--no-speculate", "--threads", 1
    with serving(folder, *flags, before=HELD.format(gate=str(gate))) as server:
        yield server


@pytest.fixture
def server(running, gate):
    yield running
    gate.unlink(missing_ok=True)
    eventually(lambda: running.load() == 0)
    assert "Traceback" not in running.log.read_text()


def answers_others(server, n=1):
    server.http.get("/health").raise_for_status()
    body = {"messages": HELLO, "max_tokens": 4, "ignore_eos": True, "n": n}
    return server.http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 4 * n


def count(server, status):
    return server.metrics().get(f"requests_total {status}", 0)


def preparing(server):
    return server.log.read_text().count("preparing")


def test_a_stream_that_nobody_reads_stops_decoding_and_goes_on_when_it_is_read(server):
    body = {
        "n": 16,
        "max_tokens": 50,
        "ignore_eos": True,
        "stream": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    with server.post_only(body) as connection:
        eventually(lambda: server.load() == 16)
        # Twice as many rounds as it needs pass, and it has not ended.
        other = {"messages": HELLO, "max_tokens": 100, "ignore_eos": True}
        assert server.http.post(CHAT, json=other).json()["usage"]["completion_tokens"] == 100
        assert (answers_others(server, n=16), server.load()) == (True, 16)
        status, text = read_response(connection)
    assert (status, text.count('"top_logprobs":'), text.count('"finish_reason":"length"')) == (200, 800, 16)


@pytest.mark.parametrize(
    "body", [{"stream": True, "max_tokens": 100_000}, {"max_tokens": 40}], ids=["a stream", "a response"]
)
def test_clients_that_never_read_lose_their_share_of_the_queue(target, body):
    impatient = "from forerun.server import transport\ntransport.SEND_SECONDS = 0.5"
    body = body | {"n": 4, "ignore_eos": True, "logprobs": True, "top_logprobs": 100}
    with (
        serving(target, "--max-queue", 8, "--no-speculate", "--threads", 1, before=impatient) as server,
        server.post_only(body),
        server.post_only(body),
    ):
        eventually(lambda: (count(server, 499), server.load()) == (2, 0))
        assert answers_others(server, n=8)
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("route", "body", "marker"),
    [
        (CHAT, {"n": 8, "max_tokens": 60, "logprobs": True, "top_logprobs": 100}, '"bytes"'),
        (COMPLETIONS, {"prompt": "a" * 60, "n": 8, "max_tokens": 0, "echo": True, "logprobs": 100}, None),
    ],
    ids=["replies", "an echo"],
)
def test_a_large_response_is_written_only_as_it_is_read(server, route, body, marker):
    before = count(server, 200)
    with server.post_only(body | {"ignore_eos": True}, route=route) as connection:
        assert connection.recv(1, socket.MSG_PEEK) == b"H"
        assert (answers_others(server), count(server, 200)) == (True, before + 1)
        status, text = read_response(connection)
    assert (status, len(json.loads(text)["choices"])) == (200, 8)
    assert marker is None or text.count(marker) == 8 * 60 * 101


def test_logprobs_past_the_limit_are_refused_at_once_where_that_is_certain_and_else_as_they_come(server):
    body = {"messages": HELLO, "n": 32, "logprobs": True, "top_logprobs": 100}
    before = server.metrics()["new_tokens_total"]
    for more in ({"ignore_eos": True}, {"min_tokens": 100}, {"logit_bias": {tiny.END: -100}}):
        answer = server.http.post(CHAT, json=body | more)
        assert (answer.status_code, "over 100,000 log-probabilities" in answer.text) == (400, True)
    assert server.metrics()["new_tokens_total"] == before
    assert server.http.post(CHAT, json=body | {"logit_bias": {tiny.END: 100}}).status_code == 200


@pytest.mark.parametrize("text", ["word " * 820_000, "a" * 4_100_000], ids=["words", "one word"])
def test_millions_of_characters_get_a_400_and_delay_nobody(server, gate, text):
    gate.touch()
    before = preparing(server)
    with server.post_only({"messages": [{"role": "user", "content": f"held {text}"}]}) as connection:
        eventually(lambda: preparing(server) > before)
        assert answers_others(server)
        gate.unlink()
        status, error = read_response(connection)
    assert (status, "context_length_exceeded" in error) == (400, True)


def test_costly_schemas_leave_threads_for_others_and_stop_when_their_clients_leave(server, gate):
    gate.touch()
    begun, left, tokens = preparing(server), count(server, 499), server.metrics()["new_tokens_total"]
    with ExitStack() as stack:
        for index in range(6):
            body = {"messages": SLOW, "n": 64, "response_format": wide_schema(4500, index)}
            stack.enter_context(server.post_only(body))
        for _ in range(40):  # more than asyncio's own pool has threads
            stack.enter_context(server.post_only({"messages": SLOW}))
        eventually(lambda: preparing(server) == begun + 2 + 40)
        assert answers_others(server)
    eventually(lambda: count(server, 499) == left + 46)
    gate.unlink()
    # This one is next in line for the same threads.
    assert server.http.post(
        CHAT, content=json.dumps({"messages": HELLO, "max_tokens": 1}).ljust(200_000)
    ).is_success
    assert (preparing(server), server.load()) == (begun + 2 + 40, 0)
    assert server.metrics()["new_tokens_total"] == tokens + 4 + 1


def test_preparing_many_prompts_stops_when_their_client_leaves(server, gate):
    gate.touch()
    begun, left = preparing(server), count(server, 499)
    with server.post_only({"prompt": ["held"] * 100}, route=COMPLETIONS):
        eventually(lambda: preparing(server) > begun)
    eventually(lambda: count(server, 499) > left)
    gate.unlink()
    assert server.http.post(COMPLETIONS, json={"prompt": ["a"] * 20}).is_success
    assert preparing(server) == begun + 1


def test_a_call_as_large_as_the_queue_leaves_room_and_turns_for_others(server):
    body = {"prompt": list("abcd"), "n": 128, "max_tokens": 100_000, "ignore_eos": True}
    with server.post_only(body, route=COMPLETIONS):
        eventually(lambda: server.load() == 512)
        assert answers_others(server)
        assert answers_others(server, n=20)


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored(server, protocol):
    import httptools  # noqa: F401  which uvicorn would prefer

    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": protocol, "HTTP2-Settings": "AAMAAABk"}
    answer = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=headers)
    assert (answer.status_code, "upgrade" in server.log.read_text().lower()) == (200, False)
