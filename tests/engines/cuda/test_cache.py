"""What the engine does around its kernels."""

import pytest
import torch
from support import gpu

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cuda.cache import Layout, PagedCache, Shelf
from forerun.errors import EngineError


def kept(length, window):
    cache = PagedCache(Layout([Shelf(window, 4, 3)], torch.float16, torch.device("cpu"), 1000))
    cache.extend(chain_parents(length))
    cache.keep(range(length))
    return cache


def test_a_window_bounds_its_cache_and_a_fork_behind_it_starts_over():
    cache = kept(900, window=300)
    page = 3 * 128 * 8 * 2
    assert sum(map(bool, cache.addresses())) * page == cache.layout.bytes(100_000, 60) == 5 * page
    assert [cache.fork(length).length for length in (100, 682, 683, 899)] == [0, 0, 683, 899]


def test_a_fork_shares_the_full_pages_and_no_other():
    cache = kept(300, window=1000)
    fork = cache.fork(290)
    assert [a == b for a, b in zip(cache.addresses(), fork.addresses(), strict=True)] == [True, True, False]


@pytest.mark.parametrize("path", [[1], [0, 1, 2], [0, 3], [-1]])
def test_only_a_path_can_be_kept(path):
    cache = kept(5, window=1000)
    cache.extend([-1, 0, 0])
    with pytest.raises(ValueError, match="must form a path"):
        cache.keep(path)


def test_a_pass_that_fails_changes_no_cache(tmp_path, monkeypatch):
    model = gpu.engine(gpu.one_layer(tmp_path))
    sound, other = Rows(model.open(), [1, 2], [-1, 0], 1), model.open()
    faults = {
        "another model": Rows(kept(0, 9), [1], [-1], 1),
        "twice": sound,
        "a token and a parent": Rows(other, [1], [], 1),
        "more rows are wanted": Rows(other, [1], [-1], 2),
        "out of range": Rows(other, [259], [-1], 1),
        "an earlier row": Rows(other, [1, 2], [-1, 1], 1),
        "beyond the context": Rows(other, [1] * 401, chain_parents(401), 1),
    }
    for message, faulty in faults.items():
        with pytest.raises(ValueError, match=message):
            model.run([sound, faulty])
        assert sound.kv_cache.parents == other.parents == []

    def full(*shape, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(EngineError, match=r"no memory left.*cache_gb"):
        model.run([sound, Rows(other, [1], [-1], 1)])
    assert sound.kv_cache.parents == other.parents == []
