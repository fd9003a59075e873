"""Open language models, several times faster, with exactly the same output."""

from forerun import theory
from forerun.api.loading import load
from forerun.api.model import Model
from forerun.api.reply import Reply
from forerun.errors import ForerunError

__all__ = ["ForerunError", "Model", "Reply", "load", "theory"]
