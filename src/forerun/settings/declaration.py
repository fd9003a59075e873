"""How a setting is declared. Its check, its flag and its request fields all follow from this."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from forerun.errors import must_be
from forerun.settings.checks import ANY_VOCABULARY, real_number, whole_number

# Where a field can stand: in the body of either route, in a batch's line, or in a generation config.
Place: TypeAlias = Literal["chat", "completions", "line", "checkpoint"]

CHATS: Set[Place] = frozenset({"chat", "line"})
REQUESTS: Set[Place] = CHATS | {"completions"}
ANYWHERE: Set[Place] = REQUESTS | {"checkpoint"}
EMPTY: tuple[object, ...] = (0, "", [], {})  # 0 equals False
COMMANDS = frozenset({"generate", "chat", "serve", "batch", "bench", "analyze"})

_EXPECTED = {bool: "True or False", str: "a string", Mapping: "a mapping"}


@dataclass(frozen=True, eq=False)
class Setting:
    """The metadata in `Annotated[type, Setting(...)]`. Without `check`, the type and the range decide."""

    help: str
    low: float = 0
    high: float = math.inf
    above: bool = False  # `low` itself is out of range
    default: object = None
    check: Callable[[str, Any, int], object] | None = None  # takes the name, the value and the vocab size
    kind: Any = None  # the annotated type without None, which `declared` fills in
    # Its flag.
    commands: Set[str] = COMMANDS
    section: str = "Options"  # of --help
    form: str | None = None  # of a value that is no plain number or text: a key of the CLI's readers
    shows_default: bool = False
    # Its fields.
    has_field: bool = True  # without one, its name is free for a data set's column or a gateway's metadata
    places: Set[Place] = REQUESTS
    off: tuple[object, ...] = EMPTY  # values that ask for nothing, and so pass in other places too
    aliases: str = ""  # other servers' names, with spaces between them
    config_name: str | None = None  # transformers' name, if it is another

    def checked(self, name: str, value: object, vocab_size: int = ANY_VOCABULARY) -> Any:
        """An error calls the value `name`, which may be an alias."""
        if self.check is not None:
            return self.check(name, value, vocab_size)
        if self.kind is int:
            return whole_number(name, value, self.low, self.high)
        if self.kind is float:
            return real_number(name, value, self.low, self.high, above=self.above)
        if words := self.choices:
            if not isinstance(value, str) or value not in words:
                raise must_be(name, value, f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}")
        elif not isinstance(value, kind := get_origin(self.kind) or self.kind):
            raise must_be(name, value, _EXPECTED[kind])
        return value

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


def declared(holder: type) -> dict[str, Setting]:
    """The settings among a class's annotations, in order. A dataclass gives the defaults itself."""
    found = {}
    for name, hint in get_type_hints(holder, include_extras=True).items():
        match get_args(hint):
            case kind, Setting() as setting:
                kind = get_args(kind)[0] if NoneType in get_args(kind) else kind
                found[name] = replace(setting, kind=kind, default=getattr(holder, name, setting.default))
    return found
