from dataclasses import replace

import pytest
from support import tiny

from forerun.api.found import Progress
from forerun.errors import ForerunError
from forerun.tools.batch.identity import Target, find_target
from forerun.tools.batch.nodes import check_nodes, share_out, this_node
from forerun.tools.batch.worker import load_like

CPUS = {"head": 0, "small": 8, "large": 20}


def test_actors_are_as_wide_as_the_smallest_node_unless_told_otherwise():
    assert share_out(CPUS, None) == (8, {"small": 1, "large": 2})
    assert share_out(CPUS, 10) == (10, {"large": 2})
    with pytest.raises(ForerunError, match="largest Ray node has 20"):
        share_out(CPUS, 21)


def test_a_node_with_other_kernels_or_another_release_is_refused():
    own = this_node()
    old = replace(own, name="old", instruction_sets=["portable"])
    check_nodes([own, old], Target("", "cpu", "portable"))
    check_nodes([own, old], Target("", "transformers", None))
    with pytest.raises(ForerunError, match=r"old cannot run the avx2 kernels.*FORERUN_ISA=portable"):
        check_nodes([old, own], Target("", "cpu", "avx2"))
    with pytest.raises(ForerunError, match="has another Forerun"):
        check_nodes([replace(own, code="other")], Target("", "cpu", "portable"))


def test_a_worker_with_another_model_at_the_same_path_is_refused(tmp_path, isa):
    loading = {"model": tiny.save(tmp_path), "engine": "auto", "revision": None}
    loading |= {"trust_remote_code": False, "context_length": None, "quantize": None}
    target = find_target(loading, Progress())
    assert target.instruction_set == isa
    tiny.save(tmp_path, seed=1)
    with pytest.raises(ForerunError, match="has other files"):
        load_like(loading, target)
