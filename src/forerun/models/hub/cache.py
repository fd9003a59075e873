"""What the hub's cache holds, found with no network.

Its layout is read here because importing the hub's own look-up brings in its whole HTTP client, which
would add half a second to every start.
"""

import json
import os
from pathlib import Path

from forerun.files import read_object
from forerun.models.checkpoint import CONFIG_FILE, GENERATION_CONFIG_FILE
from forerun.models.hub.files import Files, matches
from forerun.models.weights import files_in

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_TOKENS, _TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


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


def has_weights(folder: Path, files: Files) -> bool:
    return (folder / CONFIG_FILE).is_file() and files.whole_weights(folder) is not None


def is_whole(folder: Path, listed: list[str] | None, files: Files) -> bool:
    """Beyond doubt. A cache with neither a listing nor marks was filled by hand, and may lack anything."""
    return (listed is not None or _marks(folder).is_dir()) and not lacking(folder, listed, files)


def lacking(folder: Path, listed: list[str] | None, files: Files, *, offline: bool = False) -> list[str]:
    """The small files that the repository has, or for all that we know may have, and the folder has not.

    Where we cannot ask, a file is not missed if another one says what it would say.
    """
    known = files.small_files(listed or files_in(folder))
    absent = [file for file in known if not (folder / file).is_file()]
    if listed is not None:
        return absent
    config = read_object(folder / _TOKENIZER_CONFIG) if (folder / _TOKENIZER_CONFIG).is_file() else {}
    has_template = bool(config.get("chat_template") or {_TEMPLATE, _PROCESSOR_FILES[0]} & {*known})
    has_processor = bool({"vision_config", "audio_config"} & read_object(folder / CONFIG_FILE).keys())
    has_vocabulary = any(matches(file, pattern) for file in known for pattern in files.vocabularies)
    matters = {
        GENERATION_CONFIG_FILE: True,
        _TOKENIZER_CONFIG: True,
        _TOKENIZER: not (offline and has_vocabulary),
        _SPECIAL_TOKENS: "added_tokens_decoder" not in config and not (offline and "eos_token" in config),
        _TEMPLATE: not (offline and has_template),
        **dict.fromkeys(_PROCESSOR_FILES, has_processor and not has_template),
    }
    doubts = [file for file in files.small_files(matters) if matters[file] and file not in known]
    return absent + [file for file in doubts if not (_marks(folder) / file).exists()]


def _marks(folder: Path) -> Path:
    """A cache that is filled file by file has no listing, but marks the files that were sought in vain."""
    return folder.parent.parent / ".no_exist" / folder.name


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
