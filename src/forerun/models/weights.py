"""The tensors in a folder's weight files, mapped into memory one at a time."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

from forerun.errors import DamagedError, ForerunError, UnsupportedError
from forerun.files import read_object, reading
from forerun.models.digest import digest_bytes

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SAFETENSORS_FILES = SINGLE_FILE, INDEX_FILE
PICKLED_FILES = "pytorch_model.bin", "pytorch_model.bin.index.json"
# Tensors that are no part of the text model: those for images and sound, draft heads and value heads.
OTHER_PARTS = re.compile(
    r"(^|\.)((embed_)?(vision|visual|audio|image|video|speech)\w*|\w*multi_?modal\w*|mm_\w+|mtp|v_head)(\.|$)"
)

# NumPy has no bf16, and importing a library that adds one would cost every start half a second.
FLOAT_TYPES: dict[str, DTypeLike] = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
LENGTH_BYTES = 8  # A file is the header's length, the header in JSON, then the data.
MAX_HEADER_BYTES = 10**8
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class _FirstRead:
    digest: str = ""
    stamp: tuple[int, int] | None = None  # the file's, just before
    digests: bool = True


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies: `nbytes` bytes at `offset` from the start of `file`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    file: Path
    offset: int
    transposed: bool = field(default=False, kw_only=True)  # a matrix that is stored column by column
    _first: _FirstRead = field(default_factory=_FirstRead, kw_only=True, compare=False, repr=False)

    @property
    def was_read(self) -> bool:
        return self._first.stamp is not None

    def put_off_digest(self) -> None:
        """The first read gets cheaper, and `digest` then takes a read of its own."""
        self._first.digests = False

    def digest(self) -> str:
        """Of the bytes that every read so far has given."""
        if not self._first.digest:
            data = self.mapped()
            self._first.digest = self._first.digest or digest_bytes(data)
        self.require_unchanged()
        return self._first.digest

    def require_unchanged(self) -> None:
        with reading(self.file):
            if self.was_read and _stamp(self.file) != self._first.stamp:
                raise ForerunError(f"{self.file} changed while it was read; load the model again.")

    def read(self) -> NDArray[Any]:
        """Map this tensor alone, so that its pages leave with the array. BF16 comes as uint16 bits."""
        if self.dtype not in FLOAT_TYPES:
            raise ForerunError(
                f"The tensor {self.name} in {self.file} is {self.dtype}, which Forerun cannot read; "
                "use a checkpoint in BF16, F16 or F32."
            )
        values = self.mapped().view(FLOAT_TYPES[self.dtype])
        return values.reshape(self.shape[::-1]).T.copy() if self.transposed else values.reshape(self.shape)

    def mapped(self) -> NDArray[np.uint8]:
        try:
            stamp = _stamp(self.file)
            # To mmap, a length of zero means the whole file.
            pages = np.memmap(self.file, np.uint8, "r", self.offset, self.nbytes) if self.nbytes else b""
        except (OSError, ValueError) as error:
            raise ForerunError(
                f"Cannot map {self.name} from {self.file} ({error}); check the file and load the model again."
            ) from error
        data = np.frombuffer(pages, np.uint8)
        # Later, the pages may have left the page cache, and the file may hold other weights.
        if not self.was_read:
            self._first.digest, self._first.stamp = digest_bytes(data) if self._first.digests else "", stamp
        return data


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """List the tensors of a folder's safetensors files by name, from their headers alone."""
    return read_shards(folder, *SAFETENSORS_FILES, read_header)


def read_shards(
    folder: Path, single_file: str, index_file: str, read_file: Callable[[Path], dict[str, Tensor]]
) -> dict[str, Tensor]:
    if (folder / single_file).is_file():
        return read_file(folder / single_file)
    if not (folder / index_file).is_file():
        raise no_weights_error(str(folder), files_in(folder))
    index = read_index(folder, index_file)
    shards = {shard: read_file(folder / shard) for shard in sorted(set(index.values()))}
    for name, shard in index.items():
        if name not in shards[shard]:
            raise ForerunError(
                f"{folder / shard} lacks the tensor {name!r} that {index_file} puts there; "
                "download the model again."
            )
    # As in transformers, a tensor counts even if the index forgets it.
    stored = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return stored | {name: shards[shard][name] for name, shard in index.items()}


def read_index(folder: Path, name: str) -> dict[str, str]:
    """Map each tensor's name to its shard's path within the folder."""
    path = folder / name
    index = read_object(path).get("weight_map")
    if not (isinstance(index, dict) and index and all(isinstance(shard, str) for shard in index.values())):
        raise ForerunError(f"{path} has no weight_map from tensor names to file names; download it again.")
    for shard in set(index.values()):
        # Judged by spelling, since the hub's cache links every file to a blob outside the folder.
        # Windows' rules know both separators, and drives.
        spelling = PureWindowsPath(shard)
        if spelling.anchor or ".." in spelling.parts or not shard.isprintable():
            raise ForerunError(
                f"{path} names {shard!r}, which is not inside its folder; get the model elsewhere."
            )
    return index


def files_in(folder: Path) -> list[str]:
    """Also lists the folders directly below it, where large GGUF models lie."""
    return [file.relative_to(folder).as_posix() for pattern in ("*", "*/*") for file in folder.glob(pattern)]


def no_weights_error(origin: str, files: list[str]) -> ForerunError:
    """Explain why a folder or repository that holds these files has nothing to load."""
    if any(file.endswith(".safetensors") for file in files):
        return ForerunError(
            f"{origin} has safetensors files, but neither {SINGLE_FILE} nor {INDEX_FILE}; "
            "use a whole model as transformers saves it."
        )
    if any(file in PICKLED_FILES for file in files):
        return UnsupportedError(
            f"{origin} has only .bin weights, which the cpu engine reads only for encoder-decoders"
        )
    return ForerunError(f"{origin} has no weights; use a model with {SINGLE_FILE} or {INDEX_FILE}.")


def refuse_pointer(path: Path, file: BinaryIO) -> None:
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ForerunError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the weights.")


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            refuse_pointer(path, file)
            # The library checks every shape and range against the file's size, but tells no offsets.
            safe_open(path, "numpy")
            file.seek(0)
            return listed_tensors(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")), path)
    except FileNotFoundError as error:
        raise ForerunError(f"The shard {path} is missing; download it again.") from error
    except OSError as error:
        raise ForerunError(f"Cannot read {path} ({error}); check the file and its permissions.") from error
    except SafetensorError as error:
        raise DamagedError(
            f"{path} is cut off or is not a safetensors file ({error}); it is damaged, so delete it and "
            "download it again.",
            path,
        ) from error


def listed_tensors(text: bytes, path: Path) -> dict[str, Tensor]:
    """`text` is the JSON of the file's header."""
    header = json.loads(text)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        offset = LENGTH_BYTES + len(text) + start
        tensors[name] = Tensor(name, tuple(entry["shape"]), entry["dtype"], end - start, path, offset)
    return tensors
