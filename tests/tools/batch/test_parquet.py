import datetime
import json
import math
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from forerun.errors import ForerunError
from forerun.tools.batch.source import Source
from forerun.tools.batch.tables.template import Template

DAY, NANOSECONDS = datetime.date(2024, 1, 2), 1_704_164_645_000_000_006
# The job file holds digests of these spellings, so a change to one is a new version of its format.
VALUES = [
    (pa.large_string(), "007", "007"),
    (pa.dictionary(pa.int8(), pa.string()), "é", "é"),
    (pa.json_(), '{"a": 1}', '{"a": 1}'),
    (pa.uint64(), 2**64 - 1, 2**64 - 1),
    (pa.bool_(), False, False),
    (pa.bool8(), 1, True),
    (pa.null(), None, None),
    (pa.float64(), 0.1 + 0.2, 0.30000000000000004),
    (pa.float32(), 0.1, 0.1),
    (pa.float16(), np.float16(0.1), 0.1),
    (pa.list_(pa.float64()), [math.nan, -math.inf, None, -0.0], ["NaN", "-Infinity", None, -0.0]),
    (pa.decimal128(9, 2), Decimal("12.50"), "12.50"),
    (pa.decimal256(50, 45), Decimal("1e-45"), "0." + "0" * 44 + "1"),
    (pa.date32(), DAY, "2024-01-02"),
    (pa.date64(), DAY, "2024-01-02"),
    (pa.date32(), 3_000_000, "10183-09-21"),
    (pa.timestamp("ns"), NANOSECONDS, "2024-01-02T03:04:05.000000006"),
    (pa.timestamp("ms", "Asia/Tokyo"), -10_000, "1969-12-31T23:59:50Z"),
    (pa.time32("ms"), 3_600_500, "01:00:00.5"),
    (pa.time64("ns"), 1, "00:00:00.000000001"),
    (pa.duration("ms"), -1500, "-PT1.5S"),
    (pa.duration("s"), 600, "PT600S"),
    (pa.binary(), b"\xff\0", "/wA="),
    (pa.uuid(), uuid.UUID(int=1).bytes, "00000000-0000-0000-0000-000000000001"),
    (pa.struct({"on": pa.list_(pa.date32(), 1)}), {"on": [DAY]}, {"on": ["2024-01-02"]}),
    (pa.map_(pa.int8(), pa.binary(1)), [(1, b"a")], [{"key": 1, "value": "YQ=="}]),
]


def lines(folder, table, template=None, **how):
    write_table(table, folder / "in.parquet", **how)
    return Source(folder / "in.parquet", template and Template.parse(template)).lines()


@pytest.mark.parametrize(("kind", "value", "expected"), VALUES, ids=[str(kind) for kind, *_ in VALUES])
def test_each_type_has_a_json_form_that_loses_nothing(tmp_path, kind, value, expected):
    table = pa.table({"prompt": ["a"], "value": pa.array([value], kind)})
    [line] = lines(tmp_path, table)
    assert line.data.decode() == json.dumps({"prompt": "a", "value": expected}, ensure_ascii=False)


def test_sparks_last_day_does_not_wrap_around(tmp_path):
    table = pa.table({"prompt": [datetime.datetime(9999, 12, 31)]})
    [line] = lines(tmp_path, table, use_deprecated_int96_timestamps=True, store_schema=False)
    assert json.loads(line.data) == {"prompt": "9999-12-31T00:00:00"}


@pytest.mark.parametrize(
    ("table", "template", "cause"),
    [
        (pa.table({"id": [1], "body": ["a"]}), None, "no column 'prompt', but has 'id', 'body'"),
        (pa.table({"prompt": ["a"]}), "{text}", "no column 'text', but has 'prompt'"),
        (pa.table([["a"], ["b"]], ["text", "text"]), "{text}", "several columns called 'text'"),
        (pa.table({"prompt": [b"a"]}), None, "'prompt' of .* holds bytes"),
        (pa.table({"image": [[{"bytes": b"a"}]]}), "{image}", "'image' of .* holds bytes"),
        (pa.table({"prompt": pa.array([], pa.string())}), None, "has no rows"),
        (pa.table({"prompt": pa.array([b"\xff"]).view(pa.string())}), None, "Cannot read .*utf-8"),
    ],
)
def test_a_table_that_gives_no_prompts_is_refused(tmp_path, table, template, cause):
    with pytest.raises(ForerunError, match=cause):
        list(lines(tmp_path, table, template))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"Rain", b"Pain", 1)]
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    found = lines(tmp_path, pa.table({"prompt": ["Rain?"]}), write_page_checksum=True, compression=None)
    (tmp_path / "in.parquet").write_bytes(damage((tmp_path / "in.parquet").read_bytes()))
    with pytest.raises(ForerunError, match="give a whole Parquet file"):
        list(found)


def test_a_row_group_is_never_in_memory_whole(tmp_path):
    random = np.random.default_rng(0)
    table = pa.table({"prompt": [random.bytes(2000).hex() for _ in range(6000)]})
    found, before = lines(tmp_path, table, write_batch_size=16), pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in found) - before < table.nbytes / 3
