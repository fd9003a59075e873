"""A call's settings: declared, checked, and filled in from the checkpoint's generation config."""

import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from forerun.decoding.processors import ProcessorConfig
from forerun.decoding.sampling import Sampling
from forerun.decoding.user_processors import UserProcessor
from forerun.drafting.answers import MAX_CHAIN
from forerun.errors import ForerunError
from forerun.settings.checks import (
    ANY_VOCABULARY,
    checked_biases,
    checked_function,
    checked_functions,
    checked_ids,
    checked_stop,
    checked_word_ids,
    checked_words,
)
from forerun.settings.constraints import CONSTRAINTS, checked_choices, checked_source, require_one_constraint
from forerun.settings.declaration import ANYWHERE, CHATS, COMMANDS, REQUESTS, Setting, declared
from forerun.settings.keywords import unknown
from forerun.settings.schemas import checked_schema, checked_tool_choice, checked_tools, require_chosen_tool

Audio: TypeAlias = str | os.PathLike[str] | ArrayLike | tuple[ArrayLike, int]

_MOST = COMMANDS - {"serve", "analyze"}  # these two have only the common sampling flags
_sampling = partial(Setting, section="Sampling", places=ANYWHERE)
_decoding = partial(Setting, section="Sampling")
_speculation = partial(Setting, section="Speculation", commands=_MOST)
_chat = partial(Setting, section="Chat and structure", commands=_MOST, places=CHATS)
_python = partial(Setting, commands=frozenset(), places=frozenset())
_constraint = partial(_chat, places=REQUESTS, check=checked_source)
_output = partial(Setting, commands=_MOST - {"bench"})


class Settings(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `generate_many`. None is the same as leaving one out."""

    max_tokens: Annotated[
        int | None,
        _decoding(
            "The maximum reply length, in tokens.",
            1,
            aliases="max_completion_tokens max_output_tokens n_predict",
            config_name="max_new_tokens",
        ),
    ]
    min_tokens: Annotated[int | None, _decoding("The minimum reply length.", config_name="min_new_tokens")]
    temperature: Annotated[
        float | None, _sampling("0 is greedy. By default, the model's own.", 0, 100, default=0.0)
    ]
    top_k: Annotated[int | None, _sampling("Sample among the k best tokens.", default=0)]
    top_p: Annotated[
        float | None, _sampling("Sample among the best tokens with this mass.", 0, 1, above=True, default=1.0)
    ]
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this share of the top probability.", 0, 1, default=0.0)
    ]
    typical_p: Annotated[
        float | None,
        _sampling("The mass for typical sampling.", 0, 1, above=True, default=1.0, aliases="typ_p"),
    ]
    repetition_penalty: Annotated[
        float | None,
        _sampling("Above 1, penalize tokens already seen.", 0.01, 100, default=1.0, aliases="repeat_penalty"),
    ]
    presence_penalty: Annotated[
        float | None, _sampling("Subtracted from the logit of each token in the reply.", -2, 2, default=0.0)
    ]
    frequency_penalty: Annotated[
        float | None, _sampling("Subtracted from a token's logit for each use of it.", -2, 2, default=0.0)
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        _decoding("Added to a token's logit.", default={}, check=checked_biases, form="ID=BIAS"),
    ]
    no_repeat_ngram_size: Annotated[
        int | None, _sampling("Repeat no run of this many tokens. 0 is off.", 0, 256, commands=_MOST)
    ]
    bad_words: Annotated[
        str | Sequence[str] | None,
        _decoding("Ban this word's tokens.", default=(), check=checked_words, form="STRING", commands=_MOST),
    ]
    bad_words_ids: Annotated[
        Sequence[Sequence[int]] | None,
        _sampling("Ban these lists of token ids.", check=checked_word_ids, form="JSON|FILE", commands=_MOST),
    ]
    logits_processors: Annotated[
        Sequence[Callable[..., object]] | None,
        _python("From the ids so far and the logits to new logits.", default=(), check=checked_functions),
    ]
    stop_when: Annotated[
        Callable[[Any], object] | None, _python("A test of the reply so far.", check=checked_function)
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        _decoding(
            "End the reply before this text.",
            default=(),
            check=checked_stop,
            form="STRING",
            aliases="stop_sequences",
            config_name="stop_strings",
        ),
    ]
    stop_token_ids: Annotated[
        Sequence[int] | None,
        _decoding("End the reply at this token.", default=(), check=checked_ids, form="ID"),
    ]
    include_stop_str_in_output: Annotated[
        bool | None, _decoding("Keep the stop string in the text.", default=False, commands=_MOST)
    ]
    ignore_eos: Annotated[bool | None, _decoding("Go on past end tokens.", default=False, commands=_MOST)]
    skip_special_tokens: Annotated[
        bool | None, _decoding("By default, the text leaves them out.", default=True, commands=_MOST)
    ]
    seed: Annotated[
        int | None,
        _decoding("The same seed gives the same reply.", -(2**63), 2**64 - 1, aliases="random_seed"),
    ]
    logprobs: Annotated[bool | None, _output("Put log-probabilities in the JSON.", default=False)]
    top_logprobs: Annotated[
        int | None,
        _output("Also give the logprobs of this many top tokens.", 0, 100, default=0, places=CHATS),
    ]
    raw: Annotated[
        bool | None,
        _chat(
            "Skip the chat template.", default=False, commands={"generate", "batch"}, places={"line"}, off=()
        ),
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        _chat("The chat template's variables.", default={}, commands=COMMANDS, form="JSON|FILE"),
    ]
    continue_final_message: Annotated[
        bool | None, _chat("Continue the last message.", default=False, commands=frozenset())
    ]
    schema: Annotated[
        Mapping[str, Any] | type | None,
        _chat("A JSON Schema for the answer.", check=checked_schema, form="JSON|FILE", places=REQUESTS),
    ]
    choices: Annotated[
        Sequence[str] | None,
        _constraint(
            "One of the texts that the answer may be.",
            check=checked_choices,
            form="STRING",
            aliases="guided_choice",
        ),
    ]
    regex: Annotated[
        str | None, _constraint("A regular expression for the whole answer.", aliases="guided_regex")
    ]
    grammar: Annotated[
        str | None,
        _constraint(
            "A Lark or GBNF grammar for the answer.", form="TEXT|FILE", aliases="guided_grammar ebnf"
        ),
    ]
    tools: Annotated[
        Sequence[Mapping[str, Any]] | None,
        _chat("A list of OpenAI's tools.", default=(), check=checked_tools, form="JSON|FILE"),
    ]
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Mapping[str, Any] | None,
        _chat(
            "auto (the default), none, required or a tool's name.",
            default="auto",
            check=checked_tool_choice,
            form="TOOL",
            off=("none", "auto"),
        ),
    ]
    parallel_tool_calls: Annotated[
        bool | None, _chat("Whether a reply may have several calls.", default=True, off=(True, False))
    ]
    thinking: Annotated[
        bool | None, _chat("The chat template's switch for thinking.", aliases="enable_thinking think")
    ]
    reasoning_effort: Annotated[
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
        _chat("How much the model thinks."),
    ]
    thinking_budget: Annotated[
        int | None,
        _chat(
            "Close the thinking after this many tokens.",
            commands=COMMANDS - {"analyze"},
            off=(-1,),
            aliases="thinking_token_budget thinking_budget_tokens reasoning_budget_tokens",
        ),
    ]
    speculate: Annotated[
        bool | None,
        _speculation(
            "--no-speculate decodes plainly, and loads no drafter.",
            default=True,
            commands=COMMANDS - {"bench", "analyze"},
            shows_default=True,
        ),
    ]
    rule: Annotated[
        Literal["coupled", "rejection"] | None,
        _speculation("How draft tokens are verified. By default, coupled.", default="coupled"),
    ]
    draft_tokens: Annotated[int | None, _speculation("A fixed chain of this many tokens.", 0, MAX_CHAIN)]
    prediction: Annotated[
        str | None, _speculation("Text that the reply will resemble.", default="", form="TEXT|FILE")
    ]
    lenience: Annotated[
        float | None,
        _speculation("Below 1, rejection accepts more, and is not exact.", 0, 1, above=True, default=1.0),
    ]
    trace: Annotated[
        bool | None,
        _speculation("Keep each round's tree in the reply.", default=False, commands=set(), has_field=False),
    ]
    num_beams: Annotated[int | None, _sampling("The width of beam search.", 1, 32, default=1, commands=_MOST)]
    audio: Annotated[
        Audio | None,
        Setting(
            "An audio file of up to 30 seconds, for Whisper.",
            check=lambda name, value, vocab_size: value,
            commands={"generate"},
            form="AUDIO",
            places={"line"},
        ),
    ]


SETTINGS = declared(Settings)
RENAMED = {
    other: name for name, it in SETTINGS.items() for other in (it.config_name, *it.aliases.split()) if other
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Settings` with every default filled in. The types are repeated for mypy, and a test compares them."""

    sampling: Sampling
    max_tokens: int | None
    min_tokens: int | None
    no_repeat_ngram_size: int | None
    bad_words: Sequence[str]
    bad_words_ids: Sequence[Sequence[int]] | None
    logits_processors: Sequence[UserProcessor]
    stop_when: Callable[[Any], object] | None
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    seed: int
    logprobs: bool
    top_logprobs: int
    raw: bool
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool
    schema: Mapping[str, Any] | None
    choices: Sequence[str] | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]]
    tool_choice: object
    parallel_tool_calls: bool
    thinking: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    speculate: bool
    rule: str
    draft_tokens: int | None
    prediction: str
    lenience: float
    trace: bool
    num_beams: int
    audio: object
    asks_to_speculate: bool = False  # the call itself has a setting of speculation
    # Only the server sets this.
    salt: str | None = None  # only requests with the same salt share the prefix cache
    processor_config: ProcessorConfig | None = None  # the checkpoint's, with the call's settings over it
    # Only a checkpoint sets these.
    max_length: int | None = None  # of the prompt and the reply, where nothing sets max_tokens
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        """Those that the reply may call."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def template_variables(self) -> dict[str, Any]:
        # Templates disagree on the name of the switch.
        switches = () if self.thinking is None else ("enable_thinking", "thinking")
        own = {
            "tools": self.tools,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
        }
        return {
            **self.chat_template_kwargs,
            **dict.fromkeys(switches, self.thinking),
            **{name: value for name, value in own.items() if value},
        }

    def banning(self, **bans: Iterable[object]) -> Self:
        """A copy with more entries in these lists of its `processor_config`."""
        config = self.processor_config or ProcessorConfig()
        longer: dict[str, Any] = {name: [*getattr(config, name), *more] for name, more in bans.items()}
        return replace(self, processor_config=replace(config, **longer))


def checked(settings: Mapping[str, object], vocab_size: int = ANY_VOCABULARY) -> dict[str, Any]:
    """Each setting in a plain type, without those that are None."""
    for name in settings.keys() - SETTINGS.keys():
        raise unknown("setting", name, SETTINGS, RENAMED)
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    given = {name: SETTINGS[name].checked(name, value, vocab_size) for name, value in given.items()}
    if given.get("lenience", 1) < 1 and given.get("rule") != "rejection":
        raise ForerunError("lenience belongs to the paper's rule; pass rule='rejection' with it.")
    require_one_constraint(given)
    require_chosen_tool(given.get("tools", []), given.get("tool_choice"))
    if given.get("min_tokens", 0) > given.get("max_tokens", math.inf):
        raise ForerunError("min_tokens is above max_tokens; lower it.")
    if given.get("num_beams", 1) > 1:
        for name in _against_beams(given):
            raise ForerunError(f"Beam search cannot be combined with {name}; drop that, or num_beams.")
    _require_traceable(given)
    return given


def _against_beams(settings: Mapping[str, Any]) -> list[str]:
    clashes = [name for name in ("temperature", "stop", "tools", "logits_processors") if settings.get(name)]
    clashes += [name for name in ("stop_when", *CONSTRAINTS) if settings.get(name) is not None]
    return clashes + ["rule='rejection'"] * (settings.get("rule") == "rejection")


def _require_traceable(settings: Mapping[str, Any]) -> None:
    """Other clashes turn a checkpoint's beams off, but a trace must change no token."""
    if settings.get("trace") and settings.get("num_beams", 1) > 1:
        raise ForerunError("A trace cannot follow beam search; drop it, or pass num_beams=1.")


def _implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that follow from those of the call. They too overrule the generation config."""
    asks = given.get("speculate") or given.keys() & {"draft_tokens", "prediction", "rule"}
    implied: dict[str, Any] = {"asks_to_speculate": bool(asks)}
    if given.get("num_beams", 1) > 1:
        implied["temperature"] = 0.0
    elif "temperature" in given or _against_beams(given):
        implied["num_beams"] = 1
    if "reasoning_effort" in given:
        implied["thinking"] = given["reasoning_effort"] != "none"
    return implied


def _processor_config(
    checkpoints: ProcessorConfig | None, given: Mapping[str, Any]
) -> ProcessorConfig | None:
    own = {name: given[name] for name in ("no_repeat_ngram_size", "bad_words_ids") if name in given}
    if "min_tokens" in given:
        own |= {"min_length": 0, "min_new_tokens": given["min_tokens"]}
    return replace(checkpoints or ProcessorConfig(), **own) if checkpoints or any(own.values()) else None


def new_seed() -> int:
    return secrets.randbits(32)


def resolve_options(settings: Mapping[str, object], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    given = checked(settings, vocab_size)
    values = {
        **{name: setting.default for name, setting in SETTINGS.items()},
        "seed": new_seed(),
        **defaults,
        **_implied(given),
        **given,
    }
    _require_traceable(values)
    if values["num_beams"] > 1:
        for name in _against_beams(values):
            way_out = "stop=[]" if name == "stop" else "temperature"
            raise ForerunError(
                f"Beam search cannot go with the checkpoint's {name}; pass num_beams=1, or {way_out}."
            )
    if (cutoffs := values.pop("cutoffs", ())) and values["temperature"]:
        raise ForerunError(
            f"The checkpoint samples with {cutoffs[0]}, which Forerun lacks; pass temperature=0, "
            "or take that field out of a copy's generation config."
        )
    values["processor_config"] = _processor_config(values.get("processor_config"), given)
    sampling = {field.name: values.pop(field.name) for field in fields(Sampling)}
    return Options(sampling=Sampling(**sampling), **values)
