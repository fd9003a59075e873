"""The one exception that users catch."""


class ForerunError(Exception):
    """The base of every error that a user can cause.

    Its message is one line that names the cause and the way out.
    """
