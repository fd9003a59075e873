"""`forerun batch`"""

import re
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from forerun.cli import terminal
from forerun.cli.flags import Logprobs, ModelFlags, Raw, SettingFlags, Speculate, TopLogprobs
from forerun.errors import ForerunError
from forerun.tools.batch.answering import answer
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import find_target, identify
from forerun.tools.batch.lines import Place, read_lines
from forerun.tools.batch.output import Output, open_output
from forerun.tools.batch.ray_extra import LOCAL, import_ray
from forerun.tools.batch.records import Record
from forerun.tools.batch.survey import survey

_ADDRESS = re.compile(rf"{LOCAL}|auto|[^-].*:\d+")
_SECONDS_BETWEEN_NOTES = 30


class BatchCommand(TyperCommand):
    """typer has no flag whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            f"--ray={LOCAL}" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
            for word, following in zip_longest(args, args[1:], fillvalue="")
        ]
        return super().parse_args(ctx, filled)


def batch(
    source: Annotated[Path, Argument(metavar="IN", help="A JSONL file of prompts, or an OpenAI batch file.")],
    path: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The JSONL file to write or resume.")],
    loading: ModelFlags,
    sampling: SettingFlags,
    system: Annotated[str | None, Option(help="A system message, for chats that have none.")] = None,
    raw: Raw = False,
    speculate: Speculate = True,
    logprobs: Logprobs = False,
    top_logprobs: TopLogprobs = None,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Run on the Ray at HOST:PORT, or else start a local one."),
    ] = None,
) -> None:
    """Answer each line of a file, in order. After a stop, the same command goes on where it was.

    The flags apply to what a line leaves unset. The exit status is 1 if any line got an error record.
    """
    settings = sampling.settings(
        raw=raw or None, logprobs=logprobs or None, top_logprobs=top_logprobs, speculate=speculate and None
    )
    if not speculate:
        settings["speculate"], loading = False, replace(loading, draft="lookup")
    if ray is not None:
        if loading.engine == "cuda":
            raise ForerunError("Ray's actors get no GPU; leave out --ray, or --engine cuda.")
        import_ray(ray)
    defaults = Defaults(settings, system, source.absolute().parent)
    found = survey(source, defaults)
    with open_output(path, source) as output:
        with terminal.loading() as progress:
            target = find_target(asdict(loading), progress)
        start = output.resume(identify(target, asdict(loading), defaults, rejection=found.rejection))
        if start is not None:
            if output.done:
                terminal.note(f"Resuming after {output.done} of {found.lines} lines.")
            if loading.engine == "auto":
                loading = replace(loading, engine=target.engine)
            if ray is None:
                records = _answer_here(source, start, defaults, loading)
            else:
                from forerun.tools.batch.cluster import answer_on_ray

                left = found.lines - output.done
                records = answer_on_ray(
                    ray, source, start, left, defaults, asdict(loading), target, terminal.note
                )
            try:
                with closing(records):
                    _write(records, output, found.lines)
            except KeyboardInterrupt:
                terminal.note(
                    f"Stopped after {output.done} of {found.lines} lines; the same command goes on."
                )
                raise
    errors = f", {output.failed} of them with an error" if output.failed else ""
    terminal.note(f"{path} {'already has' if start is None else 'has'} all {output.done} lines{errors}.")
    if output.failed:
        raise typer.Exit(1)


def _answer_here(
    source: Path, start: Place, defaults: Defaults, loading: ModelFlags
) -> Generator[list[Record]]:
    parts = loading.load()
    with closing(parts.runner):
        yield from answer(parts, read_lines(source, start), defaults)


def _write(ready: Iterable[list[Record]], output: Output, total: int) -> None:
    """A terminal gets a bar, and a log gets a line now and then."""
    due = time.monotonic() + _SECONDS_BETWEEN_NOTES
    with terminal.bars() as add_bar:
        advance = add_bar("Answering", total)
        advance(output.done)
        for records in ready:
            output.append(records)
            advance(len(records))
            if not sys.stderr.isatty() and time.monotonic() >= due:
                terminal.note(f"{output.done} of {total} lines")
                due = time.monotonic() + _SECONDS_BETWEEN_NOTES
