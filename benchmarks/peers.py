"""Forerun beside llama.cpp and transformers: the same weights, prompts and cores, greedy, in turns.

    pip install ".[gguf,plot]" torch transformers sentencepiece cmake
    python benchmarks/peers.py --prompts FILE --limit 12 --plot peers.png
    python benchmarks/peers.py --prompts FILE --limit 12 --gguf Q4_K_M
    python benchmarks/peers.py --prompts FILE --max-tokens 400
    python benchmarks/peers.py --prompts FILE --limit 12 --engine transformers
    python benchmarks/peers.py --prompts FILE --limit 12 --only llama.cpp --model NAME --drafter SMALL

All peers are in memory at once, unless --only leaves one out. The first run builds llama.cpp
and converts the weights.
"""

import argparse
import json
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from llama_cpp_peer import LlamaCpp

from forerun.cli import terminal
from forerun.cli.bench import print_table
from forerun.cli.flags import DEFAULT_MODEL, ModelFlags
from forerun.engines.cpu.host import cpu_name, usable_cores
from forerun.tools.bench.plot import check_plot, plot
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, Column, interleave, own_columns
from forerun.tools.bench.server import Server
from forerun.tools.bench.summary import summarize

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"temperature": 0.0, "seed": 1}
LLAMA, LLAMA_DRAFTED = "llama.cpp, plain", "llama.cpp, speculative"
MAPPED = "-lm", "mmap"  # so that all servers of a trial share one copy of the target
# Each speculative column, and the plain one whose replies it should leave alone.
PAIRS = {SPECULATIVE: PLAIN, LLAMA_DRAFTED: LLAMA, "transformers, assisted": "transformers"}
# llama.cpp's candidates: its drafter's format, the kinds of speculation, the most guesses, the least chance.
DRAFTING = [
    ("Q8_0", "draft-simple", 2, 0),
    ("Q8_0", "draft-simple", 3, 0),
    ("Q8_0", "draft-simple", 7, 0.5),
    ("Q8_0", "ngram-mod,draft-simple", 3, 0),
    ("Q4_0", "draft-simple", 3, 0.75),
    ("Q4_0", "draft-simple", 3, 0),
]
# Its candidates that look the text up: the tokens that must match, and the most guesses.
LOOKUPS = [(3, 16), (4, 48)]


def shortest(cases: list[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: len(str(case.prompt)))[:3]


def best_drafting(
    llama: LlamaCpp, target: Path, drafter: str, cases: list[Case], max_tokens: int
) -> list[object]:
    """The flags that decode fastest, perhaps none. The candidates take turns, as the columns do."""
    flags, trial = {"no speculation": []}, {}
    candidates = [(drafter, *each) for each in DRAFTING]
    for model, kind, types, most, least in candidates + [(MEDIUM, *DRAFTING[-1])] * (drafter == SMALL):
        flags[f"{model} {kind} {types} {most} {least}"] = [
            *("--spec-type", types, "-md", llama.gguf(model, kind)),
            *("--spec-draft-n-max", most, "--spec-draft-p-min", least),
        ]
    for match, most in LOOKUPS:
        flags[f"ngram-simple {match} {most}"] = [
            *("--spec-type", "ngram-simple"),
            *("--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", most),
        ]
    with ExitStack() as servers:
        for name in flags:
            url = servers.enter_context(llama.server(target, usable_cores(), [*flags[name], *MAPPED]))
            trial[name] = Server(url, DEFAULT_MODEL, SETTINGS | {"max_tokens": max_tokens})
            trial[name].warm_up()
        timings = interleave(trial, cases, 1, lambda done: None)
    speeds = {
        name: sum(each.tokens - 1 for [each] in runs) / sum(each.decode_seconds for [each] in runs)
        for name, runs in timings.items()
    }
    for name, speed in speeds.items():
        print(f"llama.cpp's trial of {name}: {speed:.2f} tokens/s", flush=True)
    return flags[max(speeds, key=speeds.get)]


def llama_cpp_columns(
    llama: LlamaCpp, target: Path, arguments: argparse.Namespace, cases: list[Case], servers: ExitStack
) -> dict[str, Column]:
    runs, columns = {LLAMA: (target, [])}, {}
    if arguments.drafter != "none" and (
        drafting := best_drafting(
            llama, target, arguments.drafter, shortest(cases), arguments.max_tokens // 4
        )
    ):
        runs = ({} if arguments.fastest else runs) | {LLAMA_DRAFTED: (target, drafting)}
    if not arguments.gguf and not arguments.fastest:
        runs["llama.cpp, Q4_0"] = llama.gguf(arguments.model, "Q4_0"), []
    for name, (file, flags) in runs.items():
        url = servers.enter_context(llama.server(file, usable_cores(), flags))
        columns[name] = Server(url, DEFAULT_MODEL, SETTINGS | {"max_tokens": arguments.max_tokens})
        columns[name].warm_up()
    return columns


def transformers_columns(arguments: argparse.Namespace, cases: list[Case]) -> dict[str, Column]:
    import transformers_peer as peer

    assistant = arguments.drafter if arguments.engine == "cpu" and arguments.drafter != "none" else None
    widen = peer.is_faster_in_fp32(arguments.model, shortest(cases)[0])
    columns = peer.columns(arguments.model, assistant, arguments.max_tokens, widen=widen)
    for column in columns.values():
        column(Case(0, "", "Say hello."))
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--only", choices=["llama.cpp", "transformers"], help="leave the other peer out")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", default=SMALL, help="the peers' draft model, or none")
    parser.add_argument("--fastest", action="store_true", help="time only llama.cpp's fastest settings")
    parser.add_argument("--gguf", metavar="TYPE", help="Forerun and llama.cpp both run one file of this type")
    parser.add_argument(
        "--engine",
        choices=["cpu", "transformers"],
        default="cpu",
        help="the latter's only peer is plain generate",
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("build/peers"), help="for llama.cpp and its files"
    )
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    cases = read_cases(arguments.prompts, arguments.limit)
    if arguments.plot:
        check_plot(arguments.plot)

    with ExitStack() as stack:
        peers, model = {}, arguments.model
        if arguments.only != "transformers" and arguments.engine == "cpu":
            llama = LlamaCpp(arguments.folder)
            file = llama.gguf(model, arguments.gguf or "BF16")
            peers = llama_cpp_columns(llama, file, arguments, cases, stack)
            model = str(file) if arguments.gguf else model
        if arguments.only != "llama.cpp" and not arguments.gguf:
            peers |= transformers_columns(arguments, cases)
        frontend = stack.enter_context(closing(ModelFlags(model, engine=arguments.engine).load()))
        columns = own_columns(frontend, SETTINGS | {"max_tokens": arguments.max_tokens}, cases) | peers
        advance = stack.enter_context(terminal.bars())("Timing", len(cases) * len(columns))
        timings = interleave(columns, cases, 1, advance)

    summary, setup = summarize(cases, timings), f"{frontend.summary} of {cpu_name()}"
    print(setup)
    print_table({"in total": summary.total})
    changed = {
        name: sum(a.text != b.text for [a], [b] in zip(timings[name], timings[plain], strict=True))
        for name, plain in PAIRS.items()
        if name in timings and plain in timings
    }
    for name, count in changed.items():
        print(f"{name}: speculation changed {count} of {len(cases)} replies")
    if theirs := summary.total.get("transformers"):
        ratio = summary.total[SPECULATIVE].decode_tokens_per_second / theirs.decode_tokens_per_second
        print(f"Forerun decodes {ratio:.2f} times as fast as transformers' generate")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"setup": setup, "changed": changed, **asdict(summary)}, indent=1)
        )
    if arguments.plot:
        ours = {PLAIN: "Forerun, plain", SPECULATIVE: "Forerun"}
        bars = {ours.get(name, name): figures for name, figures in summary.total.items()}
        plot({"": bars}, setup.replace("; ", "\n"), arguments.plot)


if __name__ == "__main__":
    main()
