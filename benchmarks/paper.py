"""The paper's experiment (its Tables 2 and 4) at a small size: flan-t5-base drafted by flan-t5-small.

    python benchmarks/paper.py --prompts FILE

It translates the sentences below into German, and summarizes the file's prompts of the task
"summarization", at temperatures 0 and 1. It prints the table of docs/paper.md.
"""

import argparse
from pathlib import Path

from forerun.cli import terminal
from forerun.cli.flags import ModelFlags
from forerun.engines.cpu.host import cpu_name
from forerun.tools.analyze.analysis import analyze, steps
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases

TARGET, DRAFTER = "google/flan-t5-base", "google/flan-t5-small"
SENTENCES = [
    "The city council decided on Tuesday to close the old bridge for repairs until the end of next summer.",
    "Prices for bread and milk rose faster last year than at any time in the past two decades.",
    "Police are looking for the driver of a white van that was seen near the station shortly after midnight.",
    "The minister said that the new law would protect tenants without harming small landlords.",
    "Heavy rain flooded several villages in the south, and hundreds of people had to leave their homes.",
    "Researchers have found that children who sleep longer do better in school.",
    "The company plans to hire two thousand workers for its new factory, which will open in the spring.",
    "After three defeats in a row, the team finally won at home in front of a full stadium.",
    "Passengers must expect delays on Friday, because the train drivers are on strike again.",
    "The museum will show more than a hundred paintings that have never left the country before.",
    "Many young doctors move to the large cities, so patients in the countryside wait longer for help.",
    "The two governments agreed to continue their talks next month, but gave no further details.",
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--limit", type=int, default=12, help="prompts for each task")
    arguments = parser.parse_args()
    articles = [case for case in read_cases(arguments.prompts) if case.task == "summarization"]
    tasks = {
        "English to German": [Case(0, "", f"translate English to German: {each}") for each in SENTENCES],
        "summaries": articles,
    }
    print(f"{TARGET} drafted by {DRAFTER}, on {cpu_name()}\n")
    print("| Task | Temperature | α | c | γ | Formula | With the cost of rows | Measured | Planner |")
    print("| --- " * 9 + "|")
    for task, cases in tasks.items():
        for temperature in (0, 1) if cases else ():
            [frontend] = ModelFlags(TARGET).load_each([DRAFTER])
            settings = {"max_tokens": 128, "temperature": temperature, "seed": 1}
            with terminal.bars() as add_bar:
                advance = add_bar(task, steps(1, len(cases[: arguments.limit])))
                [row] = analyze({DRAFTER: frontend}, settings, cases[: arguments.limit], advance).drafters
            gamma = row.machine.gamma
            gains = row.formula.curve[gamma], row.machine.speedup, row.measured, row.planned
            cells = task, temperature, f"{row.alpha:.2f}", f"{row.c:.2f}", gamma, *(f"{x:.2f}" for x in gains)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
