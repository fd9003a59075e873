"""A name without its owner, completed from the cache with no network."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from forerun.errors import ForerunError
from forerun.models.gguf.naming import choose
from forerun.models.hub.cache import cached_names, repository_folder
from forerun.models.weights import files_in

T = TypeVar("T")

_OWNERLESS = re.compile(r"(\w[\w.-]*)(?::(.*))?", re.DOTALL)
# The hub's oldest models had no owner, and it still answers to those names. They never mean a namesake.
_OLDEST = {
    "openai-community": "gpt2(-medium|-large|-xl)?|openai-gpt",
    "distilbert": "distilgpt2",
    "google-t5": "t5-(small|base|large|3b|11b)",
    "Salesforce": "ctrl",
    "xlnet": "xlnet-(base|large)-cased",
    "FacebookAI": "xlm-(clm|mlm)-.*",
}


def with_owner(given: T, announce: Callable[[str], None], *, to_load: bool = True) -> T | str:
    """Whatever is a path, a whole name or no name at all comes back as it is."""
    if not isinstance(given, str) or not (found := _OWNERLESS.fullmatch(given)):
        return given
    short, tag = found.groups()
    if os.path.lexists(given) or (tag is not None and os.path.lexists(short)):
        return given
    fits = [name for name in cached_names() if name.rpartition("/")[2].lower() == short.lower()]
    if short in fits:
        return given
    for owner in (owner for owner, its in _OLDEST.items() if re.fullmatch(its, short, re.IGNORECASE)):
        fits = [name for name in fits if name.startswith(f"{owner}/")]
    # A refused or broken download leaves a repository without weights, which must not hide a whole one.
    # But it may be the very one that is to be removed.
    if to_load:
        fits = [name for name in fits if _has_weights(name, tag)] or fits
    names = [name + given.removeprefix(short) for name in fits]
    if len(names) > 1:
        raise ForerunError(f"Several cached models are called {given}; give one of {', '.join(names)}.")
    if not names:
        return given
    announce(f"{given} is {names[0]}.")
    return names[0]


def _has_weights(name: str, tag: str | None) -> bool:
    for files in map(files_in, repository_folder(name).glob("snapshots/*/")):
        if tag is None and any(file.endswith((".safetensors", ".bin")) for file in files):
            return True
        with suppress(ForerunError):
            if tag is not None and choose(name, tag, files, heads=True):
                return True
    return False
