import json
from copy import copy
from dataclasses import replace

import pytest

import forerun
from forerun.tools.batch import answering
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.lines import Line


@pytest.fixture
def frontend(target):
    with forerun.load(target, threads=1) as model:
        yield model._frontend


def lines(count, taken=None):
    for index in range(count):
        if taken is not None:
            taken.append(index)
        yield Line(index + 1, "", json.dumps({"id": index, "prompt": "a"}).encode())


def submitting(frontend, submit):
    other = copy(frontend)
    other.submit = submit
    return other


def answer(frontend, given, tokens=1):
    return answering.answer(frontend, given, Defaults({"max_tokens": tokens}))


def rows(groups):
    return [json.loads(record.data) for group in groups for record in group.records]


def test_a_slow_line_holds_up_the_output_but_not_the_loop(frontend):
    waiting = []

    def submit(jobs, handle):
        """The first line runs only after the last has been submitted."""
        waiting.append((jobs, handle))
        if len(waiting) > 1:
            frontend.submit(jobs, handle)
        if len(waiting) == 200:
            frontend.submit(*waiting[0])

    groups = list(answer(submitting(frontend, submit), lines(200)))
    assert [row["id"] for row in rows(groups)] == list(range(200))
    assert len(groups[0].records) > 150


def test_records_behind_a_slow_line_take_bounded_memory(frontend, monkeypatch):
    monkeypatch.setattr(answering, "_HELD_BYTES", 1000)
    taken = []

    def given():
        yield from lines(1)
        for index in range(10_000):
            taken.append(index)
            yield Line(index + 2, "", b"bad")

    first = next(answer(frontend, given())).records
    assert 2 < len(first) == 1 + len(taken) < 20


def test_the_input_is_read_as_needed_and_closing_cancels(frontend):
    taken, submitted = [], []

    def submit(jobs, handle):
        submitted.append(handle)
        if len(submitted) == 1:
            frontend.submit(jobs, handle)

    groups = answer(submitting(frontend, submit), lines(10_000, taken))
    next(groups)
    groups.close()
    assert len(taken) <= 40
    assert [handle.cancelled for handle in submitted] == [False] + [True] * (len(taken) - 1)


def test_a_fault_in_the_loop_fails_only_its_own_line(frontend):
    submitted = []

    broken = object()  # as a parser, it fails at the first token

    def submit(jobs, handle):
        submitted.append(handle)
        if len(submitted) == 2:
            jobs = [replace(jobs[0], shape=replace(jobs[0].shape, parser=lambda key: broken))]
        frontend.submit(jobs, handle)

    found = rows(answer(submitting(frontend, submit), lines(3), tokens=4))
    assert [len(row.get("token_ids", ())) for row in found] == [4, 0, 4]
    assert (found[1]["line"], found[1]["error"]["code"]) == (2, "server_error")
