"""The files that a model is split over. The first has the metadata."""

from pathlib import Path

from forerun.errors import ForerunError
from forerun.models.gguf.header import Header, read_header
from forerun.models.gguf.naming import part_names


def read_parts(path: Path) -> list[Header]:
    """The headers of all parts in order, given the path of any one."""
    named = read_header(path)
    if (count := named.metadata.get("split.count", 0)) in (0, 1):  # merging leaves a zero
        return [named]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise ForerunError(
            f"{path} is one of {count!r:.20} parts, but its name does not say so; "
            "give the parts their names back, which end like -00001-of-00003.gguf."
        )
    if absent := next((each for each in paths if not each.is_file()), None):
        raise ForerunError(f"The part {absent} is missing; download it, and put it beside the others.")
    parts = [named if each == path else read_header(each) for each in paths]
    names = [name for part in parts for name in part.tensors]
    for number, part in enumerate(parts):
        place = [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if place != [number, count, len(names)] or len(set(names)) < len(names):
            raise ForerunError(
                f"{part.path} does not fit the other parts; download all {count} again, from one repository."
            )
    return parts
