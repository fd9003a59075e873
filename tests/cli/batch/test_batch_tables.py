import json
import sys

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table
from support import scripted, tiny
from support.batch import generated, read, write

import forerun

ROWS = [
    {"id": "007", "Review text": 'Café, "bon"', "seed": "9"},
    {"id": "8", "Review text": "two\nlines {id}", "seed": ""},
]
CSV = 'id,Review text,seed\n007,"Café, ""bon""",9\n8,"two\nlines {id}",\n'
EXCEL = "\ufeffReviews;;;\r\n;;;\r\nid;Review text;seed;\r\n"
EXCEL += '007;"Café, ""bon""";9;\r\n;;;\r\n8;"two\nlines {id}";;\r\n'
FLAGS = "--seed=1", "--temperature=1", "--max-tokens=6"
TEMPLATE = "--prompt-template=Shorten: {Review text}"
SAVERS = {
    "in.csv": lambda path: path.write_text(CSV),
    "excel.csv": lambda path: path.write_bytes(EXCEL.encode()),
    "in.tsv": lambda path: path.write_text(CSV.replace(",", "\t").replace("Café\t", "Café,")),
    "in.parquet": lambda path: write_table(pa.Table.from_pylist(ROWS), path),
    "in.jsonl": lambda path: write(path, ROWS),
}


@pytest.fixture
def table(batch, tmp_path):
    def run(data, *flags, name="in.csv"):
        if data is not None:
            (tmp_path / name).write_text(data)
        return batch(*FLAGS, *flags, files=(name, "-o", "out"))

    return run


def answers(model, prompts, **settings):
    return generated(
        model, [{"prompt": each} for each in prompts], seed=1, temperature=1, max_tokens=6, **settings
    )


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_table_gives_the_prompts_reply_and_the_row(table, target, tmp_path, name):
    SAVERS[name](tmp_path / name)
    status, err = table(None, TEMPLATE, name=name)
    assert (status, "only data, and set nothing: 'seed'" in err) == (0, True)
    assert ("header of excel.csv is on line 3" in err) == (name == "excel.csv")
    replies = answers(target, [f"Shorten: {row['Review text']}" for row in ROWS])
    assert read(tmp_path / "out") == [
        {"id": row["id"], **reply, "columns": row} for row, reply in zip(ROWS, replies, strict=True)
    ]


def test_without_a_template_the_prompt_is_a_column(table, batch, target, tmp_path):
    assert table("Prompt,custom_id,choices\nRain?,a,b\n")[0] == 0
    [reply] = answers(target, ["Rain?"])
    assert read(tmp_path / "out") == [
        reply | {"columns": {"Prompt": "Rain?", "custom_id": "a", "choices": "b"}}
    ]
    row = {"messages": [{"role": "user", "content": "Rain?"}]}
    write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    assert batch(*FLAGS, files=("in.parquet", "-o", "chat"))[0] == 0
    assert read(tmp_path / "chat") == [reply | {"columns": row}]


@pytest.mark.parametrize(
    ("name", "data", "flags", "cause"),
    [
        (
            "in.csv",
            CSV,
            ["--prompt-template={text}"],
            "no column 'text', but has 'id', 'Review text', 'seed'",
        ),
        (
            "in.jsonl",
            json.dumps(ROWS[0]),
            ["--prompt-template={text}"],
            "but has 'id', 'Review text', 'seed'",
        ),
        ("in.csv", CSV, [], "no column 'prompt'"),
        ("in.csv", CSV, ["--prompt-template=prompt.txt"], "'prompt.txt' names no column"),
        *(
            ("in.csv", f"prompt,{name}\na,1\n", [], f"{name!r} is named like a setting")
            for name in ("temperature", "Seed", "stop", "Max tokens", "system", "System prompt", "messages")
        ),
        ("in.csv", CSV + "9,a,b,c\n", [TEMPLATE], "Line 5 of in.csv has 4 cells"),
        ("in.xlsx", "PK", [], "is a workbook"),
        ("in.txt", CSV, [TEMPLATE], "A table's name must end in .csv"),
        ("in.parquet", CSV, [TEMPLATE], "give a whole Parquet file"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_up(table, tmp_path, name, data, flags, cause):
    status, err = table(data, "-m", "./no-model", *flags, name=name)
    assert (status, err.count("\n"), cause in err) == (2, 1, True), err
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_parquet_says_so_if_its_extra_is_missing(table, monkeypatch):
    monkeypatch.delitem(sys.modules, "forerun.tools.batch.tables.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert 'pip install "forerun[parquet]"' in table("", name="in.parquet")[1]


def test_a_table_resumes_once_it_is_mended_and_saved_otherwise(table, tmp_path):
    (tmp_path / "prompt.txt").write_text("Shorten: {text}")
    assert table("text,method\na,1\n ,2\nc,3\n", "--prompt-template=prompt.txt")[0] == 1
    first, failed, third = (tmp_path / "out").read_text().splitlines()
    error = {
        "code": "invalid_request_error",
        "message": "The row's 'text' is empty; fill it in.",
    }
    assert json.loads(failed) == {"line": 3, "error": error, "columns": {"text": " ", "method": "2"}}

    mended = "sep=;\ntext;method;\na;1;\nb;2;\n\nc;3;\nd;4;\n"
    assert 'with --prompt-template "Shorten: {text}"' in table(mended, "--prompt-template=Cut: {text}")[1]
    assert "line 6 differs" in table(mended.replace("3", "03"), "--prompt-template=prompt.txt")[1]
    status, err = table(mended, "--prompt-template=Shorten: {text}")
    assert (status, "Resuming after 3 of 4 lines, and trying again 1" in err) == (0, True)
    assert (tmp_path / "out").read_text().splitlines()[:3:2] == [first, third]
    assert [record["columns"]["text"] for record in read(tmp_path / "out")] == [*"abcd"]


def test_a_lines_values_come_back_as_they_were_written(table, tmp_path):
    line = '{"a":\t12.50, "b": [1e400, 0.1000000000000000000001], "c": "é🙂\x7f"}'
    assert table(f'{line}\n{{"b": 1}}', "--prompt-template={a}", name="in.jsonl")[0] == 1
    first, second = (tmp_path / "out").read_text().splitlines()
    written = '{"a": 12.50, "b": [1e400, 0.1000000000000000000001], "c": "\\u00e9\\ud83d\\ude42\\u007f"}'
    assert first.endswith(f', "columns": {written}}}')
    assert "no column 'a', but has 'b'" in json.loads(second)["error"]["message"]


def test_under_a_schema_a_whole_answer_is_parsed(batch, tmp_path):
    model = scripted.save(tmp_path / "model", ["12", "34", ".50"])
    number = {"prompt": "a", "schema": {"type": "number"}}
    write(tmp_path / "in", [number, number | {"max_tokens": 1}, {"prompt": "a"}])
    assert batch("-m", model)[0] == 0
    assert [(each["text"], each.get("parsed", "none")) for each in read(tmp_path / "out")] == [
        ("1234.50", 1234.5),
        ("12", None),
        ("1234.50", "none"),
    ]
    assert '"parsed": 1234.50}' in (tmp_path / "out").read_text()


def test_only_the_template_writes_control_tokens_in_a_raw_prompt(table, target, tmp_path):
    with forerun.load(target, threads=1) as model:
        end = model._frontend.tokenizer.spelling(tiny.END)
        ids = [tiny.END, *(model.tokenize(letter, raw=True)[-1] for letter in f"a{end}b")]
    assert table(f"text\na{end}b\n", "--raw", f"--prompt-template={end}{{text}}")[0] == 0
    assert read(tmp_path / "out") == [answers(target, [ids])[0] | {"columns": {"text": f"a{end}b"}}]


@pytest.mark.parametrize("name", ["out.csv", "out.XLSX", "out.parquet"])
def test_jsonl_is_not_written_under_the_name_of_a_table(batch, tmp_path, name):
    (tmp_path / "in.csv").write_text(CSV)
    status, err = batch(TEMPLATE, files=("in.csv", "-o", name))
    assert (status, "give -o out.jsonl" in err, len([*tmp_path.iterdir()])) == (2, True, 1)
