"""`tools` and `tool_choice`, as a chat's."""

import json

from forerun.errors import ForerunError, must_be
from forerun.protocols.bodies import Body, Json, optional, require_only, required
from forerun.protocols.left_out import report_built_in_tools
from forerun.settings.schemas import function_of

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Tools:
    def __init__(self, body: Body) -> None:
        self._defined: dict[str, Json] = {}
        # A tool that is loaded later comes last, so that the others stay cached.
        self._offered: dict[str, None] = {}
        self._lacking = ["mcp_servers"] if optional(body, "mcp_servers", list) else []
        given = optional(body, "tools", list) or []
        names = [self._define(tool, f"tools[{index}]") for index, tool in enumerate(given)]
        if len(self._defined) < sum(name is not None for name in names):
            raise ForerunError("Two tools have the same name; rename one.")
        # Without Anthropic's search for tools, nothing else would load the deferred ones.
        loads_all = any(kind.startswith("tool_search_tool") for kind in self._lacking)
        for name, tool in zip(names, given, strict=True):
            if name is not None and (loads_all or not optional(tool, "defer_loading", bool)):
                self._offered[name] = None

    def change(self, tool: Body, *, on: bool) -> None:
        """Loads or withdraws the tool that a block defines or refers to."""
        if tool.get("type") == "tool_definition":
            name = self._define(tool.get("definition"), "A tool_definition")
        else:
            name = optional(tool, "name", str) if tool.get("type") == "tool_reference" else None
        if name is not None and name in self._defined:
            if on:
                self._offered[name] = None
            else:
                self._offered.pop(name, None)

    def fields(self, choice: Body | None) -> Json:
        """Those of a chat."""
        fields: Json = {}
        if choice is not None:
            require_only(choice, "tool_choice", "type", "name", "disable_parallel_tool_use")
            if optional(choice, "disable_parallel_tool_use", bool):
                fields["parallel_tool_calls"] = False
            match choice:
                case {"type": "tool", "name": str(name)}:
                    self.change({"type": "tool_reference", "name": name}, on=True)
                    fields["tool_choice"] = function_of(name)
                case {"type": str(kind)} if kind in _CHOICES and choice.get("name") is None:
                    fields["tool_choice"] = _CHOICES[kind]
                case _:
                    raise must_be(
                        "tool_choice", choice, "of type 'auto', 'any', 'none', or 'tool' with a name"
                    )
        report_built_in_tools(self._lacking)
        return fields | ({"tools": [self._defined[name] for name in self._offered]} if self._offered else {})

    def _define(self, tool: object, place: str) -> str | None:
        """Its name, unless it is one of those that Anthropic defines or runs."""
        if not isinstance(tool, dict) or tool.get("type") == "function":
            raise must_be(place, tool, "an object with a name and an input_schema")
        if (kind := optional(tool, "type", str)) not in (None, "custom"):
            self._lacking.append(kind)
            return None
        name = required(tool, "name", str)
        if "direct" not in (optional(tool, "allowed_callers", list) or ["direct"]):
            self._lacking.append("programmatic_tool_calling")
            return None
        description = optional(tool, "description", str)
        if examples := optional(tool, "input_examples", list):
            lines = (f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in examples)
            description = "\n".join(filter(None, [description, *lines]))
        parameters, strict = required(tool, "input_schema", dict), optional(tool, "strict", bool)
        self._defined[name] = function_of(name, description=description, parameters=parameters, strict=strict)
        return name
