"""`forerun analyze`"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from forerun.cli import terminal
from forerun.cli.flags import DRAFT_HELP, Command, ModelFlags
from forerun.cli.timing import TIMING_FLAGS, read_workload
from forerun.engines.cpu.host import cpu_name
from forerun.tools.analyze import analysis
from forerun.tools.analyze.analysis import Analysis, Verdict
from forerun.tools.analyze.measures import MAX_GAMMA
from forerun.tools.analyze.plot import plot

_BAR_WIDTH = 40
_WORTHWHILE = 1.05  # less is within the noise of one run


@click.command(cls=Command, params=[*TIMING_FLAGS])
@click.option("--draft", "drafts", multiple=True, help=f"{DRAFT_HELP} May be repeated. By default, auto.")
@click.option(
    "--gamma",
    "gammas",
    type=click.IntRange(0, MAX_GAMMA),
    multiple=True,
    default=(1, 2, 4, 8),
    help="Time Algorithm 1 at this γ, beside the best one. May be repeated. 0 adds none.",
)
def analyze(drafts: tuple[str, ...], gammas: tuple[int, ...], as_json: bool, **flags: Any) -> None:
    """Measure each drafter's acceptance rate, cost and speed-up.

    It also predicts the speed-up from the other two. By default it decodes 128 tokens greedily.
    """
    settings, cases = read_workload(flags)
    names = list(dict.fromkeys(drafts or ["auto"]))
    drafters = dict(zip(names, ModelFlags.read(flags).load_each(names), strict=True))
    try:
        with terminal.bars() as add_bar:
            advance = add_bar("Measuring", analysis.steps(len(drafters), len(cases), len(gammas)))
            found = analysis.analyze(drafters, settings, cases, advance, gammas)
    finally:
        for frontend in drafters.values():
            frontend.close()

    first = drafters[names[0]]
    setup = f"{first.name}; {first.run_by} of {cpu_name()}"
    if as_json:
        print(json.dumps({"setup": setup, "settings": settings, **asdict(found)}, indent=1))
    else:
        print(terminal.inert(setup))
        if "auto" in drafters:
            print(terminal.inert(f"auto is {drafters['auto'].pair.draft.name}"))
        _print(found)
    if flags["plot_path"] is not None:
        plot(found, setup.replace("; ", "\n"), flags["plot_path"])


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _print(found: Analysis) -> None:
    predicted = ("formula\nγ", "formula\ngain", "here\nγ", "here\ngain", "opera-\ntions")
    titles = ("α", "c", *predicted, "measured\ngain", "planner's\ngain")
    rows = []
    for each in found.drafters:
        cells = [f"{each.alpha:.3f}", f"{each.c:.3f}"]
        for prediction in (each.formula, each.machine):
            cells += [str(prediction.gamma), _times(prediction.speedup)]
        cells += map(_times, (each.machine.operations, each.measured, each.planned))
        rows.append([each.draft, *cells])
    _print_table(["draft", *titles], rows)

    scale = _BAR_WIDTH / max(max(each.formula.speedup, each.machine.speedup) for each in found.drafters)
    for each in found.drafters:
        print(terminal.inert(f"{each.draft}: speed-up against γ (# here, . by the formula)"))
        print("\n".join([*_bars(each, scale), *_reach_notes(each)]), end="\n\n")
        _print_sweep(each)
        _print_acceptance(each)
    speed = found.plain_tokens_per_second or 0
    print(f"α is over {found.positions} positions. Plain decoding makes {speed:.1f} tokens/s.")
    best = max(found.drafters, key=lambda each: each.planned or 0)
    if (best.planned or 0) < _WORTHWHILE:
        print("No drafter gains on these prompts.")
    else:
        print(
            terminal.inert(f"Take --draft {best.draft}: it gave {_times(best.planned)} with no other flag.")
        )


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = [Column(title, justify="right") for title in titles[1:]]
    table = Table(Column(titles[0], overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(terminal.inert(str(cell))) for cell in row))
    Console(width=120).print(table)


def _print_sweep(verdict: Verdict) -> None:
    rows = []
    for run in verdict.sweep:
        gains = verdict.formula.curve[run.gamma], verdict.machine.curve[run.gamma], run.speedup
        rows.append(
            [run.gamma, f"{run.formula_tokens:.2f}", f"{run.tokens_per_pass:.2f}", *map(_times, gains)]
        )
    if rows:
        print("Algorithm 1, by γ:")
        tokens = "formula\ntokens a round", "measured\ntokens a round"
        _print_table(["γ", *tokens, "formula\ngain", "here\ngain", "measured\ngain"], rows)


def _share(part: float, whole: int) -> str:
    return f"{part / whole:.2f}" if whole else ""


def _print_acceptance(verdict: Verdict) -> None:
    if verdict.by_depth:
        print("Algorithm 1, by depth (a draft token is tried if all before it were accepted):")
        reached = [it for it in verdict.by_depth if it.tried]
        depths = ([it.depth, it.tried, it.accepted, _share(it.accepted, it.tried)] for it in reached)
        _print_table(["depth", "tried", "accepted", "share"], depths)
    print("The planner, by source:")
    sources = (
        [
            name,
            it.drafted,
            it.tried,
            it.accepted,
            _share(it.accepted, it.tried),
            _share(it.expected, it.tried),
        ]
        for name, it in verdict.by_source.items()
    )
    _print_table(["source", "drafted", "tried", "accepted", "share", "estimated"], sources)


def _reach_notes(verdict: Verdict) -> list[str]:
    if not verdict.reach:
        return []
    chances = " ".join(f"{chance:.2f}" for chance in verdict.reach)
    notes = [f"Its chance of at least 1, 2, ... accepted draft tokens: {chances}"]
    return notes + ["It drafts them all at once, so a round costs c only once."] * verdict.one_pass


def _bars(verdict: Verdict, scale: float) -> list[str]:
    return [
        f"{gamma:4} {('#' * round(here * scale)).ljust(round(ideal * scale), '.'):{_BAR_WIDTH}} {here:.2f}x"
        + "  best" * (gamma == verdict.machine.gamma)
        for gamma, (here, ideal) in enumerate(zip(verdict.machine.curve, verdict.formula.curve, strict=True))
    ]
