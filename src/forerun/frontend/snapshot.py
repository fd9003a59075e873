"""A call's arguments as they are now, since its caller may change them while another thread prepares it."""

from typing import Any

import numpy as np

from forerun.errors import ForerunError


def snapshot(value: Any) -> Any:
    """It copies only containers, since `deepcopy` would fail on some of a template's variables."""
    try:
        return _copied(value)
    except RecursionError:
        raise ForerunError("The prompt or a setting holds itself, or nests too deeply; flatten it.") from None


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)([_copied(each) for each in value])
    return value.copy() if isinstance(value, np.ndarray) else value
