"""The one exception that users catch."""


class ForerunError(Exception):
    """The base of every error that a user can cause.

    Its message is one line that names the cause and the way out.
    """


class UnsupportedError(ForerunError):
    """The native engine does not know this model. Another engine may, so the message names no way out."""


class EngineError(ForerunError):
    """The machine or the weights have failed a sound request."""


class ContextError(ForerunError):
    """A prompt is longer than the model can read."""


def one_line(error: Exception) -> str:
    """Another library's error as words that fit in a ForerunError."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
