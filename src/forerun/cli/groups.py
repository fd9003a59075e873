"""Lets a command take a dataclass of flags as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of a command's dataclass parameters as flags of the command itself."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(own[name].annotation).parameters
        for name, parameter in own.items()
        if is_dataclass(parameter.annotation)
    }

    def run(**values: object) -> None:
        built = {
            name: own[name].annotation(**{field: values.pop(field) for field in flags})
            for name, flags in groups.items()
        }
        command(**built, **values)

    flat = [each for name, parameter in own.items() for each in groups.get(name, {name: parameter}).values()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    run.__dict__["__signature__"] = inspect.Signature(flat)
    return run
