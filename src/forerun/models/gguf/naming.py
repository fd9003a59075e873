"""What the names of GGUF files say: their quantization, and their place among a model's parts."""

import re
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import PurePosixPath

from forerun.errors import ForerunError, HeadError

MAGIC, SUFFIX = b"GGUF", ".gguf"
_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_HEAD = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$", re.IGNORECASE)


def part_names(file: str) -> list[str]:
    """The names of all parts of the model that this file belongs to, in order."""
    if (match := _PART.search(file)) is None or not 0 < int(match[1]) <= int(match[2]):
        return [file]
    return [_PART.sub(f"-{part + 1:05}-of-{match[2]}", file) for part in range(int(match[2]))]


def choose(origin: str, tag: str, files: Iterable[str], *, heads: bool = False) -> list[str]:
    """The parts of the one model that has this tag, or this file name. With `heads`, else of such a head."""
    files = sorted(files)
    if not (offered := ", ".join(tags(files))):
        raise ForerunError(f"{origin} has no GGUF model; leave out {':' + tag!r}, or give another name.")
    whole, head_files = _heads_apart(files)
    if not (found := _named(tag, whole) or _named(tag, head_files)):
        raise ForerunError(f"{origin} has no GGUF file tagged {tag!r}; give one of {offered}.")
    if found[0] in head_files and not heads:
        other = f", or give one of {offered}" if _models(whole) else ""
        raise HeadError(f"{origin}:{tag} is a draft head, and no model; pass it as draft= or --draft{other}.")
    if len(found) > 1:
        raise ForerunError(
            f"{origin} has several files tagged {tag!r}; after the colon, give one of {', '.join(found)}."
        )
    parts = part_names(found[0])
    if absent := sorted(set(parts) - set(files)):
        raise ForerunError(f"{origin} lacks the part {absent[0]}; give another tag, or another repository.")
    return parts


def tags(files: Iterable[str]) -> list[str]:
    """What may follow the colon. A file whose name has no tag goes by that name."""
    whole, heads = map(_models, _heads_apart(files))
    return sorted({_tag(file) or file for file in (whole or heads).values()})


def is_head(file: str) -> bool:
    return _HEAD.search(file) is not None


def holds_model(file: str) -> bool:
    """Or a draft head, or a part of either."""
    return bool(_models([file]))


def mtp_file(model: str, files: Iterable[str]) -> str | None:
    """The file with this model's MTP layer. Its name is mtp- and then the model's, with any tag."""
    wanted = f"MTP{_stem(model)}"
    found = [file for file in _models(_heads_apart(files)[1]).values() if _stem(file) == wanted]
    return min(found, key=lambda file: (_tag(file) != _tag(model), _tag(file) != "Q8_0"), default=None)


def _stem(file: str) -> str:
    """A file's name without its tag, its part's number and the marks between words."""
    name = _PART.sub("", PurePosixPath(file).name).upper().removesuffix(SUFFIX.upper())
    return re.sub(r"[-_.]", "", _TAG.sub("", name))


def _heads_apart(files: Iterable[str]) -> tuple[list[str], list[str]]:
    files = list(files)
    return list(filterfalse(_HEAD.search, files)), list(filter(_HEAD.search, files))


def _named(tag: str, files: list[str]) -> list[str]:
    models, wanted = _models(files), tag.upper()
    named = [file for file in files if wanted in (file.upper(), PurePosixPath(file).name.upper())]
    return (
        [first for whole, first in models.items() if whole in {_PART.sub("", file) for file in named}]
        or [first for first in models.values() if _tag(first) == wanted]
        or [first for first in models.values() if _tag(first) == f"UD-{wanted}"]
        # A tag may come with the words beside it in the name, as in i1-Q4_K_M.
        or [it for it in models.values() if _tag(it) and _tag(it) == _tag(wanted) and wanted in it.upper()]
    )


def _models(files: Iterable[str]) -> dict[str, str]:
    """A file of each model, by its unsplit name. Some repositories hold a model both whole and split."""
    models: dict[str, str] = {}
    for file in sorted(files, key=lambda file: (len(file), file)):
        name = PurePosixPath(file).name.lower()
        statistics = "imatrix" in name and not _tag(name)
        if name.endswith(SUFFIX) and not statistics and "mmproj" not in name:  # for images and sound
            models.setdefault(_PART.sub("", file), file)
    return models


def _tag(file: str) -> str | None:
    """The last tag in the path counts, so the folder's tag serves if the file's name has none."""
    return next(reversed(_TAG.findall(file.upper())), None)
