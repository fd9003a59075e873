import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny

import forerun
from forerun.text.grammar import lark


@pytest.fixture
def model(tmp_path):
    with forerun.load(tiny.save(tmp_path, eos_token_id=tiny.END), draft="lookup", threads=1) as loaded:
        yield loaded


@pytest.fixture
def compiled(monkeypatch):
    schemas, real = [], lark.lark
    monkeypatch.setattr(
        lark, "lark", lambda wanted, *rest: schemas.append(wanted.schema) or real(wanted, *rest)
    )
    return schemas


def test_schemas_that_take_turns_are_each_compiled_once(model, compiled):
    for value in [1, 2, 3] * 3:
        assert model.generate("Hi", schema={"const": value}).text.strip() == str(value)
    assert len(compiled) == 3


def test_requests_that_arrive_together_compile_their_schema_once(model, compiled):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(300)}}
    together = threading.Barrier(6)

    def ask(_):
        together.wait()
        return model.generate("Hi", schema=schema, max_tokens=1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(6)))
    assert len(compiled) == 1


def test_only_the_latest_grammars_are_kept(model, compiled):
    for value in [*range(10, 20), 19, 10]:
        model.generate("Hi", schema={"const": value}, max_tokens=1)
    assert len(compiled) == 11
