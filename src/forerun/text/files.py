"""Reading a checkpoint's tokenizer files, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, one_line


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames `path` for whatever goes wrong inside."""
    try:
        yield
    except OSError as error:
        raise ForerunError(
            f"Cannot read {path}: {error.strerror}. Put a readable copy there, or download the model again."
        ) from error
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ForerunError(
            f"{path} is malformed: {one_line(error)}. Repair it, or download the model again."
        ) from error


def read_object(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        return content
