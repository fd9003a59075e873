"""The transformers engine beside transformers' own `generate`, plain and assisted: greedy, in turns.

    python benchmarks/pairs.py --prompts FILE --audio FOLDER

The file's lines are those of `forerun bench`, and the tasks "translation" and "summarization" go to the
models that are made for them. Whisper gets the folder's WAV files. Speeds are end to end, since
assisted generation drafts before its first token.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import transformers_peer
from transformers_peer import ASSISTED

from forerun.cli import terminal
from forerun.cli.flags import ModelFlags
from forerun.engines.cpu.host import cpu_name
from forerun.errors import ForerunError
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, check_cases, interleave, own_columns
from forerun.tools.bench.summary import pool


@dataclass(frozen=True)
class Pair:
    target: str
    draft: str
    tasks: tuple[str, ...] = ()
    num_beams: int = 1


PAIRS = {
    "gpt2": Pair("openai-community/gpt2", "distilbert/distilgpt2"),
    "flan-t5": Pair("google/flan-t5-base", "google/flan-t5-small", ("translation", "summarization")),
    "whisper": Pair("openai/whisper-small", "openai/whisper-tiny", ("speech",)),
    "bart": Pair("facebook/bart-large-cnn", "lookup", ("summarization",)),
    "bart-beams": Pair("facebook/bart-large-cnn", "lookup", ("summarization",), num_beams=4),
    "smollm2": Pair("HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"),
}


def race(pair: Pair, cases: list[Case], arguments: argparse.Namespace) -> None:
    frontend = ModelFlags(pair.target, engine="transformers", draft=pair.draft).load()
    settings = {"max_tokens": arguments.max_tokens, "temperature": 0.0, "num_beams": pair.num_beams}

    def suits(case: Case) -> bool:
        try:
            check_cases(frontend, settings, [case])
        except ForerunError:
            return False
        fits = (
            frontend.prepare(case.prompt, settings | {"audio": case.audio})[0].max_tokens
            == arguments.max_tokens
        )
        return fits and case.task in (pair.tasks or [case.task])

    cases = [case for case in cases if suits(case)][: arguments.limit]
    if not cases:
        print(f"{pair.target}: no prompt suits it")
        return
    columns = own_columns(frontend, settings, cases)
    columns |= transformers_peer.columns(pair.target, pair.draft, arguments.max_tokens, pair.num_beams)
    for column in columns.values():
        column(cases[-1])
    with terminal.bars() as add_bar:
        advance = add_bar("Timing", arguments.repeats * len(cases) * len(columns))
        timings = interleave(columns, cases, arguments.repeats, advance)

    print(f"\n{frontend.summary} of {cpu_name()}; {len(cases)} prompts, {pair.num_beams} beams")
    baseline = timings[transformers_peer.PLAIN]
    for name in (SPECULATIVE, PLAIN, ASSISTED, transformers_peer.PLAIN):
        if name in timings:
            done = [(a, b) for a, b in zip(timings[name], baseline, strict=True) if a[0].tokens]
            figures = pool([a for a, _ in done], [b for _, b in done])
            worst = min(pool([a], [b]).end_to_end_ratio for a, b in done)
            print(
                f"  {name:23} {figures.end_to_end_tokens_per_second:6.1f} tokens/s "
                f"{figures.end_to_end_ratio:5.2f}x (worst {worst:.2f}), decode {figures.ratio or 0:.2f}x, "
                f"{figures.equal_replies}/{figures.prompts} equal"
                + (f", {figures.tokens_per_pass:.2f} tokens a pass" if figures.tokens_per_pass else ""),
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--audio", type=Path, help="a folder of WAV files of speech")
    parser.add_argument("--only", choices=PAIRS, nargs="+", default=list(PAIRS))
    parser.add_argument("--limit", type=int, default=6, help="prompts for each pair")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    sounds = sorted(arguments.audio.glob("*.wav")) if arguments.audio else []
    cases = read_cases(arguments.prompts) + [Case(0, "speech", "", audio=sound) for sound in sounds]
    for name in arguments.only:
        race(PAIRS[name], cases, arguments)


if __name__ == "__main__":
    main()
