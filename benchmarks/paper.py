"""The paper's experiment (its Tables 2 to 4): Algorithm 1 on translation and summaries, then on chat.

    python benchmarks/paper.py --prompts spec-bench.jsonl

flan-t5-large translates sentences.txt into German, and summarizes the file's prompts of the task
"summarization". SmolLM2 answers those of the task "conversation". It prints the table of docs/paper.md.
By default the n-gram tables count the file's German sentences, and the articles that are not timed.
"""

import argparse
import tempfile
from pathlib import Path

from t5_tasks import SETTINGS, TARGET, of_task, translations

from forerun.cli import terminal
from forerun.cli.flags import DEFAULT_MODEL, ModelFlags
from forerun.engines.cpu.host import cpu_name
from forerun.frontend.frontend import Frontend
from forerun.tools.analyze.analysis import analyze, steps
from forerun.tools.analyze.prediction import predict
from forerun.tools.bench.prompts import BUILT_IN, Case

TASKS = ["translation", "summaries", "chat"]
CHAT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The three predictions are at the row's γ, and each adds one cost to the one before.
TITLES = [
    *("Task", "Temperature", "Drafter", "α", "c", "γ", "Formula", "With the cost of rows"),
    *("With reply lengths and the drafter's prefill", "Measured", "Planner"),
]


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else "" if cell is None else cell for cell in cells)
    print(f"| {' | '.join(map(str, texts))} |", flush=True)


def print_rows(task: str, temperature: int, drafters: dict[str, Frontend], cases: list[Case]) -> None:
    with terminal.bars() as add_bar:
        advance = add_bar(task, steps(len(drafters), len(cases)))
        found = analyze(drafters, SETTINGS | {"temperature": temperature}, cases, advance)
    for row in found.drafters:
        gamma, endless = row.machine.gamma, predict(row.alpha, row.c, row.c_operations, found.row_costs)
        predicted = (each.curve[gamma] for each in (row.formula, endless, row.machine))
        inputs = row.draft, row.alpha, f"{row.c:.3f}", gamma
        print_row(task, temperature, *inputs, *predicted, row.measured if gamma else None, row.planned)


def write_texts(cases: list[Case], path: Path) -> Path:
    """Each prompt without its instruction, which ends at a colon."""
    path.write_text("\n".join(case.prompt.split(": ", 1)[-1] for case in cases))
    return path


def run(model: str, tasks: dict[str, tuple[list[Case], list[str]]], temperatures: list[int]) -> None:
    """Each task has its prompts and its drafts. One load serves them all."""
    drafts = list(dict.fromkeys(draft for _, own in tasks.values() for draft in own))
    frontends = dict(zip(drafts, ModelFlags(model).load_each(drafts), strict=True))
    print(f"\n{model}; {frontends[drafts[0]].run_by} of {cpu_name()}\n")
    print_row(*TITLES)
    print_row(*["---"] * len(TITLES))
    for task, (cases, own) in tasks.items():
        drafters = {draft.partition(":")[0].rpartition("/")[2]: frontends[draft] for draft in own}
        for temperature in temperatures:
            print_rows(task, temperature, drafters, cases)
    for frontend in frontends.values():
        frontend.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--temperatures", nargs="+", type=int, choices=[0, 1], default=[0, 1])
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--drafts", nargs="+", default=["google/flan-t5-small", "google/flan-t5-base"])
    parser.add_argument("--tables", nargs="*", choices=["unigram", "bigram"], default=["unigram", "bigram"])
    parser.add_argument("--german", type=Path, help="the text that the tables count for translation")
    parser.add_argument("--english", type=Path, help="the text that the tables count for summaries")
    parser.add_argument("--sentences", type=int, default=6)
    parser.add_argument("--articles", type=int, default=3)
    parser.add_argument("--chats", type=int, default=3)
    arguments = parser.parse_args()
    prompts, tasks = arguments.prompts, {}
    chats = of_task(prompts, "conversation")[: arguments.chats] if "chat" in arguments.tasks else []

    def drafts(text: Path) -> list[str]:
        return arguments.drafts + [f"{kind}:{text}" for kind in arguments.tables]

    with tempfile.TemporaryDirectory() as folder:
        if "translation" in arguments.tasks:
            text = arguments.german or write_texts(of_task(prompts, "translation"), Path(folder, "german"))
            tasks["translation"] = translations()[: arguments.sentences], drafts(text)
        if "summaries" in arguments.tasks:
            articles = of_task(prompts, "summarization")
            text = arguments.english or write_texts(articles[arguments.articles :], Path(folder, "english"))
            tasks["summaries"] = articles[: arguments.articles], drafts(text)
        if tasks:
            run(arguments.model, tasks, arguments.temperatures)
    if chats:
        run(DEFAULT_MODEL, {"chat": (chats, [CHAT_DRAFTER])}, arguments.temperatures)


if __name__ == "__main__":
    main()
