"""Calls as a model of each format writes them, and the slips that it makes."""

import json
from dataclasses import dataclass

from support.formats import FORMATS

from forerun.text.parsing.model_format import response_format
from forerun.text.template.chat_template import ChatTemplate

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
GEMMA_JSON = {
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    "transform": NAMED,
}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def keyed(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def bare(value):
    return dumps(value) if isinstance(value, dict | list) else str(value)


def qwen(name, arguments):
    tags = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else "None" if value is None else dumps(value)


def gemma(name, arguments):
    return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"


def python(name, arguments, spell=repr):
    return f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"


def short_tags(name, arguments):
    return f"<run {name}>" + "".join(f"<{key}>{bare(v)}</>" for key, v in arguments.items()) + "</run>"


def own(**tool_calls):
    thinking = {"open": "<think>", "close": "</think>"}
    return {"start_anchor": "<assistant>", "fields": {"thinking": thinking, "tool_calls": tool_calls}}


@dataclass(frozen=True)
class Writer:
    one: object  # writes a call from its name and arguments
    around: tuple[str, str, str] = ("", "\n", "")  # before, between and after the calls
    family: str = "hermes"
    template: dict | None = None

    @property
    def form(self):
        return response_format(self.template, ChatTemplate({"default": FORMATS[self.family].template}, {}))

    def write(self, calls):
        return self.around[0] + self.around[1].join(self.one(*call) for call in calls) + self.around[2]


WRITERS = {
    "hermes": Writer(lambda *call: f"<tool_call>\n{keyed(*call)}\n</tool_call>"),
    "hermes, name last": Writer(lambda f, a: f"<tool_call>{dumps({'arguments': a, 'name': f})}</tool_call>"),
    "llama": Writer(lambda *call: keyed(*call, "parameters"), family="llama"),
    "mistral's list": Writer(keyed, ("[TOOL_CALLS][", ", ", "]"), "mistral's list"),
    "mistral's names": Writer(lambda f, a: f"[TOOL_CALLS]{f}[ARGS]{dumps(a)}", ("",) * 3, "mistral's names"),
    "qwen's tags": Writer(qwen, family="qwen's tags"),
    "gemma 4": Writer(gemma, ("",) * 3, "gemma 4"),
    "lfm2": Writer(
        lambda *call: python(*call, dumps), ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"), "lfm2"
    ),
    "a template with qwen's tags": Writer(
        qwen,
        template=own(
            open_pattern=r"<tool_call>\s*<function=(?P<name>[^>]+)>",
            close_pattern=r"</function>\s*</tool_call>",
            content="xml-inline",
            content_args={"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"},
            transform=NAMED,
        ),
    ),
    "a template with gemma's calls": Writer(
        gemma,
        ("",) * 3,
        "gemma 4",
        own(
            open_pattern=r"<\|tool_call>call:(?P<name>\w+)",
            close="<tool_call|>",
            **GEMMA_JSON,
        ),
    ),
    "a template with other tags": Writer(
        short_tags,
        template=own(
            open_pattern=r"<run (?P<name>\w+)>",
            close="</run>",
            content="xml-inline",
            content_args={"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
            transform=NAMED,
        ),
    ),
    "a template with python": Writer(
        python,
        ("<py>[", ", ", "]</py>"),
        template=own(
            open="<py>",
            close="</py>",
            content="python-call-list",
            transform_each=True,
            transform={"name": "{name}", "arguments": "{arguments}"},
        ),
    ),
}
