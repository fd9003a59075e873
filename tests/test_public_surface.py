"""The released surface, read from the running product and held to public_surface.txt.

A line there may be added, and none may change or go. `python tests/test_public_surface.py` prints the file.
"""

import asyncio
import dataclasses
import inspect
import json
import re
import tempfile
import typing
from collections import defaultdict
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from support import hub, scripted

import forerun
from forerun.cli.chat.commands import COMMANDS
from forerun.cli.main import app
from forerun.server.app import Access, create_app

EXPECTED = Path(__file__).with_name("public_surface.txt")
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": "Rain?"}]
ASKED = {"messages": MESSAGES, "tools": [scripted.WEATHER], "logprobs": True, "top_logprobs": 1}
TABLES = re.compile(
    r"\.(settings|tasks|tasks\.\*|prompts\[]|passes\.rows_ms|.*by_source|.*logprobs\.top_logprobs\[])"
)
TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}


def test_the_public_surface_is_the_released_one(tmp_path):
    assert surface(tmp_path).splitlines() == EXPECTED.read_text().splitlines()


def surface(folder):
    path = scripted.save(folder / "model")
    with forerun.load(path, threads=1) as model:
        sections = {**library(model), **commands(), **outputs(path, folder), **server(model)}
    sections |= chat(path, folder) | cache(path, folder)
    return "\n".join(
        f"## {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items()
    )


def library(model):
    so_far = []
    with model.stream(MESSAGES, logprobs=True, stop_when=so_far.append) as stream:
        [piece, *_] = stream
    reply, theory = stream.reply, forerun.theory
    [settings], [many] = (
        typing.get_args(inspect.signature(method).parameters["settings"].annotation)
        for method in (model.generate, model.generate_many)
    )
    return {
        "forerun": [
            f"names: {' '.join(forerun.__all__)}",
            f"__version__: {type(forerun.__version__).__name__}",
            call("load", forerun.load),
            f"ForerunError({forerun.ForerunError.__base__.__name__})",
            *(call(f"theory.{name}", getattr(theory, name)) for name in theory.__all__),
        ],
        "Model": members(model),
        "settings": list(settings.__annotations__),
        "generate_many's own": [
            name for name in many.__annotations__ if name not in settings.__annotations__
        ],
        "Reply": members(reply),
        "Reply.stats": members(reply.stats),
        "a record of log-probabilities": members(reply.logprobs[0]),
        "stop_when's argument": members(so_far[0]),
        "a stream": members(stream),
        "an async stream": members(asyncio.run(read_async(model))),
        "a piece": members(piece),
        "environment": variables(),
    }


async def read_async(model):
    async for _ in (stream := model.astream(MESSAGES)):
        pass
    return stream


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def members(value):
    names = [name for name in dir(value) if not name.startswith("_")]
    names += [name for name in ("__enter__", "__iter__", "__aenter__", "__aiter__") if hasattr(value, name)]
    if dataclasses.is_dataclass(value):
        return [f"{name}: {type(getattr(value, name)).__name__}" for name in names]
    return [call(name, member) if callable(member := getattr(value, name)) else name for name in names]


def variables():
    sources = (path.read_text() for path in Path(forerun.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r"\bFORERUN_[A-Z_]+", text)})


def commands():
    named = {"forerun": app} | {f"forerun {name}": command for name, command in app.commands.items()}
    return {f"flags of {name}": flags(command) for name, command in named.items()}


def flags(command):
    def line(each):
        names = [*each.opts, *each.secondary_opts] if each.opts[0].startswith("-") else ["(argument)"]
        default = each.to_info_dict()["default"]
        usual = f"= {default}" if default not in (None, False) else ""
        return " ".join([*names, usual, "(required)" * each.required, "(repeats)" * each.multiple]).split()

    return sorted(" ".join(line(each)) for each in command.params)


def outputs(path, folder):
    def run(*words, status=0):
        result = CliRunner().invoke(app, [*map(str, words), "-m", str(path), "--threads", "1"])
        assert result.exit_code == status, result.exception
        return result.stdout

    def saved(name, *rows):
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return folder / name

    reply = run("generate", "Rain?", "--json", "--top-logprobs", 1, "--tools", json.dumps([scripted.WEATHER]))
    timing = ["--prompts", saved("prompts.jsonl", {"prompt": "Rain?"}), "--draft", path, "--json"]
    run("generate", "Rain?", "--draft", path, "--draft-tokens", 2, "--trace", folder / "trace.jsonl")
    rounds = map(json.loads, (folder / "trace.jsonl").read_text().splitlines())
    (folder / "own.py").write_text("def again(ids):\n    return ids[-2:]\n")
    own = "--prompts", folder / "prompts.jsonl", "--draft", f"{folder / 'own.py'}:again", "--gamma", 0
    of_own = fields(json.loads(run("analyze", *own, "--json")))
    posted = {"custom_id": "a", "method": "POST", "url": CHAT}
    lines = {
        "a reply": {"id": "a", **ASKED},
        "an error": {"id": "a", "prompt": ""},
        "an OpenAI result": posted | {"body": {"messages": MESSAGES}},
        "an OpenAI error": posted | {"body": {}},
    }
    run("batch", saved("in.jsonl", *lines.values()), "-o", folder / "out.jsonl", status=1)
    records = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    (folder / "in.csv").write_text("id,text\na,Rain?\nb,\n")
    table = "--prompt-template", "{text}", "--schema", '{"const": 1}', "--no-thinking"
    run("batch", folder / "in.csv", "-o", folder / "rows.jsonl", *table, status=1)
    row, failed = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    header = json.loads((folder / "rows.jsonl.job").read_text().splitlines()[0])
    return {
        "generate --json": fields(json.loads(reply)),
        "bench --json": fields(json.loads(run("bench", *timing))),
        "analyze --json": fields(json.loads(run("analyze", *timing))),
        "analyze --json, for a head or a function": [line for line in of_own if ".reach" in line],
        "a round of a trace file": fields(*rounds),
        **{f"batch: {name}": fields(record) for name, record in zip(lines, records, strict=True)},
        "batch: a row's reply, under a schema": fields(row),
        "batch: a row's error": fields(failed),
        f"batch: the job file's header, version {header['forerun_batch']}": fields(header),
    }


def chat(path, folder):
    lines = f"Rain?\nNo.\n/save {folder / 'chat.json'}\n"
    tools = ["--tools", json.dumps([scripted.WEATHER])]
    CliRunner().invoke(app, ["chat", str(path), *tools, "--threads", "1"], lines, catch_exceptions=False)
    return {
        "commands of a chat": [f"/{name} {each.argument}".strip() for name, each in COMMANDS.items()],
        "a saved chat": fields(json.loads((folder / "chat.json").read_text())),
    }


def cache(path, folder):
    with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "cache")):
        hub.cache_by_hand("a/model", hub.contents(path))
        hub.cache_by_hand("a/start", {"config.json": b"{}"})
        return {"models --json": fields(*json.loads(CliRunner().invoke(app, ["models", "--json"]).stdout))}


def server(model):
    site = create_app(model._frontend, {}, Access(None, (), 8))
    streamed = {"stream": True, "stream_options": {"include_usage": True, "include_drafts": True}}
    routes = [f"{verb.upper()} {path}" for path, verbs in site.openapi()["paths"].items() for verb in verbs]
    found = {"routes": sorted(routes)}
    with TestClient(site) as client:
        for route, body in ((CHAT, ASKED), (COMPLETIONS, {"prompt": "Rain?", "logprobs": 1, "echo": True})):
            found[f"POST {route}"] = fields(client.post(route, json=body).json())
            found[f"POST {route}, streamed"] = fields(*events(client.post(route, json=body | streamed)))
        found |= responses(client) | messages(client)
        asked = {"prompt": "Rain?", "return_token_strs": True}
        tokenized = (
            client.post("/tokenize", json=asked | {"with_pieces": on}).json() for on in (False, True)
        )
        found["POST /tokenize"] = fields(*tokenized)
        found["POST /detokenize"] = fields(client.post("/detokenize", json={"tokens": [1]}).json())
        for route in ("/v1/models", "/v1/models/any", "/health", "/version"):
            found[f"GET {route}"] = fields(client.get(route).json())
        refused = [client.post(CHAT, json={}), client.post(COMPLETIONS, json={"prompt": [1] * 5000})]
        found["an error of the server"] = fields(*(each.json() for each in refused))
        metrics = text_string_to_metric_families(client.get("/metrics").text)
    found["GET /metrics"] = sorted(
        " ".join([f"{each.name}:", each.type, *each.samples[0].labels])
        for each in metrics
        if each.name.startswith("forerun_") and not each.name.endswith("_created")
    )
    return found


def responses(client):
    body = {"input": MESSAGES, "tools": [{"type": "function", **scripted.WEATHER["function"]}]}
    made = client.post(RESPONSES, json=body).json()
    stored = f"{RESPONSES}/{made['id']}"
    assert client.get(stored).json() == made
    streamed = events(client.post(RESPONSES, json=body | {"stream": True}))
    return {
        f"POST {RESPONSES}": fields(made),
        f"POST {RESPONSES}, its events": sorted({each["type"] for each in streamed}),
        f"DELETE {RESPONSES}/{{name}}": fields(client.delete(stored).json()),
    }


def messages(client):
    route, count = "/v1/messages", "/v1/messages/count_tokens"
    tools = [{"name": "weather", "input_schema": scripted.WEATHER["function"]["parameters"]}]
    body = {"messages": MESSAGES, "tools": tools, "max_tokens": 99}
    streamed = events(client.post(route, json=body | {"stream": True}))
    return {
        f"POST {route}": fields(client.post(route, json=body).json()),
        f"POST {route}, streamed": fields(*streamed),
        f"POST {route}, an error": fields(client.post(route, json={}).json()),
        f"POST {count}": fields(client.post(count, json=body).json()),
    }


def events(response):
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]


def fields(*documents):
    """The path of each value, with the types that it has had. A star stands for keys that are data."""
    types = defaultdict(set)

    def walk(value, path):
        if isinstance(value, dict):
            for key, inner in value.items():
                walk(inner, f"{path}.{'*' if TABLES.fullmatch(path) else key}")
        elif isinstance(value, list):
            for inner in value:
                walk(inner, f"{path}[]")
        else:
            types[path].add(TYPES[type(value)])

    for document in documents:
        walk(document, "")
    return [f"{path[1:]}: {' | '.join(sorted(kinds))}" for path, kinds in sorted(types.items())]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(surface(Path(scratch)), end="")
