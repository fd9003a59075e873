"""Open language models, several times faster, with exactly the same output."""

from forerun import theory
from forerun.errors import ForerunError
from forerun.frontend.reply import Reply
from forerun.model import Model, load

__all__ = ["ForerunError", "Model", "Reply", "load", "theory"]
