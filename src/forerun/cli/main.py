"""The commands, and the one place where errors and warnings become lines."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from forerun.cli import terminal
from forerun.cli.analyze import analyze
from forerun.cli.batch import BatchCommand, batch
from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.generate import generate
from forerun.cli.groups import with_groups
from forerun.cli.serve import serve
from forerun.errors import ForerunError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for _command in (generate, chat, serve, batch, bench, analyze):
    app.command(cls=BatchCommand if _command is batch else None)(with_groups(_command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forerun {version('forerun')}")
        raise typer.Exit


@app.callback()
def _forerun(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run open language models faster, with exactly the same tokens."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except (ForerunError, OSError) as error:
        terminal.fail(str(error))
    except typer.TyperException as error:
        message = error.format_message().rstrip(".")
        stray = "extra argument" in message
        terminal.fail(
            f"{message}; {'put a prompt in quotes, and a model after -m' if stray else 'see --help'}."
        )
    sys.exit(2)
