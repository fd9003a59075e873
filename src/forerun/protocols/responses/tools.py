"""This API's tools as a chat's functions, and their calls on the way back."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.protocols.bodies import Body, Json, optional, required
from forerun.settings.schemas import MAX_TOOLS, function_of
from forerun.text.chat.messages import as_json

_MAX_NAMESPACE = 256  # characters, which each of its tools repeats
_DEFAULT_NAMESPACE = "functions"
_OWN_KINDS = ("function", "custom", "namespace")


@dataclass(frozen=True)
class Callee:
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @staticmethod
    def of(named: Body) -> "Callee":
        """`named` is a tool, a choice of one or a call."""
        name, namespace = required(named, "name", str), optional(named, "namespace", str)
        if len(namespace or "") > _MAX_NAMESPACE:
            raise ForerunError(f"A namespace's name has over {_MAX_NAMESPACE} characters; shorten it.")
        return Callee(name, namespace, named.get("type") in ("custom", "custom_tool_call"))

    @property
    def function(self) -> str:
        """Its name for the model, which knows no namespaces."""
        return self.name if self.namespace in (None, _DEFAULT_NAMESPACE) else f"{self.namespace}__{self.name}"


class Tools:
    def __init__(self) -> None:
        self.functions: dict[Callee, Json] = {}  # in a chat's form
        self.left_out: set[str] = set()  # types of tools
        self._callees: dict[str, Callee] = {}

    def add(self, given: Sequence[Any], namespace: str | None = None, preface: str = "") -> list[Json]:
        """Returns those that the model gets, as a response repeats them. A later list may redefine one."""
        offered: list[Json] = []
        listed = set()
        for tool in given:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                    described = optional(tool, "description", str) or ""
                    offered.append({**tool, "tools": self.add(members, name, described)})
                case {"type": "function" | "custom", "allowed_callers": ["programmatic"]}:
                    self.left_out.add("programmatic_tool_calling")
                case {"type": "function" | "custom", "name": str()}:
                    callee = Callee.of({**tool, "namespace": namespace})
                    if callee in listed:
                        raise ForerunError(f"Two tools are called {callee.name!r:.60}; rename one.")
                    if len(self.functions) == MAX_TOOLS and callee not in self.functions:
                        raise ForerunError(f"There are over {MAX_TOOLS} tools; pass fewer.")
                    listed.add(callee)
                    self._callees[callee.function] = callee
                    self.functions[callee] = _function(callee, tool, preface)
                    offered.append(
                        {**tool} if callee.is_custom else {**tool, "strict": bool(tool.get("strict"))}
                    )
                    preface = ""  # the model reads it once
                case {"type": str(kind)} if kind not in _OWN_KINDS:
                    self.left_out.add(kind)
                case _:
                    raise must_be("Each tool", tool, "an object with a type, and its name beside that")
        return offered

    def callee(self, function: str) -> Callee:
        """The model may call a tool that does not exist."""
        return self._callees.get(function) or Callee(function)


def chat_tool_choice(choice: Any) -> object:
    match choice:
        case None | str():
            return choice
        case {"type": "function" | "custom", "name": str()}:
            return _chosen(choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = [*map(_chosen, filter(_is_own, tools))]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
    raise must_be("tool_choice", choice, "a word, allowed_tools, or a function or custom tool by its name")


def custom_arguments(text: str) -> str:
    return as_json({"input": text})


def custom_input(arguments: str) -> str:
    """Empty if the call was cut off, since a client would run the part that there is."""
    with suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case {"input": str(text)}:
                return text
    return ""


def _is_own(tool: object) -> bool:
    """Whether an allowed tool is the client's, and no built-in one."""
    match tool:
        case {"type": str(kind)}:
            return kind in _OWN_KINDS
    raise must_be("An allowed tool", tool, "an object with a type")


def _chosen(tool: Body) -> Json:
    return function_of(Callee.of(tool).function)


def _function(callee: Callee, tool: Body, preface: str) -> Json:
    description = optional(tool, "description", str)
    return function_of(
        callee.function,
        description=f"{preface}\n\n{description or ''}".strip() if preface else description,
        parameters=_custom_parameters(tool) if callee.is_custom else optional(tool, "parameters", dict),
        # Left out, it means "where the server can". Enforcing nothing then gives a chat's tokens.
        strict=callee.is_custom or optional(tool, "strict", bool),
    )


def _custom_parameters(tool: Body) -> Json:
    match tool.get("format"):
        case None | {"type": "text"}:
            form = {}
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            form = {"pattern": f"^(?:{pattern})$"}
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            form = {"description": f"Text that follows this Lark grammar:\n{grammar}"}
        case other:
            raise must_be("A custom tool's format", other, "text, or a grammar in lark or regex")
    return {"type": "object", "properties": {"input": {"type": "string", **form}}, "required": ["input"]}
