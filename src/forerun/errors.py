"""The one exception that users catch, and the words that its messages share."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForerunError(Exception):
    """The base of every error that a user can cause.

    Its message is one line that names the cause and the way out.
    """


class UnsupportedError(ForerunError):
    """This engine does not know the model. Another engine may, so the message names no way out."""


class EngineError(ForerunError):
    """The machine or the weights have failed a sound request."""


class ContextError(ForerunError):
    """A prompt is longer than the model can read."""


def one_line(error: Exception) -> str:
    """Another library's error as words that fit in a ForerunError."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def must_be(name: str, value: object, expected: str) -> ForerunError:
    return ForerunError(f"{name} is {value!r:.60}, but must be {expected}.")


@contextmanager
def needs_extra(extra: str, subject: str) -> Iterator[None]:
    """Goes around the imports of an extra's packages. `subject` starts the sentence, as in "A plot"."""
    try:
        yield
    except (ImportError, OSError) as error:  # the latter from a shared library that is missing
        raise ForerunError(
            f'{subject} needs the {extra} extra ({one_line(error)}); run `pip install "forerun[{extra}]"`.'
        ) from error
