"""Removing entries from the cache, and nothing beside them."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from forerun.errors import ForerunError, one_line
from forerun.models.gguf.naming import choose
from forerun.models.hub.cache import repository_folder
from forerun.models.hub.entries import Entry, offered_files

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy, HFCacheInfo


def named_entry(name: str, entries: Sequence[Entry]) -> Entry:
    """A tag means the file that a load would take. Without one, a name never means a GGUF model."""
    repository, colon, tag = name.partition(":")
    own = [entry for entry in entries if entry.repository == repository]
    found = [entry for entry in own if entry.name == name] or [
        it for it in own if colon and _has_tag(it, tag)
    ]
    if len(found) == 1:
        return found[0]
    if own:
        raise ForerunError(f"{name} names no one cached model; give {' or '.join(it.name for it in own)}.")
    if os.path.lexists(name):
        raise ForerunError(
            f"{name} is a path here, and is not in the cache; give a cached model as OWNER/NAME."
        )
    raise ForerunError(f"{name} is not in the Hugging Face cache; `forerun models` lists what is.")


def _has_tag(entry: Entry, tag: str) -> bool:
    for snapshot, _ in entry.snapshots():
        with suppress(ForerunError):
            return choose(entry.repository, tag, offered_files(snapshot))[0] == entry.gguf
    return False


def plan_removal(
    chosen: Sequence[Entry], entries: Sequence[Entry], cache: "HFCacheInfo"
) -> "DeleteCacheStrategy":
    """Not through `delete_revisions`, which takes a commit from any repository that has it."""
    kept = {entry.repository for entry in entries if entry not in chosen}
    root = repository_folder("").parent.resolve()
    folders = {entry.repository: root / repository_folder(entry.repository).name for entry in chosen}
    whole = {folder for name, folder in folders.items() if name not in kept}
    parts = [entry for entry in chosen if entry.repository in kept]
    plan = cache.delete_files(*(file for entry in parts for file in entry.files))
    for folder in whole | {file.parent for file in plan.files}:
        if folder.resolve() != folder:
            raise ForerunError(f"{folder} leads to {folder.resolve()}; remove the model there yourself.")
    # A snapshot's link may also lead to a user's own file, of which only the link goes.
    homes = {folder / "blobs" for folder in folders.values()}
    blobs = {blob for blob in plan.blobs if blob.parent.resolve() in homes}
    return replace(
        plan, repos=frozenset(whole), blobs=frozenset(blobs.union(*(it.unfinished for it in parts)))
    )


def remove(plan: "DeleteCacheStrategy") -> None:
    """The hub's client only logs what it cannot delete, with a traceback."""
    logging.getLogger(type(plan).__module__).disabled = True
    try:
        plan.execute()
        left = next(filter(os.path.lexists, plan.repos | plan.blobs), None)
        if left is not None:
            raise PermissionError(f"{left} is still there")
    except OSError as error:
        raise ForerunError(f"Cannot remove it all ({one_line(error)}); check your rights there.") from error
