"""Open language models, several times faster, with exactly the same output."""

TYPE_CHECKING = False  # Even importing typing would leave the command some milliseconds without its Ctrl-C.

__all__ = ["ForerunError", "Model", "Reply", "load", "theory"]

if TYPE_CHECKING:  # which would accept any name if it saw `__getattr__`
    from forerun import theory
    from forerun.errors import ForerunError
    from forerun.frontend.reply import Reply
    from forerun.model import Model, load

    __version__: str
else:
    _HOMES = {"ForerunError": "errors", "Model": "model", "Reply": "frontend.reply", "load": "model"}

    def __getattr__(name: str) -> object:
        """Each name is imported at its first use, so that the command takes over Ctrl-C before all that."""
        from importlib import import_module

        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name == "theory":
            return import_module("forerun.theory")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"forerun.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
