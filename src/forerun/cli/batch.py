"""`forerun batch`"""

import re
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.flags import Command, ModelFlags, read_settings
from forerun.cli.values import READERS
from forerun.errors import ForerunError
from forerun.tools.batch.answering import Answered, answer, require_context
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import find_target, identify
from forerun.tools.batch.lines import Line
from forerun.tools.batch.output import Output, hold_files
from forerun.tools.batch.ray_job import LOCAL, RayJob, answer_on_ray, require_ray
from forerun.tools.batch.source import Cursor, require_output_name
from forerun.tools.batch.survey import survey
from forerun.tools.batch.tables.template import Template

_ADDRESS = re.compile(rf"{LOCAL}|auto|[^-].*:\d+")
_SECONDS_BETWEEN_NOTES = 30


class _BatchCommand(Command):
    """--ray takes the next word only if that is an address, where click would take the input file too."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        filled = [
            f"--ray={LOCAL}" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
            for word, following in zip_longest(args, args[1:], fillvalue="")
        ]
        return super().parse_args(ctx, filled)


@click.command(cls=_BatchCommand)
@click.argument(
    "input_path", metavar="IN", type=Path, help="A JSONL, CSV, TSV or Parquet file, or an OpenAI batch file."
)
@click.option("--output", "-o", "path", type=Path, required=True, help="The JSONL file to write or resume.")
@click.option(
    "--prompt-template", metavar="TEXT|FILE", help='Makes the prompts from columns, as in "Shorten: {text}".'
)
@click.option("--system", help="A system message, for chats that have none.")
@click.option("--ray", metavar="[ADDRESS]", help="Run on the Ray at HOST:PORT, or else start a local one.")
def batch(
    input_path: Path,
    path: Path,
    prompt_template: str | None,
    system: str | None,
    ray: str | None,
    **flags: Any,
) -> None:
    """Answer each line or row of a file, in order. After an interruption, the same command resumes.

    The flags apply to what a line leaves unset. The exit status is 1 if any line got an error record.
    """
    settings, loading = read_settings(flags), ModelFlags.read(flags)
    if ray is not None:
        if loading.engine == "cuda":
            raise ForerunError("Ray's actors get no GPU; leave out --ray, or --engine cuda.")
        require_ray(ray)
    template = None
    if prompt_template is not None:
        template = Template.parse(str(READERS["TEXT|FILE"]("--prompt-template", prompt_template)))
    defaults = Defaults(settings, system, input_path.absolute().parent, template)
    require_output_name(path, input_path)
    found = survey(input_path, defaults)
    if not (path.is_file() and path.stat().st_size):
        found.require_a_good_line()
    with hold_files(path, input_path) as files:
        found.warn()
        with terminal.loading() as progress:
            target = find_target(asdict(loading), progress, runs_here=ray is None)
        identity = identify(target, asdict(loading), defaults, rejection=found.rejection)
        output = Output(*files, found, identity)
        if left := output.left():
            found.require_a_good_line()
            if output.done:
                again = f", and trying again {output.retries} that failed" if output.retries else ""
                terminal.note(f"Resuming after {output.done} of {found.lines} lines{again}.")
            if loading.engine == "auto":
                loading = replace(loading, engine=target.engine)
            # Free memory differs from run to run, so without the flag only the lines that need more fail.
            context = None if loading.cache_gb is None else output.context
            if ray is None:
                answers = _answer_here(Cursor(found.source).read(left), defaults, loading, context)
            else:
                job = RayJob(ray, found.source, left, defaults, asdict(loading), target, context)
                answers = answer_on_ray(job, terminal.note)
            try:
                with closing(answers):
                    _write(answers, output, found.lines)
            except KeyboardInterrupt:
                terminal.note(
                    f"Stopped after {output.done} of {found.lines} lines; the same command goes on."
                )
                raise
        cut = output.finish()
    if cut:
        replies = "1 reply was" if cut == 1 else f"{cut} replies were"
        terminal.note(f"{replies} cut off by max_tokens or the context, or ended inside a tool call.")
    errors = f", {output.failed} of them with an error" if output.failed else ""
    terminal.note(f"{path} {'has' if left else 'already has'} all {output.done} lines{errors}.")
    if output.failed:
        raise click.exceptions.Exit(1)


def _answer_here(
    lines: Iterable[Line], defaults: Defaults, loading: ModelFlags, context: int | None
) -> Generator[Answered]:
    frontend = loading.load()
    with closing(frontend):
        require_context(frontend, context)
        yield from answer(frontend, lines, defaults)


def _write(answers: Iterable[Answered], output: Output, total: int) -> None:
    """A terminal gets a bar, and a log gets a line now and then."""
    due = time.monotonic() + _SECONDS_BETWEEN_NOTES
    with terminal.bars() as add_bar:
        advance = add_bar("Answering", total)
        advance(output.done - output.retries)
        for answered in answers:
            output.add(answered.records, answered.context)
            advance(len(answered.records))
            if not sys.stderr.isatty() and time.monotonic() >= due:
                terminal.note(f"{output.done - output.retries} of {total} lines")
                due = time.monotonic() + _SECONDS_BETWEEN_NOTES
