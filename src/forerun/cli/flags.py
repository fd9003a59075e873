"""The flags of settings and of load options, made from their declarations."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, cast

import click

from forerun.cli import terminal
from forerun.cli.values import READERS, REPEATED
from forerun.errors import ForerunError, brief, one_line
from forerun.frontend.frontend import Frontend
from forerun.loading.load import load_pairs
from forerun.loading.names import draft_with_owner, with_owners
from forerun.loading.progress import Progress
from forerun.settings.call import SETTINGS, Settings, checked
from forerun.settings.declaration import COMMANDS, Setting, declared
from forerun.settings.load import LoadOptions
from forerun.text.template.template_file import read_template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_MODEL = "A Hugging Face name, a folder, a GGUF file or NAME:Q4_K_M."
DRAFT_HELP = (
    "auto, lookup, quantized, bigram:FILE, unigram:FILE, FILE.py:FUNCTION, a draft model, "
    "or a DFlash, DSpark or MTP head."
)

model_argument = click.argument("name", metavar="[MODEL]", required=False, help="The same as --model.")


@dataclass(frozen=True)
class ModelFlags(LoadOptions):
    model: Annotated[str, Setting(_MODEL, section="Model")] = DEFAULT_MODEL
    draft: Annotated[str, Setting(DRAFT_HELP, section="Speculation", commands=COMMANDS - {"analyze"})] = (
        "auto"
    )

    @classmethod
    def read(cls, flags: Mapping[str, Any], name: str | None = None) -> Self:
        """`name` is the MODEL argument."""
        given = {option: flags[option] for option in _LOAD_OPTIONS if option in flags}
        if flags.get("speculate") is False:
            given["draft"] = "lookup"  # which loads nothing
        if (file := given.get("chat_template")) is not None:
            given["chat_template"] = read_template("--chat-template", file)
        given["model"] = name or given.get("model", DEFAULT_MODEL)
        # Here already, since a batch's job and Ray's nodes must get names that mean the same everywhere.
        options = with_owners(cls(**given), progress := Progress(terminal.note))
        return replace(options, draft=draft_with_owner(options.draft, progress))

    def load(self, name: str | None = None) -> Frontend:
        return self.load_each([self.draft], name)[0]

    def load_each(self, drafts: Sequence[str], name: str | None = None) -> list[Frontend]:
        with terminal.loading() as progress:
            return [Frontend(pair, name) for pair in load_pairs(self, drafts, progress)]


class TerminalModelFlags(ModelFlags):
    """For the commands that only print replies, and so can start sooner."""

    @property
    def needs_fingerprint(self) -> bool:
        return self.kv_cache_dir is not None


_LOAD_OPTIONS = declared(ModelFlags)
_DECLARED = _LOAD_OPTIONS | SETTINGS


class Command(click.Command):
    """It has its own parameters, and the flag of each declaration that names it."""

    def __init__(self, name: str, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self.params += [flag(key) for key, each in _DECLARED.items() if name in each.commands]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (record := each.get_help_record(ctx)):
                title = _DECLARED[each.name].section if each.name in _DECLARED else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def read_settings(flags: Mapping[str, Any], implied: Mapping[str, Any] = {}) -> Settings:
    """Only those that the user gave. They are checked before the model loads."""
    context, given = click.get_current_context(), dict(implied)
    for name in SETTINGS:
        if context.get_parameter_source(name) is click.ParameterSource.COMMANDLINE:
            given[name] = _value(name, _spelled(name), flags[name])
    return cast(Settings, checked(given))


def read_setting(name: str, text: str) -> object:
    """The text as its flag would take it. A flag that may be repeated takes several words, as in a shell."""
    option = flag(name)
    try:
        typed = tuple(map(option.type, shlex.split(text))) if option.multiple else option.type(text)
    except (click.BadParameter, ValueError) as error:
        raise ForerunError(f"{name} cannot be {brief(text)} ({one_line(error):.200}); correct it.") from error
    return _value(name, name, typed)


def _value(name: str, spelled: str, typed: object) -> object:
    match name, typed:
        case "choices", [str(only)] if "," in only or "|" in only:
            way_out = "repeat the flag for each" if spelled != name else "put spaces between them"
            raise ForerunError(f"{spelled} takes one choice, not {only!r:.60}; {way_out}.")
    read = READERS.get(SETTINGS[name].form)
    return typed if read is None else read(spelled, typed)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(name: str) -> click.Option:
    setting = _DECLARED[name]
    spelled, repeats = _spelled(name), setting.form in REPEATED
    if setting.kind is bool and setting.default is not False:
        spelled += f"/--no-{spelled[2:]}"
    return click.Option(
        [spelled, "-m"] if name == "model" else [spelled],
        type=setting.kind if setting.kind in (bool, int, float) else REPEATED.get(setting.form, str),
        is_flag=setting.kind is bool,
        multiple=repeats,
        # The default of a call's setting may come from the checkpoint.
        default=setting.default if name in _LOAD_OPTIONS or setting.shows_default else None,
        metavar=setting.form or "|".join(setting.choices) or None,
        help=setting.help + " May be repeated." * repeats,
    )
