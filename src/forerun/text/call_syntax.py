"""What stands between a tool call's markers: a response template's content parsers and its transform."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import regex

from forerun.text.tag_values import typed

Args = Mapping[str, Any]

_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")
_STRING = r'"(?:[^"\\]|\\.)*"'


@dataclass(frozen=True)
class CallSyntax:
    """The defaults are those of the Hermes format."""

    parser: str = "json"
    args: Args = field(default_factory=dict)
    transform: Any = "{content}"
    each: bool = False  # the content is a list, and the transform applies to its items

    @classmethod
    def read(cls, spec: Args) -> Self:
        if (parser := spec.get("content", "text")) not in _PARSERS:
            raise ValueError(f"the content parser {parser!r} is unknown")
        transform = spec.get("transform") or "{content}"
        return cls(
            parser, spec.get("content_args", {}), _function(transform), bool(spec.get("transform_each"))
        )

    @property
    def keys(self) -> tuple[str, ...] | None:
        """Of the name and the arguments, where a call may be JSON; none if its marker holds the name."""
        if self.parser != "json":
            return None
        match self.transform:
            case "{content}":
                return "name", "arguments"
            case {"name": "{name}", "arguments": "{content}"}:
                return ()
            case {"name": str(name), "arguments": str(arguments)}:
                key = r"\{(\w+)\}" if self.each else r"\{content\.(\w+)\}"
                if both := re.fullmatch(key * 2, name + arguments):
                    return both.groups()
        return None

    def head(self, *, first: bool) -> re.Pattern[str] | None:
        """Matches up to a call's arguments, where these can be passed on as they come.

        The `first` call's starts at the marker, and a later one's where the arguments before it end.
        """
        if self.keys is None or self.args.get("unquoted_keys") or self.args.get("string_delims"):
            return None
        if not self.keys:
            return re.compile(r"\s*(?=\{)") if first else None
        if not first and not self.each:
            return None
        name, arguments = self.keys
        lead = (r"\s*\[" if first else r"[^{}]*\}\s*,") if self.each else ""
        return re.compile(
            rf'{lead}\s*\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
            rf'"{name}"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"{arguments}"\s*:\s*(?=\{{)'
        )

    def calls(self, body: str, captures: Args, schemas: Mapping[str, Args]) -> list[tuple[str, str]]:
        """The names, with the arguments as JSON. None at all if the model wrote something else."""
        with suppress(ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError):
            content = _PARSERS[self.parser](body, self.args)
            scopes = content if self.each else [{"content": content}]
            found = [_filled(self.transform, {**captures, **scope}) for scope in scopes]
            calls = [call for each in found for call in (each if isinstance(each, list) else [each])]
            return [self._call(_function(call), schemas) for call in calls]
        return []

    def _call(self, call: Args, schemas: Mapping[str, Args]) -> tuple[str, str]:
        name, arguments = call["name"].strip(), call.get("arguments", call.get("parameters")) or {}
        if self.parser in ("xml-inline", "kv-lines") and "value_parser_by" not in self.args:
            arguments = {key: typed(value, key, schemas.get(name, {})) for key, value in arguments.items()}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        (name + text).encode()  # JSON can spell a lone surrogate, which no client could be sent.
        return name, text


def _function(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, Mapping) else call


def _filled(shape: Any, scope: Args) -> Any:
    if isinstance(shape, Mapping):
        return {key: _filled(value, scope) for key, value in shape.items()}
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    for key in path[1].split("."):
        scope = scope[key]
    return scope


def _text(text: str, args: Args) -> str:
    return text.strip() if args.get("strip", True) else text


def _json(text: str, args: Args) -> Any:
    """A dialect may leave keys bare, or have its own quotes."""
    quotes = [f"{re.escape(start)}(.*?){re.escape(end)}" for start, end in args.get("string_delims", ())]
    bare_key = [r"(?<=[{,])\s*([\w$@.-]+)(?=\s*:)"] if args.get("unquoted_keys") else []

    def standard(match: re.Match[str]) -> str:
        return json.dumps(match[match.lastindex]) if match.lastindex else match[0]

    try:
        return json.loads(re.sub("|".join([*quotes, _STRING, *bare_key]), standard, text, flags=re.DOTALL))
    except ValueError:
        if args.get("allow_non_json"):
            return _text(text, args)
        raise


def _value(text: str, parser: Args | None) -> Any:
    return _PARSERS[parser.get("name", "text")](text, parser.get("args", {})) if parser else text


def _tags(text: str, args: Args) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for tag in regex.finditer(args["tag_pattern"], text, regex.DOTALL):
        parser = args.get("value_parser")
        if by := args.get("value_parser_by"):
            parser = by["parsers"].get(tag[by["group"]], parser)
        found.setdefault(tag["key"], []).append(_value(tag["value"], parser))
    merge = args.get("merge_duplicates")
    return {key: values if merge and values[1:] else values[-1] for key, values in found.items()}


def _lines(text: str, args: Args) -> dict[str, Any]:
    lines = (line.partition(args.get("kv_sep", ":")) for line in text.split(args.get("line_sep", "\n")))
    parser = args.get("value_parser")
    return {_text(key, args): _value(_text(value, args), parser) for key, sign, value in lines if sign}


def _python(text: str, args: Args) -> Iterator[Args]:
    """`[name(key=value), ...]`. It is only parsed, and never run."""
    listed: Any = ast.parse(text.strip(), mode="eval").body
    for call in listed.elts:
        if call.args:
            raise ValueError("an argument has no name")
        values = {each.arg: ast.literal_eval(_JsonWords().visit(each.value)) for each in call.keywords}
        yield {"name": ast.unparse(call.func).replace(" ", ""), "arguments": values}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


_PARSERS: dict[str, Callable[[str, Args], Any]] = {
    "text": _text,
    "int": lambda text, args: int(text),
    "float": lambda text, args: float(text),
    "bool": lambda text, args: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, args: list(_python(text, args)),
}
