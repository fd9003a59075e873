"""What a regex and a logits processor cost when they change nothing, and what more labels cost `score`.

    python benchmarks/rules.py --prompts FILE --limit 12

Three columns take turns on each prompt, all greedy and speculative: one with neither, one with a regex that
any text matches, and one with a processor that returns its logits. Their replies must be equal.
Then `score` takes one label and ten in turns, after a short prompt and from an empty prefix cache.
"""

import argparse
from functools import partial
from pathlib import Path

import forerun
from forerun.cli import terminal
from forerun.cli.flags import DEFAULT_MODEL
from forerun.engines.cpu.host import cpu_name
from forerun.frontend.frontend import Frontend
from forerun.tools.bench.passes import median_seconds
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases
from forerun.tools.bench.runs import SPECULATIVE, interleave, own_columns
from forerun.tools.bench.summary import pool

SETTINGS = {"max_tokens": 128, "temperature": 0.0, "seed": 1}
COLUMNS = {
    "neither": {},
    "regex": {"regex": r"[\s\S]*"},
    "processor": {"logits_processors": [lambda ids, logits: logits]},
}
QUESTION = "Name the topic of this headline: Late goal sends the holders into their third final in a row."
LABELS = [
    *("Sports", "World politics", "Business and finance", "Science", "Health"),
    *("Arts and culture", "Technology", "Travel", "Crime and courts", "Weather"),
]


def time_replies(frontend: Frontend, cases: list[Case], repeats: int) -> bool:
    """Tells whether all columns gave the same replies."""
    own = partial(own_columns, frontend)
    columns = {name: own(SETTINGS | more, cases)[SPECULATIVE] for name, more in COLUMNS.items()}
    # Otherwise the first column would pay for the planner's first measurements.
    own(SETTINGS | {"max_tokens": 24}, cases)[SPECULATIVE](cases[0])
    with terminal.bars() as add_bar:
        timings = interleave(columns, cases, repeats, add_bar("Timing", repeats * len(cases) * len(columns)))
    figures = {name: pool(column, timings["neither"]) for name, column in timings.items()}
    for name, each in figures.items():
        print(
            f"{name:10} {each.decode_tokens_per_second:6.1f} tokens/s, {each.ratio:.3f}x, "
            f"{each.end_to_end_ratio:.3f}x with the prefill, {each.tokens_per_pass:.2f} tokens a pass, "
            f"{each.equal_replies}/{each.prompts} equal",
            flush=True,
        )
    return all(each.equal_replies == each.prompts for each in figures.values())


def time_scores(model: forerun.Model) -> None:
    def score(count: int) -> None:
        model._frontend.probe.clear_prefix_caches()
        model.score(QUESTION, LABELS[:count])

    seconds = median_seconds({count: partial(score, count) for count in (1, 10)})
    print(
        f"score      {1000 * seconds[1]:.0f} ms for one label, {1000 * seconds[10]:.0f} ms for ten, "
        f"{seconds[10] / seconds[1]:.2f}x, after a prompt of {len(model.tokenize(QUESTION))} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    cases = read_cases(arguments.prompts, arguments.limit)
    with forerun.load(arguments.model) as model:
        print(f"{model._frontend.summary} of {cpu_name()}")
        equal = time_replies(model._frontend, cases, arguments.repeats)
        time_scores(model)
    if not equal:
        raise SystemExit("Some replies differ, so their speeds cannot be compared.")


if __name__ == "__main__":
    main()
