"""What the Hugging Face cache holds of a model, found with no network."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import read_object
from forerun.models.checkpoint import CONFIG_FILE, GENERATION_CONFIG_FILE
from forerun.models.hub.files import HEAD_FILES, Files, matches
from forerun.models.weights import files_in

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_TOKENS, _TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path  # named after its commit
    listed: dict[str, int] | None  # each file's size. A cache that was filled file by file has no listing

    def has_weights(self, files: Files) -> bool:
        return (self.folder / CONFIG_FILE).is_file() and files.has_weights(self.folder)

    def is_whole(self, files: Files) -> bool:
        """A cache with no listing and no file marked as absent was filled by hand, and may lack anything.

        A draft head needs only its config and its weights.
        """
        trusted = self.listed is not None or any(map(self._is_marked_absent, files.small))
        return (trusted or files is HEAD_FILES) and not self.lacking(files)

    def lacking(self, files: Files, *, offline: bool = False) -> list[str]:
        """The small files that the folder lacks, though the repository has them or may have them.

        Offline, a file is not missed if another one holds the same template or tokens.
        """
        folder = self.folder
        known = files.small_files(self.listed or files_in(folder))
        missing = [file for file in known if not (folder / file).is_file()]
        if self.listed is not None:
            return missing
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
        return missing + [file for file in doubts if not self._is_marked_absent(file)]

    def _is_marked_absent(self, file: str) -> bool:
        """Whether an earlier download found that the repository has no such file."""
        from huggingface_hub import try_to_load_from_cache

        return not isinstance(try_to_load_from_cache(self.name, file, revision=self.folder.name), str | None)


def repository_folder(name: str) -> Path:
    from huggingface_hub import constants

    try:
        cache = Path(constants.HF_HUB_CACHE).expanduser()
    except RuntimeError as error:
        raise ForerunError(
            f"The cache {constants.HF_HUB_CACHE} is in no user's home; set HF_HUB_CACHE to a whole path."
        ) from error
    return cache.absolute() / f"models--{name.replace('/', '--')}"


def cached_names() -> list[str]:
    """Of the model repositories, without a look into them."""
    folders = repository_folder("").parent.glob("models--*/snapshots")
    return sorted(folder.parent.name.removeprefix("models--").replace("--", "/") for folder in folders)


def cached_snapshot(name: str, revision: str) -> Snapshot | None:
    from huggingface_hub import errors, get_cached_repo_tree

    commit = (
        revision if _COMMIT.fullmatch(revision) else _read_ref(repository_folder(name) / "refs" / revision)
    )
    if commit is None or not os.access(
        folder := repository_folder(name) / "snapshots" / commit, os.R_OK | os.X_OK
    ):
        return None
    try:
        listed = {file.path: file.size for file in get_cached_repo_tree(name, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        listed = None
    except errors.HFValidationError:
        return None
    return Snapshot(name, folder, listed)


def earlier_snapshots(name: str) -> list[Snapshot]:
    """Those that no branch or tag names any more. The one that was last added to comes first."""
    named = set(map(_read_ref, repository_folder(name).glob("refs/**/*")))
    folders = [each for each in repository_folder(name).glob("snapshots/*/") if each.name not in named]
    folders.sort(key=lambda folder: -folder.stat().st_mtime)
    return [snapshot for folder in folders if (snapshot := cached_snapshot(name, folder.name))]


def _read_ref(path: Path) -> str | None:
    """The hub's client would take a newline, as `echo` leaves it, for a part of the commit."""
    with suppress(OSError, ValueError):
        if _COMMIT.fullmatch(commit := path.read_text("utf-8-sig").strip()):
            return commit
    return None


def write_ref(name: str, revision: str, commit: str) -> None:
    """In one step, since other programs read it."""
    path = repository_folder(name) / "refs" / revision
    if _read_ref(path) != commit:
        path.parent.mkdir(parents=True, exist_ok=True)
        (new := repository_folder(name) / f"ref.{os.urandom(8).hex()}").write_text(commit)
        new.replace(path)


def unlinked_blobs(name: str) -> set[Path]:
    """The contents to which no snapshot links."""
    blobs, links = (repository_folder(name).glob(files) for files in ("blobs/*", "snapshots/**/*"))
    return set(map(Path.resolve, blobs)) - set(map(Path.resolve, links))
