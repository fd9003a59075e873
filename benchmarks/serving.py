"""The server's throughput under several clients, beside its own plain decoding and llama.cpp's server.

    pip install ".[server]" jsonschema torch transformers sentencepiece cmake
    python benchmarks/serving.py --prompts FILE

Each client sends its next prompt when its last reply ends. Throughput is all new tokens over the time from
the first request to the last reply. Every run gets a new server, so it finds nothing in a cache. Only
short prompts are taken, since prefilling long ones would hide what speculation gains or loses.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import jsonschema
from llama_cpp_peer import LlamaCpp
from own_server import own_server

import forerun
from forerun.cli.flags import DEFAULT_MODEL
from forerun.engines.cpu.host import cpu_name, usable_cores
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases
from forerun.tools.bench.runs import Column, Timing
from forerun.tools.bench.server import Server

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, PLAIN, LIBRARY = "Forerun", "Forerun, plain", "Forerun's library"
SHORT = 600  # characters
_TEXT = {"type": "string", "maxLength": 60}
_FIELDS = {"name": _TEXT, "age": {"type": "integer"}, "city": _TEXT, "occupation": _TEXT}
_FIELDS |= {"hobbies": {"type": "array", "items": _TEXT, "maxItems": 4}, "married": {"type": "boolean"}}
PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
PEOPLE = [
    "Extract the person as JSON: Ines Carvalho, 41, mends violins in Porto. She and her husband row.",
    "Extract the person as JSON: At 29, Leeds nurse Tom Okafor is single, and plays chess on Sundays.",
    "Invent a character for a detective novel, as JSON.",
    "Describe the keeper of a lighthouse, as JSON.",
]

Starter = Callable[[], AbstractContextManager[Column]]


@contextmanager
def over_http(server: Callable[[], AbstractContextManager[str]], settings: dict) -> Iterator[Column]:
    with server() as url:
        column = Server(url, "any", settings)
        column.warm_up()
        yield column


@contextmanager
def library(name: str, settings: dict) -> Iterator[Column]:
    def generate(case: Case) -> Timing:
        reply = model.generate(case.prompt, **settings)
        return Timing(
            reply.text, len(reply.token_ids), reply.stats.prompt_seconds, reply.stats.decode_seconds
        )

    with forerun.load(name) as model:
        model.generate("Say hello.", max_tokens=4)
        yield generate


def race(
    title: str, starters: dict[str, Starter], cases: list[Case], clients: int, repeats: int
) -> list[str]:
    """Prints each median throughput, and gives our replies. The order turns round with each repeat."""
    speeds, texts = defaultdict(list), {}
    for repeat in range(repeats):
        for name in list(starters)[:: -1 if repeat % 2 else 1]:
            if repeat and name.startswith("llama.cpp"):
                continue
            with starters[name]() as column, ThreadPoolExecutor(clients) as pool:
                started = time.perf_counter()
                timings = list(pool.map(column, cases))
                speeds[name].append(sum(each.tokens for each in timings) / (time.perf_counter() - started))
            texts[name] = [each.text for each in timings]
    print(f"\n{title}, {len(cases)} prompts")
    for name in starters:
        speed, plain = statistics.median(speeds[name]), statistics.median(speeds[PLAIN])
        equal = sum(a == b for a, b in zip(texts[name], texts[PLAIN], strict=True))
        print(f"  {name:24} {speed:6.2f} tokens/s {speed / plain:5.2f}x, {equal} equal", flush=True)
    return texts[OURS]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3, help="of our own runs; llama.cpp's runs once")
    parser.add_argument("--llama-cpp", type=Path, help="a folder for llama.cpp; without one it is left out")
    parser.add_argument("--schema", action="store_true", help="also time replies that a schema binds")
    arguments = parser.parse_args()
    model, settings = arguments.model, {"max_tokens": arguments.max_tokens, "temperature": 0.0}
    cases = [case for case in read_cases(arguments.prompts) if len(str(case.prompt)) < SHORT]
    llama = arguments.llama_cpp and LlamaCpp(arguments.llama_cpp)

    def ours(settings: dict) -> dict[str, Starter]:
        flags = {OURS: (), PLAIN: ["--no-speculate"]}
        return {
            name: partial(over_http, partial(own_server, model, *flags[name]), settings) for name in flags
        }

    print(f"{model} on {usable_cores()} cores of {cpu_name()}")
    for clients in arguments.clients:
        starters = ours(settings) | ({LIBRARY: partial(library, model, settings)} if clients == 1 else {})
        if llama:
            drafting = [
                "--spec-type",
                "draft-simple",
                "-md",
                llama.gguf(SMALL, "Q8_0"),
                "--spec-draft-n-max",
                3,
            ]
            for name, flags in (("llama.cpp", []), ("llama.cpp, speculative", drafting)):
                server = partial(llama.server, llama.gguf(model, "BF16"), usable_cores(), flags, clients)
                starters[name] = partial(over_http, server, settings)
        count = max(4, clients, min(16, 2 * clients))
        race(f"{clients} clients", starters, cases[:count], clients, arguments.repeats)
    if arguments.schema:
        bound = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        starters = ours(settings | {"max_tokens": 256, "response_format": bound})
        for text in race("A schema", starters, [Case(0, "", each) for each in PEOPLE], 1, arguments.repeats):
            jsonschema.validate(json.loads(text), PERSON)
        print("  Every reply fits the schema.")


if __name__ == "__main__":
    main()
