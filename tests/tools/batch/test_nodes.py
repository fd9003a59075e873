import pytest
from support import tiny

from forerun import numerics
from forerun.errors import ForerunError
from forerun.loading.fingerprints import release_digest
from forerun.loading.progress import Progress
from forerun.tools.batch.identity import find_target
from forerun.tools.batch.nodes import check_nodes, share_out, with_absolute_paths
from forerun.tools.batch.worker import load_like

CPUS = {"head": 0, "small": 8, "large": 20}


def test_actors_are_as_wide_as_the_smallest_node_unless_told_otherwise():
    assert share_out(CPUS, None) == (8, {"small": 1, "large": 2})
    assert share_out(CPUS, 10) == (10, {"large": 2})
    with pytest.raises(ForerunError, match="largest Ray node has 20"):
        share_out(CPUS, 21)


def test_a_node_with_other_kernels_is_refused(monkeypatch):
    own = release_digest()
    monkeypatch.setattr(numerics, "NATIVE_SOURCES", "other kernels")
    with pytest.raises(ForerunError, match="node old has another Forerun"):
        check_nodes({"own": own, "old": release_digest.__wrapped__()})


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("own.py:draft", "{}/own.py:draft"),
        ("bigram:own.py", "bigram:{}/own.py"),
        ("model:Q8_0", "{}/model:Q8_0"),
        ("owner/name:Q8_0", "owner/name:Q8_0"),
        ("lookup", "lookup"),
    ],
)
def test_no_path_depends_on_the_folder_that_a_worker_starts_in(tmp_path, monkeypatch, draft, expected):
    monkeypatch.chdir(tmp_path)
    for name in ("own.py", "lookup"):
        (tmp_path / name).touch()
    (tmp_path / "model").mkdir()
    found = with_absolute_paths({"model": "model", "draft": draft, "adapter": None, "kv_cache_dir": "new"})
    assert [*found.values()] == [f"{tmp_path}/model", expected.format(tmp_path), None, f"{tmp_path}/new"]


def test_a_worker_with_another_model_at_the_same_path_is_refused(tmp_path, monkeypatch):
    loading = {"model": tiny.save(tmp_path), "engine": "auto", "revision": None}
    loading |= {"trust_remote_code": False, "context_length": None, "quantize": None}
    target = find_target(loading, Progress())
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert load_like(loading | {"draft": "lookup"}, target).run_by.startswith("portable")
    tiny.save(tmp_path, seed=1)
    with pytest.raises(ForerunError, match="has other files"):
        load_like(loading, target)
