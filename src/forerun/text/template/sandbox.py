"""Jinja's sandbox, in which every loop and operation pays from a budget before it runs."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from forerun.text.template.budget import Budget, growth, length, require_bits

# Unset while a template compiles, so Jinja's folding of constants fails and leaves them to the rendering.
_BUDGET: ContextVar[Budget] = ContextVar("budget")

_CONSTANT_TIME = {
    *("count", "length", "first", "last", "d", "default", "defined", "undefined", "none", "boolean", "true"),
    *("false", "integer", "number", "string", "mapping", "sequence", "iterable", "callable", "sameas"),
}
# These pass a list's items on without looking into them.
_SHALLOW = {"items", "list", "reverse", "map", "select", "reject", "selectattr", "rejectattr"}
_NODES_PER_STEP = 64  # A loop's body may be long, but little of it runs for any one item.


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, extensions: Iterable[type[Extension]]) -> None:
        super().__init__(extensions=list(extensions), lstrip_blocks=True, trim_blocks=True, optimized=False)
        del self.globals["lipsum"]
        self.filters["tojson"] = _tojson
        self.filters = {
            n: f if n in _CONSTANT_TIME - {"string"} else _paid(n, f) for n, f in self.filters.items()
        }
        self.tests = {n: f if n in _CONSTANT_TIME else _paid(n, f) for n, f in self.tests.items()}
        # No template can spell these names.
        self.filters |= {
            "pay steps": lambda steps: _BUDGET.get().spend(steps),
            "pay read": lambda value: _BUDGET.get().read(value),
            "pay search": lambda value: value if isinstance(value, dict) else _BUDGET.get().read(value),
            "pay made": lambda value: _BUDGET.get().made(value),
        }

    def compiled(self, source: str) -> Template:
        tree = _Payments().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        return _BUDGET.get().joined(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.reserve(max(0, count) * length(repeated) if isinstance(count, int) else 0)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            require_bits((left.bit_length() - 1) * right)
        elif operator != "+" and not isinstance(left, int):
            budget.reserve(budget.size([left, right]) + growth(budget, operator, left, [right]))
        return budget.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        if isinstance(function, Macro) or function is Namespace:
            budget.reserve(length(args) + length(kwargs) + sum(map(length, args)) * (function is Namespace))
            return super().call(context, function, *args, **kwargs)
        args = tuple(map(_listed, args))
        subject, name = getattr(inspect.unwrap(function), "__self__", None), getattr(function, "__name__", "")
        # Jinja passes a loop's and a block's variables along.
        keywords = [each for key, each in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        arguments = [*args, *keywords]
        if isinstance(subject, dict):  # Only a key is looked into.
            subject, arguments = None, arguments[:1]
        elif name == "join" and args:
            subject, arguments = args[0], [subject]
        budget.read([subject, *arguments])
        budget.reserve(growth(budget, name, subject, arguments))
        result = super().call(context, function, *args, **kwargs)
        return result if name == "get" else budget.made(result)


def render(template: Template, variables: Mapping[str, Any]) -> str:
    token = _BUDGET.set(Budget(variables))
    try:
        return template.render(variables)
    finally:
        _BUDGET.reset(token)


def _listed(value: Any) -> Any:
    """An iterator has no size until it is a list. Listing a `loop` would use up its items."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


def _paid(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test. Jinja may pass it a context before its subject."""
    place = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def paid(*args: Any, **kwargs: Any) -> Any:
        budget, subject = _BUDGET.get(), args[place]
        # This order puts the `old` of `replace` first.
        arguments = [*args[place + 1 :], *(kwargs[key] for key in sorted(kwargs, reverse=True))]
        if name in _SHALLOW:
            budget.spend(len(subject) if isinstance(subject, Sized) else 0)
            budget.read(arguments)
        else:
            subject = _listed(subject)
            budget.reserve(size := budget.size([subject, *arguments] if arguments else subject))
            budget.reserve(growth(budget, "%" if name == "format" else name, subject, arguments))
            if name in ("sum", "striptags", "wordwrap", "urlize", "pprint"):  # Their time is quadratic.
                budget.spend(size * size >> 16)
        return budget.made(function(*args[:place], subject, *args[place + 1 :], **kwargs))

    return paid


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    # Each line repeats the indent once for each level.
    _BUDGET.get().reserve(64 * (abs(indent) if isinstance(indent, int) else length(indent)))
    return _BUDGET.get().joined(encoder.iterencode(value))


class _Payments(NodeTransformer):
    """Adds a payment to each construct for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                steps = 1 + sum(1 for _ in node.find_all(nodes.Node)) // _NODES_PER_STEP
                payment = _through("pay steps", nodes.Const(steps))
                node.body.insert(0, nodes.ExprStmt(payment))
                if isinstance(node, nodes.For) and node.test:
                    node.test = nodes.Or(payment, node.test)
            case nodes.Output():
                node.nodes = list(map(_read, node.nodes))
            case nodes.Concat():
                return _through("join", nodes.Tuple(node.nodes, "load"))
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())]):
                pass
            case nodes.Compare():
                node.expr = _read(node.expr)
                for each in node.ops:
                    each.expr = _through("pay search", each.expr) if "in" in each.op else _read(each.expr)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("pay made", node)
            case nodes.Getitem():
                node.arg = _read(node.arg)
            case nodes.Pair():
                node.key = _read(node.key)
        return node


def _read(node: nodes.Expr) -> nodes.Expr:
    return node if isinstance(node, nodes.Const | nodes.TemplateData) else _through("pay read", node)


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)
