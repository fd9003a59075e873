"""What one rendering of a template may spend. It is counted in steps, so that no clock decides a refusal."""

import re
import string
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from jinja2.utils import Namespace

from forerun.errors import ForerunError

T = TypeVar("T")

# A size is a number of characters, where an item of a list or a mapping counts as this many.
_ITEM = 32
_STEP = 256  # the size that takes about as long to copy as one operation of a template
_LARGEST_INPUT = 1 << 28
_MAX_BITS = 1 << 14


class Budget:
    """It grows with the input, since real templates may scan or copy the whole chat for each message."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = _size(variables, _LARGEST_INPUT)
        self._allowed = 300_000 + given + min(len(variables["messages"]) * given // 16, 30_000_000)
        self._largest = 4_000_000 + 8 * given
        self._steps = self._held_size = 0
        self._held: list[Any] = []  # the large values that the template has made, and may still refer to

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._allowed:
            _refuse(f"takes over {self._allowed:,} steps")

    def reserve(self, size: int) -> None:
        """Pays for reading or making a value of this size."""
        if size > self._largest:
            _refuse(f"makes a value of over {self._largest:,} characters")
        self.spend(1 + size // _STEP)

    def read(self, value: T) -> T:
        """Pays for printing, comparing or hashing it, which visits a shared part once for each use."""
        self.reserve(self.size(value))
        return value

    def size(self, value: object) -> int:
        return len(value) if isinstance(value, str) else _size(value, self._largest)

    def made(self, value: Any) -> Any:
        """Pays for a result, whose parts are already paid for."""
        if isinstance(value, int):
            require_bits(value.bit_length())
        elif isinstance(value, Iterator):
            return self._counted(value)
        self.reserve(size := length(value))
        if size > _STEP:
            self._held.append(value)
            self._held_size += size
            if self._held_size > 8 * self._largest:
                self._drop_garbage()
        return value

    def joined(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > self._largest:
                _refuse(f"writes over {self._largest:,} characters")
        text: str = self.made("".join(kept))
        return text

    def _counted(self, items: Iterator[T]) -> Iterator[T]:
        for item in items:
            self.spend(1)
            yield item

    def _drop_garbage(self) -> None:
        """A value that only this list refers to has as few references as a new object."""
        values = [object(), *{id(value): value for value in self._held}.values()]
        self._held.clear()
        counts = list(map(sys.getrefcount, values))
        self._held = [value for value, count in zip(values, counts, strict=True) if count > counts[0]]
        self._held_size = sum(map(length, self._held))
        if self._held_size > 4 * self._largest:
            _refuse(f"holds over {4 * self._largest:,} characters at once")


def length(value: object) -> int:
    """The size, less that of any parts."""
    if isinstance(value, str | bytes):
        return len(value)
    return _ITEM * len(value) if isinstance(value, list | tuple | dict | set) else 0


def require_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        _refuse(f"makes a number of over {_MAX_BITS:,} bits")


def growth(budget: Budget, name: str, subject: Any, arguments: list[Any]) -> int:
    """A bound on the size or the work of a filter or a method that can multiply what it is given."""
    if name in _FIELD_SPECS and isinstance(subject, str | bytes):
        specs = _FIELD_SPECS[name](subject if isinstance(subject, str) else subject.decode("latin-1"))
        if any("{" in spec or "*" in spec for spec in specs):
            _refuse("takes a field's width from a value")
        # Each field may print all arguments, padded to its width.
        padding = sum(int(width[:20]) for width in re.findall(r"\d+", " ".join(specs)))
        return len(specs) * budget.size(arguments) + padding
    if name in _SEARCHES:  # Their numbers are positions and counts, and no widths.
        return length(subject) // _STEP * max(map(budget.size, arguments), default=0)
    if (places := _PLACES.get(name)) is None or not arguments:
        return 0
    widths = (abs(each) if isinstance(each, int) else budget.size(each) for each in arguments)
    if name == "replace":  # Its number is a count, and no width.
        widths = (budget.size(each) for each in arguments[1:])
    return places(subject, arguments[0]) * max(widths, default=0)


def _occurrences(text: Any, part: Any) -> int:
    return text.count(part) if type(text) is type(part) is bytes else str(text).count(str(part))


def _format_specs(text: str) -> list[str]:
    """A leading star only pads the field."""
    return [spec.removeprefix("*") for _, _, spec, _ in string.Formatter().parse(text) if spec is not None]


def _percent_specs(text: str) -> list[str]:
    """A field's key may nest parentheses, so in a text that has keys, a spec may follow any of them."""
    text = text.replace("%%", "")
    lead = "[%)]" if "%(" in text else "%"
    return re.findall(rf"(?<={lead})[-+ #.\d*]*", text)


# These may compare their argument with each place in their subject.
_SEARCHES = ("rfind", "rindex", "rsplit", "rpartition", "strip", "lstrip", "rstrip", "trim")
# At how many places in its subject an operation may insert its largest argument.
_PLACES: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), lambda subject, first: 1),
    **dict.fromkeys(("round", "batch"), lambda subject, first: 1024),
    **dict.fromkeys(("translate", "wordwrap", "urlize"), lambda subject, first: len(str(subject))),
    "replace": _occurrences,
    "expandtabs": lambda subject, first: len(subject.split(b"\t" if isinstance(subject, bytes) else "\t")),
    "indent": lambda subject, first: len(str(subject).splitlines()),
    "join": lambda subject, first: len(subject) if isinstance(subject, Collection) else 0,
}
_FIELD_SPECS: dict[str, Callable[[str], list[str]]] = {
    **dict.fromkeys(("format", "format_map"), _format_specs),
    # These tests apply `%` to whatever they get.
    **dict.fromkeys(("%", "odd", "even", "divisibleby"), _percent_specs),
}


def _size(value: object, most: int) -> int:
    """It stops counting once it has passed `most`."""
    size, pending = 0, [value]
    while pending and size <= most:
        if isinstance(each := pending.pop(), str | bytes):
            size += len(each)
        elif isinstance(each, int):
            size += each.bit_length() // 3
        elif isinstance(each, Namespace):
            pending.append(each._Namespace__attrs)  # which it prints
            size += _ITEM
        elif isinstance(each, Collection) and getattr(each, "shape", None) != ():
            parts = [*each, *each.values()] if isinstance(each, Mapping) else each
            pending += parts
            size += _ITEM * len(parts)
        elif isinstance(owner := getattr(each, "__self__", None), str):  # A method may print its text.
            size += len(owner)
    return size


def _refuse(what: str) -> NoReturn:
    raise ForerunError(
        f"The chat template {what} on these messages. "
        "Repair the template, change its variables, or pass a string with raw=True."
    )
