"""What the hub's cache holds, found with no network.

Its layout is read here because importing the hub's own look-up brings in its whole HTTP client, which
would add half a second to every start.
"""

import json
import os
from pathlib import Path

from forerun.models.hub.files import Files, matches, weight_files
from forerun.models.weights import files_in


def cached_snapshot(name: str, revision: str) -> tuple[Path, list[str] | None] | None:
    """Its folder, and the repository's files if the cache has their listing."""
    from huggingface_hub import constants

    if "--" in name:  # No valid name has the cache's own separator.
        return None
    repository = Path(constants.HF_HUB_CACHE).expanduser() / "--".join(["models", *name.split("/")])
    try:
        reference = repository / "refs" / revision
        commit = reference.read_text() if reference.is_file() else revision
        folder = repository / "snapshots" / commit
        usable = folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)
    except (OSError, ValueError):
        return None
    return (folder, _listed(repository / "trees" / f"{commit}.json")) if usable else None


def is_whole(folder: Path, listed: list[str] | None, files: Files) -> bool:
    present = {file for file in files_in(folder) if (folder / file).is_file()}
    offered = listed or present
    if (first := files.first_weights(offered)) not in present:
        return False
    # Only the repository's listing tells a missing chat template from one that never existed.
    # Caches that transformers filled file by file have none.
    if listed is None and not all(any(matches(file, each) for file in present) for each in files.essential):
        return False
    return all((folder / file).is_file() for file in files.small_files(offered) + weight_files(folder, first))


def _listed(path: Path) -> list[str] | None:
    """As the hub does, this passes over a listing that is damaged or has a later format."""
    try:
        listing = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    match listing:
        case {"format_version": 1, "files": dict(files)}:
            return list(files)
    return None
