"""The flags that several commands share."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Context, Option

from forerun.cli import terminal
from forerun.cli.values import biases, json_or_file, text_or_file
from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.loading.load import load_pairs
from forerun.settings.call import Settings, checked
from forerun.settings.load import LoadOptions
from forerun.tools.bench.prompts import BUILT_IN, Case, read_cases

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TIMING_DEFAULTS: Settings = {"max_tokens": 128, "temperature": 0.0, "seed": 1}


def _if_given(context: Context, value: bool) -> bool | None:
    """Some engines speculate only for a user who asks."""
    source = context.get_parameter_source("speculate")
    return None if source is None or source.name == "DEFAULT" else value


def _flag(panel: str) -> Callable[..., Any]:
    return lambda text, *names, **more: Option(*names, help=text, rich_help_panel=panel, **more)


_model, _sampling, _speculation = _flag("Model"), _flag("Sampling"), _flag("Speculation")
_structure = _flag("Structure")

ModelName = Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")]
AskedToSpeculate = Annotated[
    bool | None, _speculation("--no-speculate decodes plainly, and loads no drafter.", callback=_if_given)
]
Raw = Annotated[bool, Option("--raw", help="Continue the prompt, with no chat template.")]
Logprobs = Annotated[bool, Option("--logprobs", help="Put log-probabilities in the JSON.")]
TopLogprobs = Annotated[int | None, Option(help="The log-probabilities of this many best tokens too.")]


@dataclass(frozen=True)
class TargetFlags:
    model: Annotated[
        str, _model("A Hugging Face name, a folder, a GGUF file or NAME:Q4_K_M.", "--model", "-m")
    ] = DEFAULT_MODEL
    engine: Annotated[str, _model("auto, cpu, cuda (experimental) or transformers.")] = "auto"
    threads: Annotated[int | None, _model("By default, one for each physical performance core.")] = None
    context_length: Annotated[int | None, _model("By default, the model's own.")] = None
    revision: Annotated[str | None, _model("A branch, tag or commit.")] = None
    quantize: Annotated[str | None, _model("int8 or int4. This changes the model's replies.")] = None
    trust_remote_code: Annotated[
        bool, _model("Run code that a checkpoint brings.", "--trust-remote-code")
    ] = False
    cache_gb: Annotated[float | None, _model("The most memory for all requests' caches.")] = None

    def load_each(self, drafts: Sequence[str]) -> list[Frontend]:
        own = {field.name: getattr(self, field.name) for field in fields(TargetFlags)}
        with terminal.loading() as progress:
            return [Frontend(pair) for pair in load_pairs(LoadOptions(**own), drafts, progress)]


@dataclass(frozen=True)
class ModelFlags(TargetFlags):
    draft: Annotated[
        str, _speculation("auto, lookup, quantized, bigram:FILE, unigram:FILE, or a small model.")
    ] = "auto"

    def load(self, *, speculate: bool | None = None) -> Frontend:
        return self.load_each(["lookup" if speculate is False else self.draft])[0]


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int | None, _sampling("The most tokens in a reply.")] = None
    min_tokens: Annotated[int | None, _sampling("A reply does not end before so many tokens.")] = None
    temperature: Annotated[float | None, _sampling("0 is greedy. By default, the model's own.")] = None
    top_k: Annotated[int | None, _sampling("Sample among the k best tokens.")] = None
    top_p: Annotated[float | None, _sampling("Sample among the best tokens that hold this mass.")] = None
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the best one's chance.")] = None
    typical_p: Annotated[float | None, _sampling("Sample among typical tokens that hold this mass.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1, hold back tokens already seen.")] = None
    presence_penalty: Annotated[float | None, _sampling("Taken off each token that the reply has.")] = None
    frequency_penalty: Annotated[float | None, _sampling("Taken off a token for each use of it.")] = None
    logit_bias: Annotated[list[str] | None, _sampling("ID=BIAS. May be repeated.")] = None
    stop: Annotated[list[str] | None, _sampling("End the reply before this text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, _sampling("End the reply at this id. May be repeated.")] = (
        None
    )
    seed: Annotated[int | None, _sampling("The same seed gives the same reply.")] = None
    chat_template_kwargs: Annotated[
        str | None, _model("The template's variables: JSON, or a file of it.")
    ] = None

    def settings(self, **more: object) -> Settings:
        """Checked now, so that a mistake does not wait for the model to load."""
        read = {
            "logit_bias": biases(self.logit_bias or ()),
            "chat_template_kwargs": json_or_file("--chat-template-kwargs", self.chat_template_kwargs),
        }
        return cast(Settings, checked(asdict(self) | read | more, vocab_size=2**24))


@dataclass(frozen=True)
class SettingFlags(SamplingFlags):
    rule: Annotated[str | None, _speculation("coupled (the default), or the paper's rejection.")] = None
    draft_tokens: Annotated[int | None, _speculation("A fixed chain of this many guesses.")] = None
    prediction: Annotated[str | None, _speculation("Text that the reply will resemble, or a file of it.")] = (
        None
    )
    lenience: Annotated[float | None, _speculation("Below 1, rejection accepts more, and is not exact.")] = (
        None
    )
    include_stop_str_in_output: Annotated[
        bool | None, _sampling("Keep the stop string in the text.", "--include-stop-str-in-output")
    ] = None
    ignore_eos: Annotated[bool | None, _sampling("Go on past end tokens.", "--ignore-eos")] = None
    skip_special_tokens: Annotated[bool | None, _sampling("By default, the text leaves them out.")] = None
    num_beams: Annotated[int | None, _sampling("Search with so many beams.")] = None
    schema: Annotated[str | None, _structure("A JSON Schema for the answer: JSON, or a file of it.")] = None
    tools: Annotated[str | None, _structure("A list of OpenAI's tools: JSON, or a file of it.")] = None
    tool_choice: Annotated[str | None, _structure("auto (the default), none, required or a tool's name.")] = (
        None
    )
    parallel_tool_calls: Annotated[bool | None, _structure("Whether a reply may have several calls.")] = None
    thinking: Annotated[bool | None, _structure("The chat template's switch for thinking.")] = None
    reasoning_effort: Annotated[str | None, _structure("none, minimal, low, medium, high, xhigh or max.")] = (
        None
    )

    def settings(self, **more: object) -> Settings:
        values = {
            "schema": json_or_file("--schema", self.schema),
            "tools": json_or_file("--tools", self.tools),
            "prediction": text_or_file("--prediction", self.prediction),
        }
        if self.tool_choice not in (None, "auto", "none", "required"):
            values["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        return super().settings(**values | more)


@dataclass(frozen=True)
class PromptFlags:
    prompts: Annotated[Path | None, Option(help='A JSONL file of {"prompt": ..., "task": ...}.')] = None
    limit: Annotated[int | None, Option(min=1, help="Take only the first so many prompts.")] = None

    def cases(self) -> list[Case]:
        return read_cases(self.prompts or BUILT_IN, self.limit)


@dataclass(frozen=True)
class ReplyFlags:
    system: Annotated[str | None, Option(help="A system message.")] = None
    speculate: AskedToSpeculate = True
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour guessed and supplied tokens.")] = False
    as_json: Annotated[bool, Option("--json", help="Print the whole reply as JSON.")] = False
    logprobs: Logprobs = False
    top_logprobs: TopLogprobs = None

    def settings(self) -> dict[str, object]:
        if (self.logprobs or self.top_logprobs) and not self.as_json:
            raise ForerunError("Log-probabilities are printed only in JSON; add --json.")
        return {"speculate": self.speculate, "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}

    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]
