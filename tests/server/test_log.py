"""The log of a real server."""

import fcntl
import re
import subprocess

import httpx
import pytest
from support.command import COMMAND
from support.server import CHAT, HELLO, eventually, read_response, serving

SECRET = "swordfish"
# A prompt of the one token 7 meets a fault whose message, and whose cause's, quote the secret.
FAULTY = f"""
import logging, warnings
from forerun.frontend.frontend import Frontend
tokenize, said = Frontend.tokenize, {SECRET!r}
def faulty(self, prompt, *others, **named):
    if prompt == [7]:
        logging.getLogger("forerun").warning("one\\n2026 INFO forged \\x1b[2J")
        warnings.warn("a warning")
        raise KeyError(said) from ValueError(said)
    return tokenize(self, prompt, *others, **named)
Frontend.tokenize = faulty
"""
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def logged(target):
    """Calls a function, and gives its result and the lines that it left, without their times."""
    with serving(target, "--api-key=sesame", "--draft=lookup", "--threads=1", before=FAULTY) as server:
        server.http.headers.update(KEY)

        def call(act):
            start = len(server.log.read_text())
            result = act(server)
            server.http.get("/end")
            text = eventually(
                lambda: re.match(r"(?s)(.*?)\S+ WARNING GET /end .*\n", server.log.read_text()[start:])
            )[1]
            return result, re.sub(r"(?m)^\d{4}-\d\d-\d\dT\S+ ", "", text).splitlines()

        yield call
        assert not re.search(f"{SECRET}|sesame", server.log.read_text())


def figures(line):
    return {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", line)}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": SECRET}], "n": 3}),
        ("/v1/completions", {"prompt": [SECRET * 9, "b", "b"], "n": 2}),
        ("/v1/completions", {"prompt": SECRET, "echo": True, "logprobs": 1}),
    ],
)
def test_a_line_has_the_tokens_of_the_usage(logged, route, body):
    for _ in range(2):
        answer, [line] = logged(lambda server: server.http.post(route, json=body | {"max_tokens": 5}))
        usage, found = answer.json()["usage"], figures(line)
        assert line.startswith(f"INFO POST {route} 200 seconds=")
        assert [found[f"{name}_tokens"] for name in ("prompt", "cached", "new")] == [
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
        ]
    assert found["cached_tokens"] or "echo" in body


def test_a_streams_line_has_the_speed_of_its_stats(logged):
    options = {"include_usage": True, "include_drafts": True}
    fields = {"model": "", "messages": HELLO, "max_tokens": 60, "logit_bias": {"70": 100}}

    def stream(server):
        create = server.client.with_options(api_key="sesame").chat.completions.create
        return [*create(**fields, stream=True, stream_options=options, extra_body={"draft_tokens": 4})][
            -1
        ].stats

    stats, [line] = logged(stream)
    found = figures(line)
    assert found["tokens_per_pass"] == round(59 / stats["target_passes"], 2) > 2
    assert found["tokens_per_second"] == round(59 / stats["decode_seconds"], 1)
    assert found["new_tokens"] == 60
    assert 0 <= found["first_token_seconds"] <= found["seconds"]


@pytest.mark.parametrize(
    ("method", "url", "given", "expected"),
    [
        ("GET", f"/absent?key={SECRET}", {}, "WARNING GET /absent 404"),
        (
            "GET",
            "/v1/models",
            {"headers": {"Authorization": SECRET}},
            "WARNING GET /v1/models 401 error=invalid_api_key",
        ),
        ("POST", CHAT, {"json": {"messages": HELLO, "temperature": SECRET}}, f"WARNING POST {CHAT} 400"),
        (
            "GET",
            "/a%0A%1B[2J%20200%20b=1%E2%80%AE",
            {},
            "WARNING GET /a%0A%1B%5B2J%20200%20b%3D1%E2%80%AE 404",
        ),
        ("GET", f"/v1/absent/resp_{SECRET * 3}/items", {}, "WARNING GET /v1/absent/*/items 404"),
        ("M" * 999, "/a" * 999, {}, f"WARNING {'M' * 20} {'/a' * 100} 404"),
        ("GET", "/playground/absent.js", {}, "WARNING GET /playground/absent.js 404"),
        ("GET", "/version", {}, "INFO GET /version 200"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_request_has_one_line_and_cannot_forge_another(logged, method, url, given, expected):
    _, [line] = logged(lambda server: server.http.request(method, url, **given))
    assert line.rpartition(" seconds=")[0] == expected


def test_probes_and_assets_are_left_out(logged):
    def probe(server):
        fetched = [server.http.get(url) for url in ("/health", "/metrics", "/playground/api.js")]
        return {each.status_code for each in [*fetched, server.http.head("/health")]}

    assert logged(probe) == ({200}, [])


def test_a_fault_is_logged_without_its_message(logged):
    answer, lines = logged(lambda server: server.http.post("/v1/completions", json={"prompt": [7]}))
    own = [line.partition(" seconds=")[0] for line in lines if not line.startswith("  ")]
    assert (answer.status_code, own) == (
        500,
        [
            r"WARNING one\n2026 INFO forged \x1b[2J",
            "WARNING a warning",
            "ERROR A request failed.",
            "ERROR POST /v1/completions 500",
        ],
    )
    assert {"  ValueError", "  KeyError"} < {*lines}
    assert any(line.endswith("in faulty") for line in lines)


def test_what_is_not_http_has_a_line_too(logged):
    def send(server):
        with server.connect() as connection:
            connection.sendall(f"{SECRET}\r\n\r\n".encode())
            return read_response(connection)[0]

    assert logged(send) == (400, ["WARNING Invalid HTTP request received."])


@pytest.mark.parametrize("in_the_end", ["full", "closed"])
def test_a_stderr_that_takes_nothing_holds_up_no_request_and_no_exit(target, in_the_end):
    script = f"from forerun.cli import log; log.MAX_UNWRITTEN = 8\n{COMMAND[2]}"
    command = [*COMMAND[:2], script, "serve", target, "--port=0", "--no-speculate", "--log-level=DEBUG"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"URL (\S+)/v1", line)))
            if hasattr(fcntl, "F_SETPIPE_SZ"):
                fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
                assert {http.get("/a" * 100).status_code for _ in range(400)} == {404}
                if in_the_end == "closed":
                    # Each line that is read is replaced, so the reading never runs dry.
                    lines = (line for line in process.stderr if http.get("/health"))
                    assert any("lines were dropped" in line for line in lines)
                    assert any("DEBUG GET /health 200" in line for line in lines)
                    process.stderr.close()
                assert http.post(CHAT, json={"messages": HELLO, "max_tokens": 2}).status_code == 200
            process.terminate()
            assert process.wait(120) == 0
        finally:
            process.kill()
