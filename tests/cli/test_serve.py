"""The flags of `forerun serve`, from the command line and from the environment."""

from importlib import metadata

import click
import pytest
from click.testing import CliRunner
from support import tiny
from support.server import CHAT, HELLO, serving

from forerun.cli import log
from forerun.cli.flags import read_settings
from forerun.cli.main import app
from forerun.cli.serve import _public_name, serve


def parsed(monkeypatch, variables, *words, command=serve):
    for name, value in variables.items():
        monkeypatch.setenv(f"FORERUN_{name}", value)
    with command.make_context(command.name, list(words)) as context:
        return context.params | {"settings": read_settings(context.params)}


@pytest.mark.parametrize("option", serve.params[1:], ids=lambda option: option.name)
def test_each_flag_has_a_variable(monkeypatch, option):
    flag = max(option.opts, key=len)
    words = {"log_level": "error", "logit_bias": "1=1", "chat_template_kwargs": '{"a": 1}'}
    value = words.get(option.name, "1")
    from_flag = parsed(monkeypatch, {}, flag if option.is_flag else f"{flag}={value}")
    assert from_flag != parsed(monkeypatch, {})
    assert parsed(monkeypatch, {flag[2:].replace("-", "_").upper(): value}) == from_flag


@pytest.mark.parametrize(
    ("variables", "words", "expected"),
    [
        ({"PORT": "bad", "STOP": "a"}, ["--port", "2", "--stop", "b"], {"port": 2, "stop": ("b",)}),
        ({"PORT": "", "TEMPERATURE": ""}, [], {"port": 8000, "settings": {}}),
        ({"PORT": "tcp://10.0.0.1:80"}, [], {"port": 8000}),
        ({"STOP": "[INST] a, b "}, [], {"stop": ("[INST] a, b ",)}),
        (
            {"STOP": r'["\n", "--b"]', "STOP_TOKEN_IDS": "[1, 2]"},
            [],
            {"stop": ("\n", "--b"), "stop_token_ids": (1, 2)},
        ),
        ({"NO_SPECULATE": "true"}, [], {"settings": {"speculate": False}}),
        ({"SPECULATE": "0"}, [], {"settings": {"speculate": False}}),
        ({"NO_SPECULATE": "1"}, ["--speculate"], {"speculate": True}),
        (
            {"NO_API_KEY": "0", "TRUST_REMOTE_CODE": "false"},
            [],
            {"no_api_key": False, "trust_remote_code": False},
        ),
    ],
)
def test_how_a_variable_is_read(monkeypatch, variables, words, expected):
    found = parsed(monkeypatch, variables, *words)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("name", sorted(app.commands.keys() - {"serve"}))
def test_no_other_command_reads_them(monkeypatch, name):
    words = {"batch": ["in", "-o", "out"], "pull": ["m"], "rm": ["m"]}.get(name, [])
    command = app.commands[name]
    usual = parsed(monkeypatch, {}, *words, command=command)
    assert parsed(monkeypatch, {"TEMPERATURE": "1", "MODEL": "a/b"}, *words, command=command) == usual


@pytest.mark.parametrize(
    "assignment",
    [
        "PORT=http",
        "PORT=70000",
        "LOG_LEVEL=loud",
        "NO_API_KEY=perhaps",
        "TEMPERATURE=200",
        "LOGIT_BIAS=1",
        "STOP_TOKEN_IDS=[1, 2",
        "STOP_TOKEN_IDS=1 2",
        "ENGINE=tpu",
        "DRAIN_SECONDS=nan",
        "CHAT_TEMPLATE=absent.jinja",
        "CORS_ORIGIN=http://localhost:1,http://localhost:2",
        "MODEL=./absent",
        "DRAFT=./absent",
        "CONTEXT_LENGTH=401",
        "API_KEY= ",
    ],
)
def test_a_bad_value_is_blamed_on_its_variable(target, monkeypatch, assignment):
    monkeypatch.setattr(log, "start", lambda level: None)
    monkeypatch.setattr("forerun.server.process.Server", None)  # so that none starts
    name, value = f"FORERUN_{assignment}".split("=", 1)
    variables = {"FORERUN_MODEL": str(target), "FORERUN_PORT": "0", "FORERUN_TOP_K": "33", name: value}
    error = CliRunner().invoke(app, ["serve"], env=variables, standalone_mode=False).exception
    message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    assert (name in message, "FORERUN_TOP_K" in message) == (True, False)


def test_the_help_gives_the_rule_whatever_is_set():
    page = CliRunner().invoke(
        app, ["serve", "--help"], env={"FORERUN_PORT": "x", "FORERUN_API_KEY": "sesame"}
    )
    assert ("FORERUN_PORT=8001" in page.output, "sesame" in page.output) == (True, False)


def test_the_default_name_is_never_a_path(tmp_path, monkeypatch):
    (folder := tmp_path / "private" / "mine").mkdir(parents=True)
    (folder / "a.gguf").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (folder, "private/mine", "./private/mine/", "~/private/mine", "private/mine/."):
        assert _public_name(str(path)) == "mine"
    names = [
        "private/mine/a.gguf",
        "private/mine:Q8_0",
        "private/mine/:Q8_0",
        "owner/model",
        "owner/model:Q8_0",
    ]
    assert [*map(_public_name, names)] == [
        "a.gguf",
        "mine:Q8_0",
        "mine:Q8_0",
        "owner/model",
        "owner/model:Q8_0",
    ]


def test_a_server_runs_by_its_variables_and_shows_no_path(tmp_path, monkeypatch):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    variables = {
        "SERVED_MODEL_NAME": "team",
        "MAX_TOKENS": 3,
        "CHAT_TEMPLATE": template,
        "MODEL": "overruled",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"FORERUN_{name}", str(value))
    with serving(tiny.save(tmp_path / "private"), "--no-speculate") as server:
        answers = [
            server.http.get(url) for url in ("/version", "/v1/models", "/", "/metrics", "/playground/a")
        ]
        answers += [server.http.post(CHAT, json={"messages": HELLO} | own) for own in ({"audio": "a"}, {})]
        noted = server.log.read_text().splitlines()[0]
    assert answers[0].json() == {"version": metadata.version("forerun")}
    assert answers[1].json()["data"][0]["id"] == (chat := answers[-1].json())["model"] == "team"
    assert (chat["usage"]["prompt_tokens"], chat["usage"]["completion_tokens"]) == (len("Hello"), 3)
    assert not any("private" in each.text or tmp_path.name in each.text for each in answers)
    assert (
        noted == "From the environment: FORERUN_SERVED_MODEL_NAME, FORERUN_CHAT_TEMPLATE, FORERUN_MAX_TOKENS"
    )
