"""Reading a person's messages, with editing, history and several lines. Its imports are slow."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from forerun.cli import terminal
from forerun.cli.chat.lines import command_in
from forerun.cli.chat.saved import write_privately
from forerun.errors import one_line

_MAX_HISTORY_BYTES = 2**20
_MAX_KEPT_CHARACTERS = 10_000  # a longer message is a paste, and would push out all that was typed

_keys = KeyBindings()


@_keys.add("escape", "enter", filter=~is_searching)
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("enter", filter=~is_searching)
@_keys.add("c-j", filter=~is_searching)
def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    # A terminal marks no paste during a load or a reply. Then only the text that follows at once tells one.
    waiting = (each.data for each in event.key_processor.input_queue if each.key != Keys.CPRResponse)
    following = "".join(waiting).strip()
    if following and following[0].isprintable() and not any(map(command_in, (buffer.text, following))):
        buffer.insert_text("\n")
    elif buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def typed_lines(*, keep_history: bool) -> Iterator[str]:
    """The prompt goes to stderr if only that is a terminal."""
    with create_app_session(output=create_output(always_prefer_tty=True)):
        history = _file_history() if keep_history else InMemoryHistory()
        session = PromptSession[str]("\n> ", prompt_continuation="  ", key_bindings=_keys, history=history)
        usual = signal.getsignal(signal.SIGINT)
        try:
            while True:
                # A held Ctrl-C must not end the chat. At the prompt it is a key, and no signal.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                if line := _read(session):
                    signal.signal(signal.SIGINT, _interrupt_once)
                    yield line
        except EOFError:
            return
        finally:
            signal.signal(signal.SIGINT, usual)


def _read(session: PromptSession[str]) -> str:
    try:
        return session.prompt(handle_sigint=False).strip()
    except KeyboardInterrupt:
        terminal.note("Ctrl-D leaves.")
        return ""


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        if len(string) <= _MAX_KEPT_CHARACTERS:
            with suppress(OSError, UnicodeError):  # a full disk must not cost the message
                Path(os.fsdecode(self.filename)).touch(0o600)
                super().store_string(string)


def _file_history() -> History:
    try:
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        path = (state if state.is_absolute() else Path.home() / ".local/state") / "forerun/history"
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        if path.stat().st_size > _MAX_HISTORY_BYTES:
            with path.open("rb") as file:
                file.seek(-_MAX_HISTORY_BYTES // 2, os.SEEK_END)
                _, start, newer = file.read().partition(b"\n# ")  # of an entry
            write_privately(path, start + newer)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"The history will not outlast this chat ({one_line(error)}).", stacklevel=1)
        return InMemoryHistory()
    return _PrivateHistory(path)
