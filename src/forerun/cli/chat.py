"""`forerun chat`"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import typer

from forerun.api.model import Model
from forerun.cli import terminal
from forerun.cli.flags import ModelFlags, ReplyFlags, SettingFlags
from forerun.cli.replies import print_reply
from forerun.errors import ForerunError


def chat(
    loading: ModelFlags,
    sampling: SettingFlags,
    output: ReplyFlags,
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves."""
    settings = sampling.settings(**output.settings())
    parts = replace(loading, model=name or loading.model).load(speculate=output.speculate)
    if parts.tokenizer.chat_template is None:
        raise ForerunError("The model has no chat template; use `forerun generate`, or a chat model.")
    messages = output.opening()
    with Model(parts) as model:
        for line in _lines():
            if line == "/clear":
                messages = output.opening()
                continue
            turn = [*messages, {"role": "user", "content": line}]
            try:
                text, whole = print_reply(model.stream(turn, **settings), output)
            except ForerunError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.fail(f"{error} /clear starts a new chat.")
            except KeyboardInterrupt:
                terminal.note("stopped")
            else:
                if text or whole:
                    messages = [*turn, {"role": "assistant", "content": text}]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        terminal.note("Ctrl-C stops a reply, /clear starts over, and Ctrl-D leaves.")
    while True:
        try:
            line = input("\n> " if interactive and sys.stdout.isatty() else "").strip().removeprefix("\ufeff")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise ForerunError(f"The input is not text ({error}); send it as UTF-8.") from error
        except KeyboardInterrupt:
            if not interactive:
                raise
            terminal.note("  (Ctrl-D leaves)")
            continue
        if line == "/exit":
            return
        if line:
            yield line
