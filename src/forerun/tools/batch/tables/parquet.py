"""Parquet. How a value is spelled is part of the job file's format, so Arrow's own casts are not used."""

import base64
import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from forerun.errors import ForerunError, one_line
from forerun.tools.batch.lines import Line, row_line
from forerun.tools.batch.tables.names import distinct, find_column
from forerun.tools.batch.tables.template import prompt_column

# With these, a row group is read a page at a time, and never whole.
_BATCH_ROWS, _BUFFER_BYTES = 64, 2**16
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_BYTES = (pa.binary().id, pa.large_binary().id, pa.binary(1).id, pa.binary_view().id)


def read_parquet(path: Path, wanted: Sequence[str] | None) -> Iterator[Line]:
    number = 0
    try:
        with path.open("rb") as file:  # Arrow would take a name for a URL
            table = ParquetFile(
                file,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                # In nanoseconds, Spark's dates after 2262 would wrap around.
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
            schema = table.schema_arrow
            for name in wanted or [prompt_column(schema.names, path)]:
                if _holds_bytes(schema.field(find_column(name, schema.names, path)).type):
                    raise ForerunError(
                        f"The column {name!r:.60} of {path} holds bytes, and a prompt is text; "
                        "save that column as strings."
                    )
            keys = distinct(schema.names)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                for cells in zip(*batch.columns, strict=True):
                    number += 1
                    yield row_line(number, dict(zip(keys, map(_plain, cells), strict=True)))
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise ForerunError(f"Cannot read {path} ({cause:.200}); give a whole Parquet file.") from error
    if not number:
        raise ForerunError(f"{path} has no rows; add a row for each prompt.")


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return _holds_bytes(kind.storage_type)
    return kind.id in _BYTES or any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _plain(cell: Any) -> object:
    """The value in JSON's types, with nothing rounded. Python's own dates would lose the nanoseconds."""
    if not cell.is_valid:
        return None
    match cell:
        case pa.StringScalar() | pa.BooleanScalar():
            return cell.as_py()
        case pa.UuidScalar():
            return str(cell.as_py())
        case pa.DictionaryScalar() | pa.ExtensionScalar() if not isinstance(cell, pa.Bool8Scalar):
            return _plain(cell.value)
        case pa.StructScalar():
            names = [field.name for field in cell.type]
            return {key: _plain(cell[index]) for index, key in enumerate(distinct(names))}
        case pa.ListScalar():  # or a map, whose items have a key and a value
            return [_plain(each) for each in cell.values]
        case pa.Date32Scalar():
            return str(np.datetime64(cell.value, "D"))
        case pa.Date64Scalar():
            return _moment(cell.value, "ms").partition("T")[0]
        case pa.TimestampScalar():
            return _moment(cell.value, cell.type.unit) + "Z" * (cell.type.tz is not None)
        case pa.Time32Scalar() | pa.Time64Scalar():
            return _moment(cell.value, cell.type.unit).partition("T")[2]
        case pa.DurationScalar():
            seconds = Decimal(abs(cell.value)).scaleb(-_DIGITS[cell.type.unit]).normalize()
            return f"{'-' * (cell.value < 0)}PT{seconds:f}S"
    match value := cell.as_py():
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case float():
            # The shortest digits that give this value in its own width, so that 0.1 stays 0.1.
            return float(str(np.dtype(f"f{cell.type.byte_width}").type(value)))
        case Decimal():
            return f"{value:f}"
        case bytes():
            return base64.b64encode(value).decode()
    return value


def _moment(count: int, unit: Any) -> str:
    whole, _, fraction = str(np.datetime64(count, unit)).partition(".")
    return f"{whole}.{fraction.rstrip('0')}".rstrip(".")
