import codecs

import pytest

from forerun.errors import ForerunError
from forerun.tools.batch import lines
from forerun.tools.batch.asking import Defaults, Posted, Prompted, read_request
from forerun.tools.batch.lines import read_lines
from forerun.tools.batch.source import Cursor, Source

ROWS = ['{"prompt": "é\u2028\x85à"}'.encode(), b'{"prompt": "b"}', b'{"prompt": "c"}']
USER, OURS = {"role": "user", "content": "a"}, {"role": "system", "content": "ours"}


@pytest.mark.parametrize(
    ("data", "numbers"),
    [
        (b"\n".join(ROWS), [1, 2, 3]),
        (b"\r".join(ROWS) + b"\r", [1, 2, 3]),
        (codecs.BOM_UTF8 + b"\r\n" + b" \r\n\t\r\n".join(ROWS) + b"\r\n\r\n", [2, 4, 6]),
        (b"".join(codecs.BOM_UTF8 + row + b"\n" for row in ROWS), [1, 2, 3]),
    ],
)
def test_a_file_saved_otherwise_has_the_same_lines_and_can_be_read_from_each(tmp_path, data, numbers):
    (tmp_path / "in").write_bytes(data)
    found = list(read_lines(tmp_path / "in"))
    assert [(line.number, line.data) for line in found] == list(zip(numbers, ROWS, strict=True))
    cursor = Cursor(Source(tmp_path / "in"))
    for indices in ([1], [2], [0, 2], [2, 1, 1]):
        assert list(cursor.read([*indices, 3])) == [found[index] for index in indices]


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_line_past_the_limit_is_one_line_and_is_not_held(tmp_path, monkeypatch, end):
    monkeypatch.setattr(lines, "MAX_BODY_BYTES", 20)
    for size in range(18, 80):
        (tmp_path / "in").write_bytes(b"x" * size + end + b"next" + end)
        first, second = read_lines(tmp_path / "in")
        assert first.data == (b"x" * size if size <= 20 else None)
        assert (second.number, second.data) == (2, b"next")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "a"}, [OURS, USER]),
        ({"messages": [USER], "prompt": None}, [OURS, USER]),
        ({"messages": [{"role": "developer"}, USER]}, [{"role": "developer"}, USER]),
        ({"prompt": "a", "raw": True}, "a"),
        ({"prompt": [1, 2], "url": "a column", "custom_id": "another"}, [1, 2]),
    ],
)
def test_the_system_message_opens_only_chats_without_one(row, prompt):
    assert read_request(row, Defaults(system="ours")).prompt == prompt


def test_the_system_message_reaches_openai_bodies():
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [USER]}}
    assert read_request(row, Defaults(system="ours")) == Posted(row["url"], {"messages": [OURS, USER]})


def test_a_lines_settings_go_before_the_flags_and_its_sound_lies_beside_the_file(tmp_path):
    row = {"audio": "a.wav", "seed": 0.0, "top_k": None, "logit_bias": {"7": 2}, "topic": "mine"}
    settings = {"seed": 0, "top_k": 3, "logit_bias": {7: 2}, "audio": tmp_path / "a.wav"}
    assert read_request(row, Defaults({"seed": 5, "top_k": 3}, folder=tmp_path)) == Prompted(None, settings)


@pytest.mark.parametrize("name", ["max_token", "maxTokens", "max_new_token", "Temperature", "top-p"])
def test_a_misspelt_setting_is_not_taken_for_a_column(name):
    with pytest.raises(ForerunError, match="did you mean"):
        read_request({"prompt": "a", name: 1}, Defaults())
