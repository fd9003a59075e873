"""The names of columns: as a template spells them, and as a record does."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence

from forerun.errors import ForerunError

_LISTED = 40


def folded(name: str) -> str:
    """Without what a header's typist does not see or mean: case, spare spaces and how an accent is stored."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def matches(name: str, columns: Iterable[str]) -> list[str]:
    """The columns of this very name, or else those that fold to it."""
    plain = folded(name)
    alike = [column for column in columns if folded(column) == plain]
    return [column for column in alike if column == name] or alike


def find_column(name: str, columns: Collection[str], place: object) -> str:
    """`place` is what has the columns, and starts the error's sentence."""
    match matches(name, columns):
        case [column]:
            return column
        case []:
            raise no_column(name, columns, place)
    raise ForerunError(f"{place} has several columns called {name!r:.60}; rename all but one.")


def no_column(name: str, columns: Collection[str], place: object) -> ForerunError:
    way_out = "name one of those in --prompt-template, as {NAME}"
    return ForerunError(
        f"{place} has no column {name!r:.60}, but has {listed(columns) or 'none'}; {way_out}."
    )


def listed(columns: Iterable[str]) -> str:
    named = [f"{column!r:.60}" for column in columns if column]
    return ", ".join(named[:_LISTED]) + f" and {len(named) - _LISTED} more" * (len(named) > _LISTED)


def distinct(names: Sequence[str]) -> list[str]:
    """The keys of a row. A column with no name, or with an earlier one's, gets its number."""
    keys: dict[str, None] = {}
    taken = set(names)
    for number, name in enumerate(names, 1):
        if not name or name in keys:
            name = f"{name} (column {number})" if name else f"column {number}"
            while name in taken:
                name += "_"
        keys[name] = None
    return list(keys)
