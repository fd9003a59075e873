"""The commands, and the one place where errors and warnings become lines."""

import sys
import traceback
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from forerun.cli import streams, terminal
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
    """Python ends with 1 or 120 for many a fault. Here a fault is 2, since a command gives 1 a meaning."""
    streams.prepare()
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
    status = _run()
    try:
        streams.flush()
    except OSError as error:
        if status != 2:
            terminal.fail(f"Cannot write to stdout ({error.strerror}); send it elsewhere.")
        status = 2
    sys.exit(status)


def _run() -> int:
    try:
        return app(sys.argv[1:] or ["--help"], standalone_mode=False) or 0
    except (ForerunError, OSError) as error:
        terminal.fail(str(error))
    except typer.TyperException as error:
        message = error.format_message().rstrip(".")
        stray = "extra argument" in message
        terminal.fail(
            f"{message}; {'put a prompt in quotes, and a model after -m' if stray else 'see --help'}."
        )
    except KeyboardInterrupt:
        return 130
    except SystemExit as ended:  # typer and rich give 1 when stdout's reader has left
        if isinstance(status := ended.code or 0, int) and status != 1:
            return status
    except MemoryError:
        terminal.fail("There is no memory left; free some, and run the command again.")
    except BaseException:
        traceback.print_exc()
    return 2
