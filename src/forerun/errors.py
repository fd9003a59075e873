"""The one exception that users catch, and the words that its messages share."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any


class ForerunError(Exception):
    """The base of every error that a user can cause.

    Its message is one line that names the cause and the way out.
    """


class UnsupportedError(ForerunError):
    """This engine does not know the model. Another engine may, so the message names no way out."""


class HeadError(ForerunError):
    """What was looked up as a model is a draft head."""


class DamagedError(ForerunError):
    """A checkpoint's file cannot be parsed, as when it is cut off."""

    def __init__(self, message: str, path: Path = Path()) -> None:
        super().__init__(message)
        self.path = path


class AdapterError(ForerunError):
    """What was looked up as a model is an adapter."""


class EngineError(ForerunError):
    """The machine or the weights have failed a sound request."""


class ContextError(ForerunError):
    """A prompt is longer than the model's context."""


def one_line(error: Exception) -> str:
    """Another library's error as words that fit in a ForerunError."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


class _Brief(reprlib.Repr):
    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """reprlib would sort every key."""
        return super().repr_dict(dict(islice(x.items(), self.maxdict + 1)), level)


def brief(value: object, width: int = 60) -> str:
    """The start of a value's repr. The whole repr of a large body would hold the GIL for seconds."""
    writer = _Brief()
    writer.maxstring = writer.maxother = 3 * width  # so that its cut in the middle lies past ours
    return writer.repr(value)[:width]


def must_be(name: str, value: object, expected: str) -> ForerunError:
    return ForerunError(f"{name} is {brief(value)}, but must be {expected}.")


def unsupported(name: str, value: object, where: str = "", instead: str | None = None) -> ForerunError:
    way_out = f"send {instead} instead" if instead else "leave it out"
    return ForerunError(f"Forerun does not support {name:.60}={brief(value, 40)}{where}; {way_out}.")


def no_model(name: object, head: str) -> HeadError:
    return HeadError(
        f"{name} is a draft head ({head}), and no model; load the model that it was trained for, "
        "and pass the head as draft= or --draft."
    )


@contextmanager
def blaming(place: str | Callable[[], str | None]) -> Iterator[None]:
    """An error inside says which of several inputs caused it. A function names that one afterwards."""
    try:
        yield
    except Exception as error:
        if name := place() if callable(place) else place:
            if isinstance(error, ForerunError):
                error.args = (f"{name}: {error}",)
            else:
                error.add_note(f"It came from {name}.")
        raise


@contextmanager
def users_function(name: str, arguments: str) -> Iterator[None]:
    """Goes around a call of the user's own code."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error):.300}"
        raise ForerunError(f"{name} failed ({cause}); correct it. It gets {arguments}.") from error


@contextmanager
def needs_extra(extra: str, subject: str) -> Iterator[None]:
    """Goes around the imports of an extra's packages. `subject` starts the sentence, as in "A plot"."""
    try:
        yield
    except (ImportError, OSError) as error:  # the latter from a shared library that is missing
        raise ForerunError(
            f'{subject} needs the {extra} extra ({one_line(error)}); run `pip install "forerun[{extra}]"`.'
        ) from error
