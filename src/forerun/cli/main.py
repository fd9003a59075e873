"""The commands, and the one place where errors and warnings become lines."""

import sys
import traceback
import warnings

import click

from forerun.cli import streams, terminal
from forerun.cli.analyze import analyze
from forerun.cli.batch import batch
from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.generate import generate
from forerun.cli.models import models, pull, rm
from forerun.cli.serve import serve
from forerun.errors import ForerunError

_HELP = {"show_default": True, "max_content_width": 120}


@click.group(
    commands=[generate, chat, serve, batch, bench, analyze, models, pull, rm], context_settings=_HELP
)
@click.version_option(package_name="forerun", message="forerun %(version)s", help="Print the version.")
def app() -> None:
    """Run open language models faster, with exactly the same tokens."""


def main() -> None:
    """Every failure exits with 2, where Python would give 1 or 120, since 1 is a result of some commands."""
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
        # Not `app.main`, which answers Ctrl-C with an empty line, and a broken pipe with status 1.
        with app.make_context("forerun", sys.argv[1:] or ["--help"]) as context:
            app.invoke(context)
        return 0
    except click.exceptions.Exit as ended:
        return ended.exit_code
    except BrokenPipeError:
        pass  # stdout's reader has left
    except (ForerunError, OSError) as error:
        terminal.fail(str(error))
    except click.ClickException as error:
        message = error.format_message().rstrip(".")
        stray = "extra argument" in message
        terminal.fail(
            f"{message}; {'put a prompt in quotes, and a model after -m' if stray else 'see --help'}."
        )
    except KeyboardInterrupt:
        return 130
    except SystemExit as ended:  # rich gives 1 when stdout's reader has left
        if isinstance(status := ended.code or 0, int) and status != 1:
            return status
    except MemoryError:
        terminal.fail("There is no memory left; free some, and run the command again.")
    except BaseException:
        traceback.print_exc()
    return 2
