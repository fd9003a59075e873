"""The flags of settings and of load options, made from their declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, cast

import click

from forerun.cli import terminal
from forerun.cli.values import READERS, REPEATED
from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.loading.load import load_pairs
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
        if (file := given["chat_template"]) is not None:
            given["chat_template"] = read_template("--chat-template", file)
        given["model"] = name or given["model"]
        return cls(**given)

    def load(self, name: str | None = None) -> Frontend:
        return self.load_each([self.draft], name)[0]

    def load_each(self, drafts: Sequence[str], name: str | None = None) -> list[Frontend]:
        with terminal.loading() as progress:
            return [Frontend(pair, name) for pair in load_pairs(self, drafts, progress)]


_LOAD_OPTIONS = declared(ModelFlags)
_DECLARED = _LOAD_OPTIONS | SETTINGS


class Command(click.Command):
    """It has its own parameters, and the flag of each declaration that names it."""

    def __init__(self, name: str, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self.params += [_flag(key, each) for key, each in _DECLARED.items() if name in each.commands]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(ctx)):
                title = _DECLARED[flag.name].section if flag.name in _DECLARED else "Options"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def read_settings(flags: Mapping[str, Any], implied: Mapping[str, Any] = {}) -> Settings:
    """Only those that the user gave. They are checked before the model loads."""
    context, given = click.get_current_context(), dict(implied)
    for name, setting in SETTINGS.items():
        if context.get_parameter_source(name) is click.ParameterSource.COMMANDLINE:
            read = READERS.get(setting.form)
            given[name] = flags[name] if read is None else read(_spelled(name), flags[name])
    match given.get("choices"):
        case [str(only)] if "," in only or "|" in only:
            raise ForerunError(f"--choices takes one choice, not {only!r:.60}; repeat the flag for each.")
    return cast(Settings, checked(given))


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(name: str, setting: Setting) -> click.Option:
    flag, repeats = _spelled(name), setting.form in REPEATED
    if setting.kind is bool and setting.default is not False:
        flag += f"/--no-{flag[2:]}"
    return click.Option(
        [flag, "-m"] if name == "model" else [flag],
        type=setting.kind if setting.kind in (bool, int, float) else REPEATED.get(setting.form, str),
        is_flag=setting.kind is bool,
        multiple=repeats,
        # The default of a call's setting may come from the checkpoint.
        default=setting.default if name in _LOAD_OPTIONS or setting.shows_default else None,
        metavar=setting.form or "|".join(setting.choices) or None,
        help=setting.help + " May be repeated." * repeats,
    )
