"""The commands of a chat. They print to stderr, so that stdout has only the replies."""

import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from forerun.cli import terminal
from forerun.cli.chat.conversation import Conversation
from forerun.cli.chat.lines import command_in, unescaped
from forerun.cli.chat.saved import SavedChat, read_chat, write_chat
from forerun.cli.flags import read_setting
from forerun.cli.replies import opening
from forerun.errors import ForerunError, blaming
from forerun.protocols.settings import over_defaults
from forerun.settings.call import RENAMED, SETTINGS
from forerun.settings.keywords import unknown
from forerun.text.chat.messages import Message, read_messages

KEYS = "/help lists the commands, Ctrl-C stops a reply, and Ctrl-D leaves."
_SETTINGS = [name for name, setting in SETTINGS.items() if "chat" in setting.commands]
_SHOWN_MESSAGES, _SHOWN_CHARACTERS = 4, 300


def obey(talk: Conversation, line: str) -> bool:
    """Whether the chat goes on."""
    if re.search("[\ud800-\udfff]", line):
        raise ForerunError("That is not UTF-8 text; set the terminal to UTF-8.")
    if (command := command_in(line)) is None:
        talk.say(unescaped(line))
        return True
    name, rest = command
    if (known := COMMANDS.get("help" if name == "?" else name)) is None or (rest and not known.argument):
        cause = f"There is no command /{name:.60}" if known is None else f"/{name} takes nothing after it"
        raise ForerunError(f"{cause}; see /help, or write //{name:.60} to send the line to the model.")
    known.run(talk, rest)
    return name != "exit"


def _save(talk: Conversation, name: str, *, force: bool = False) -> None:
    if (path := _path(name) if name else talk.file) is None:
        raise ForerunError("This chat has no file yet; name one, as in /save chat.json.")
    chat = SavedChat(talk.name, talk.messages, talk.settings)
    data = write_chat(path, chat, known=talk.saved.get(path.absolute()), force=force)
    talk.file, talk.saved[path.absolute()] = path, data
    terminal.note(f"Saved {_count(talk.messages)} in {path}.")


def _load(talk: Conversation, name: str) -> None:
    if not name:
        raise ForerunError("/load needs a file, as in /load chat.json.")
    chat, data = read_chat(path := _path(name))
    before = talk.settings
    with blaming(str(path)):
        # Not over the current ones, or one chat's schema would pass into the next chat and its file.
        joined = over_defaults(chat.settings, talk.given)
        talk.configure({name: joined[name] for name in {**talk.given, **chat.settings}})
    talk.restart(chat.messages)
    talk.file, talk.saved[path.absolute()] = path, data
    other = f", which were written with {_cut(chat.model)}" if chat.model and chat.model != talk.name else ""
    terminal.note(f"Loaded {_count(chat.messages)} from {path}{other}.")
    _show_settings(talk, [name for name in _SETTINGS if before.get(name) != talk.settings.get(name)])
    _show(chat.messages[-_SHOWN_MESSAGES:])
    talk.ask_for_result()


def _path(name: str) -> Path:
    """A file that is dragged into a terminal comes quoted or escaped, as for a shell."""
    if not name.isprintable():
        raise ForerunError("A file's name is one line of plain text; give only that.")
    if name[0] in "'\"" or "\\" in name:
        with suppress(ValueError):
            (name,) = shlex.split(name)
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _set(talk: Conversation, text: str) -> None:
    if not text:
        _show_settings(talk, [name for name in _SETTINGS if name in talk.settings])
        terminal.note("All other settings are the model's own. `forerun chat --help` lists them.")
        return
    word, *value = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
    if word == "system":
        _system(talk, "".join(value))
        return
    name = _setting(word)
    if any(value):
        talk.configure(talk.settings | {name: read_setting(name, value[0])})
    _show_settings(talk, [name])


def _unset(talk: Conversation, word: str) -> None:
    if not word:
        raise ForerunError("/unset needs a setting's name, or the word system.")
    if word == "system":
        talk.messages = talk.messages[len(talk.system) :]
        _system(talk, "")
    else:
        talk.configure(talk.settings | {(name := _setting(word)): None})
        _show_settings(talk, [name])


def _setting(word: str) -> str:
    """In the library's spelling, a flag's or another server's."""
    name = word.removeprefix("--").replace("-", "_").lower()
    if (name := RENAMED.get(name, name)) not in _SETTINGS:
        raise unknown("setting", name[:60], _SETTINGS, {})
    return name


def _show_settings(talk: Conversation, names: list[str]) -> None:
    for name in names:
        value = json.dumps(talk.settings[name], ensure_ascii=False) if name in talk.settings else "not set"
        terminal.note(f"{name} is {_cut(value)}")


def _system(talk: Conversation, text: str) -> None:
    if text:
        talk.messages = [*opening(text), *talk.messages[len(talk.system) :]]
    _show(talk.system)
    if not talk.system:
        terminal.note("There is no system message.")


def _clear(talk: Conversation, _: str) -> None:
    talk.restart(talk.system)
    terminal.note("This is a new chat.")


def _show(messages: list[Message]) -> None:
    for each in read_messages(messages, ()):
        calls = [f"[calls {call['function']['name']}]" for call in each.get("tool_calls", ())]
        terminal.note(f"{each['role']}: {_cut(' '.join([each['content'], *calls]).strip())}")


def _cut(text: str) -> str:
    return text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)


def _count(messages: list[Message]) -> str:
    return f"{len(messages)} message{'s' * (len(messages) != 1)}"


def _help(talk: Conversation, _: str) -> None:
    rows = {f"/{name} {each.argument}": each.help for name, each in COMMANDS.items()}
    rows["//WORD"] = "Send text that starts like a command. The first slash is dropped."
    rows["Alt-Enter"] = "Start a new line. So does Enter after a backslash."
    rows["Up, Ctrl-R"] = "Bring back what you typed, or search it."
    for keys, text in rows.items():
        terminal.note(f"{keys:20}{text}", "")


class _Command(NamedTuple):
    run: Callable[[Conversation, str], None]
    argument: str
    help: str


COMMANDS = {
    "save": _Command(_save, "[FILE]", "Save the chat and its settings as JSON."),
    "save!": _Command(partial(_save, force=True), "[FILE]", "The same, even over another file."),
    "load": _Command(_load, "FILE", "Go on with a saved chat, in the place of this one."),
    "set": _Command(_set, "[NAME VALUE]", "Change a setting, as in /set temperature 0.8, or show them."),
    "unset": _Command(_unset, "NAME", "Leave a setting to the model. /unset system drops that message."),
    "system": _Command(_system, "[TEXT]", "Replace the system message, or show it."),
    "retry": _Command(lambda talk, _: talk.retry(), "", "Replace the last reply with a new one."),
    "clear": _Command(_clear, "", "Start over, with the same system message and settings."),
    "help": _Command(_help, "", "Show this."),
    "exit": _Command(lambda talk, _: None, "", "Leave, as Ctrl-D does."),
}
