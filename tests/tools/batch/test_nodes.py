from dataclasses import replace

import pytest
from support import tiny

from forerun.errors import ForerunError
from forerun.loading.progress import Progress
from forerun.tools.batch.identity import find_target
from forerun.tools.batch.nodes import check_nodes, share_out, this_node
from forerun.tools.batch.worker import load_like

CPUS = {"head": 0, "small": 8, "large": 20}


def test_actors_are_as_wide_as_the_smallest_node_unless_told_otherwise():
    assert share_out(CPUS, None) == (8, {"small": 1, "large": 2})
    assert share_out(CPUS, 10) == (10, {"large": 2})
    with pytest.raises(ForerunError, match="largest Ray node has 20"):
        share_out(CPUS, 21)


def test_a_node_with_another_release_is_refused():
    own = this_node()
    with pytest.raises(ForerunError, match="node old has another Forerun"):
        check_nodes([own, replace(own, name="old", code="other")])


def test_a_worker_with_another_model_at_the_same_path_is_refused(tmp_path, monkeypatch):
    loading = {"model": tiny.save(tmp_path), "engine": "auto", "revision": None}
    loading |= {"trust_remote_code": False, "context_length": None, "quantize": None}
    target = find_target(loading, Progress())
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert load_like(loading | {"draft": "lookup"}, target).run_by.startswith("portable")
    tiny.save(tmp_path, seed=1)
    with pytest.raises(ForerunError, match="has other files"):
        load_like(loading, target)
