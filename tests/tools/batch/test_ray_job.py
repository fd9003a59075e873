"""What the command does when a driver loses a node. `.ci/hosts` loses a real one."""

import pytest

from forerun.errors import ForerunError
from forerun.tools.batch import ray_job
from forerun.tools.batch.answering import Answered
from forerun.tools.batch.ray_job import Lost, RayJob, answer_on_ray

JOB = RayJob("head:1", None, [1, 4, *range(6, 12)], None, {}, None, None)


def test_a_new_driver_gets_just_the_lines_that_have_no_record(monkeypatch):
    running, notes = [], []

    def driver(job):
        assert not running
        running.append(job)
        try:
            yield Answered(job.left[:1], 64, "a" if job.left[0] < 6 else "b")
            yield Lost("c")
            yield Answered(job.left[1:], 64, "c")
        finally:
            running.clear()

    monkeypatch.setattr(ray_job, "_from_a_driver", driver)
    assert [line for each in answer_on_ray(JOB, notes.append) for line in each.records] == JOB.left
    assert "node c has left" in notes[0]
    assert notes[-2:] == [
        "The Ray node a answered 2 of the lines.",
        "The Ray node b answered 6 of the lines.",
    ]


def test_nodes_that_keep_dying_end_the_job(monkeypatch):
    monkeypatch.setattr(ray_job, "_from_a_driver", lambda job: (each for each in [Lost("a")]))
    with pytest.raises(ForerunError, match="lost 4 nodes in a row"):
        list(answer_on_ray(JOB, lambda note: None))
