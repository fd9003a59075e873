"""`draft="FILE.py:FUNCTION"`"""

import hashlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from forerun.drafting.answers import described
from forerun.errors import ForerunError
from forerun.files import read_text
from forerun.loaded import Draft

_NAMED = re.compile(r"(.*\.py)(?::([^/]*))?", re.DOTALL)


def names_function(draft: str) -> bool:
    """A repository may end in .py too."""
    found = _NAMED.fullmatch(draft)
    return found is not None and (found[2] is not None or Path(draft).is_file())


def read_function(draft: str) -> Draft:
    """Runs the file as a module, which may import those beside it."""
    file, _, name = draft.rpartition(":")
    if not name.isidentifier():
        raise ForerunError(f"The draft {draft} names no function; write it as FILE.py:FUNCTION.")
    path = Path(os.path.expanduser(file))  # noqa: PTH111
    text = read_text(path, file)
    digest = hashlib.sha256(f"{name} {text}".encode()).hexdigest()
    # A dataclass looks its module up by name.
    module = sys.modules[f"_draft_{digest}"] = ModuleType(f"_draft_{digest}")
    module.__file__ = str(path.absolute())
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        exec(compile(text, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ForerunError(f"Running {file} failed with {described(error)}; correct it.") from error
    if not callable(function := getattr(module, name, None)):
        raise ForerunError(f"{file} has no function {name}; name one that it defines.")
    return Draft(f"{path.name}:{name} and lookup", function=function, identify=lambda: digest)
