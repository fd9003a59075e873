"""Open language models, several times faster, with exactly the same output."""

from typing import TYPE_CHECKING

from forerun import theory
from forerun.errors import ForerunError
from forerun.frontend.reply import Reply
from forerun.model import Model, load

__all__ = ["ForerunError", "Model", "Reply", "load", "theory"]

__version__: str

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> str:
        """The version is read only when asked for, since that searches the installed packages."""
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        return version(__name__)
