"""The cache as a list of what a user can name: each GGUF model, and the rest of each repository."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.errors import ForerunError, one_line
from forerun.models.gguf.naming import choose, holds_model, is_head, part_names, tags
from forerun.models.hub.cache import Snapshot, cached_names, cached_snapshot, repository_folder
from forerun.models.weights import files_in

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo


@dataclass(frozen=True)
class Entry:
    name: str  # as -m takes it
    repository: str
    size: int
    gguf: str | None = None  # the first part
    files: frozenset["CachedFileInfo"] = frozenset()  # of all revisions
    unfinished: frozenset[Path] = frozenset()  # what broken downloads have left
    commits: tuple[tuple[str, str], ...] = ()  # each with its revision's name. Main is first, then the newest
    damage: str | None = None  # why the scan passed over its repository, which is then a single entry

    def snapshots(self) -> Iterator[tuple[Snapshot, str]]:
        """Each with its revision's name."""
        for commit, revision in self.commits:
            if snapshot := cached_snapshot(self.repository, commit):
                yield snapshot, revision


def scan() -> "HFCacheInfo":
    from huggingface_hub import HFCacheInfo, scan_cache_dir

    if not (folder := repository_folder("").parent).exists():
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    try:
        return scan_cache_dir(folder)
    except (OSError, ValueError) as error:
        raise ForerunError(
            f"Cannot read the cache {folder} ({one_line(error)}); mend that, or set HF_HUB_CACHE to another."
        ) from error


def cached_entries(cache: "HFCacheInfo") -> list[Entry]:
    scanned = {repo.repo_id: repo for repo in cache.repos if repo.repo_type == "model"}
    entries = [entry for repo in scanned.values() for entry in _entries(repo, cache)]
    entries += [_unscanned(name, cache) for name in cached_names() if name not in scanned]
    return sorted(entries, key=lambda entry: (entry.name.lower(), entry.name))


def _entries(repo: "CachedRepoInfo", cache: "HFCacheInfo") -> Iterator[Entry]:
    files: dict[str | None, set[CachedFileInfo]] = defaultdict(set)
    commits: dict[str | None, dict[str, str]] = defaultdict(dict)
    for revision in sorted(repo.revisions, key=lambda each: ("main" not in each.refs, -each.last_modified)):
        named = "main" if "main" in revision.refs else min(revision.refs, default=revision.commit_hash)
        paths = {
            file: file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files
        }
        for file, path in paths.items():
            first = part_names(path)[0] if holds_model(path) else None
            files[first].add(file)
            commits[first][revision.commit_hash] = named
    unfinished = {it for it in cache.incomplete_files if it.file_path.is_relative_to(repo.repo_path)}
    for first in {*files, *[None] * bool(unfinished)}:
        blobs = {file.blob_path: file.size_on_disk for file in files[first]}
        rest = {} if first else {each.file_path: each.size_on_disk for each in unfinished}
        name = repo.repo_id
        if first is not None:
            name += ":" + _tag(repo, first, {*filter(None, files)}, next(iter(commits[first])))
        size = sum((blobs | rest).values())
        yield Entry(
            name,
            repo.repo_id,
            size,
            first,
            frozenset(files[first]),
            frozenset(rest),
            (*commits[first].items(),),
        )


def _tag(repo: "CachedRepoInfo", first: str, cached: set[str], commit: str) -> str:
    """Its quantization, if that names no other file, and else the file's own name."""
    snapshot = cached_snapshot(repo.repo_id, commit)
    offered = {*offered_files(snapshot)} if snapshot else set()
    offered |= {part for other in cached for part in part_names(other)}
    with suppress(ForerunError):
        if not is_head(first) and choose(repo.repo_id, tag := tags([first])[0], offered)[0] == first:
            return tag
    return first


def offered_files(snapshot: Snapshot) -> list[str]:
    return [*(snapshot.listed or files_in(snapshot.folder))]


def _unscanned(name: str, cache: "HFCacheInfo") -> Entry:
    """The scan refuses a whole repository for one broken link, or for a newline in a ref."""
    folder = repository_folder(name)
    own = (path for path in folder.glob("*/**/*") if path.is_file())
    size = sum(path.stat().st_size for path in {path.resolve() for path in own})
    cause = next((str(each) for each in cache.warnings if folder.name in str(each)), "It cannot be scanned.")
    main = cached_snapshot(name, "main")
    return Entry(name, name, size, commits=((main.folder.name, "main"),) if main else (), damage=cause)
