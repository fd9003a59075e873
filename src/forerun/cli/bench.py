"""`forerun bench`"""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forerun.cli import terminal
from forerun.cli.flags import Command, ModelFlags
from forerun.cli.timing import TIMING_FLAGS, read_workload
from forerun.engines.cpu.host import cpu_name
from forerun.tools.bench.passes import Passes, measure_passes
from forerun.tools.bench.plot import plot
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, Column, interleave, own_columns
from forerun.tools.bench.server import Server
from forerun.tools.bench.summary import Figures, Round, summarize


@click.command(cls=Command, params=[*TIMING_FLAGS])
@click.option("--repeats", type=click.IntRange(1), default=1, help="Take the median of so many runs.")
@click.option("--server", help="Also time the OpenAI server at this base URL.")
@click.option("--server-model", help="The model's name there, if it is another.")
@click.option("--server-key", help="Its API key, if it needs one.")
def bench(repeats: int, server: str | None, as_json: bool, **flags: Any) -> None:
    """Time plain and speculative decoding. The runs take turns, and their tokens are compared.

    By default it decodes 128 tokens greedily. The exit status is 1 if the coupled rule changed a reply.
    """
    settings, cases = read_workload(flags)
    loading = ModelFlags.read(flags)
    peers = {}
    if server is not None:
        name = flags["server_model"] or flags["model"]
        peers["server"] = Server(server, name, settings, flags["server_key"])
        peers["server"].warm_up()
    frontend = loading.load()
    with closing(frontend), terminal.bars() as add_bar:
        columns: dict[str, Column] = {**own_columns(frontend, settings, cases), **peers}
        advance = add_bar("Timing", 1 + repeats * len(cases) * len(columns))
        passes = measure_passes(frontend)
        advance(1)
        summary = summarize(cases, interleave(columns, cases, repeats, advance))

    setup = f"{frontend.summary} of {cpu_name()}"
    groups = {**summary.tasks, "in total": summary.total} if len(summary.tasks) > 1 else summary.tasks
    equal = summary.total[SPECULATIVE].equal_replies == summary.total[PLAIN].equal_replies == len(cases)
    if as_json:
        head = {"setup": setup, "settings": settings, "repeats": repeats, "equal": equal}
        print(json.dumps({**head, **asdict(summary), "passes": passes and asdict(passes)}, indent=1))
    else:
        print(terminal.inert(setup))
        print_table(groups)
        if passes is not None:
            _print_passes(passes)
        if summary.round is not None:
            _print_round(summary.round)
    if flags["plot_path"] is not None:
        plot(groups, setup.replace("; ", "\n"), flags["plot_path"])
    if not equal and frontend.engine.traits.bit_exact and settings.get("rule") != "rejection":
        terminal.fail("Speculation changed a reply. That is a fault in Forerun; please report it.")
        raise click.exceptions.Exit(1)


def print_table(groups: Mapping[str, Mapping[str, Figures]]) -> None:
    table = Table("task", "decoding", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    speed_titles = ("decode\ntok/s", "first\ntoken s", "overall\ntok/s", "tokens\na pass")
    for title in (*speed_titles, "ratio", "spread", "equal"):
        table.add_column(title, justify="right")
    for task, group in groups.items():
        for index, (name, each) in enumerate(group.items()):
            speeds = (
                each.decode_tokens_per_second,
                each.first_token_seconds,
                each.end_to_end_tokens_per_second,
                each.tokens_per_pass,
            )
            cells = ["" if figure is None else f"{figure:.2f}" for figure in speeds]
            if name != PLAIN:
                cells.append(f"{each.ratio:.2f}x" if each.ratio else "")
                cells.append("{:.2f}-{:.2f}".format(*each.spread) if each.spread else "")
                cells.append(f"{each.equal_replies}/{each.prompts}")
            table.add_row(Text("" if index else terminal.inert(task)), name, *cells)
    Console(width=120).print(table)


def _print_passes(passes: Passes) -> None:
    print(
        f"Floor:   {passes.floor_ms:.1f} ms to read the weights, at {passes.gigabytes_per_second:.1f} GB/s\n"
        f"Pass:    {', '.join(f'{ms:.1f}' for ms in passes.rows_ms.values())} ms "
        f"for {', '.join(map(str, passes.rows_ms))} rows\n"
        f"Prefill: {passes.prompt_tokens_per_second:.0f} tokens/s over {passes.prompt_tokens} tokens, "
        f"{passes.prompt_gigaflops:.0f} GFLOP/s"
    )
    if passes.drafter_ms is not None:
        print(f"Drafter: {passes.drafter_ms:.1f} ms a pass, over a floor of {passes.drafter_floor_ms:.1f} ms")


def _print_round(mean: Round) -> None:
    print(
        f"Round:   {mean.target_ms:.1f} ms target ({mean.rows:.1f} rows), "
        f"{mean.drafter_ms:.1f} ms drafter, {mean.rest_ms:.1f} ms Python and the rest"
    )
