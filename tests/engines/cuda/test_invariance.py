"""A row's logits are the same bits however it is run."""

import ml_dtypes
import numpy as np
import pytest
from support import families, gpu, tiny
from support.table import check_drafted_together, decode, request

from forerun.decoding.engine import KEPT, Rows, chain_parents
from forerun.engines.cuda import plan

VARIANTS = {
    "bf16, split sums": {"dtype": ml_dtypes.bfloat16, "hidden_size": 272, "intermediate_size": 400},
    "wide heads": {"dtype": np.float16, "head_dim": 260, "num_attention_heads": 2, "num_hidden_layers": 1},
}


@pytest.fixture(params=[*gpu.DENSE, *VARIANTS])
def family(request, tmp_path):
    name = request.param
    return gpu.engine(tiny.save(tmp_path, **VARIANTS[name]) if name in VARIANTS else families.saved(name))


def check_tree(model, length, counts):
    """A tree grows over several passes beside another cache's prompt, and then keeps its deepest path."""
    rng, prompt = np.random.default_rng(2), gpu.tokens(length)
    cache, _ = gpu.read(model, prompt)
    alone, paths, found, expected = {KEPT: cache.fork(length)}, {KEPT: []}, [], []
    tokens = gpu.tokens(sum(counts), seed=1)
    for count in counts:
        rows = range(len(found), len(found) + count)
        parents = [int(rng.integers(max(KEPT, row - 4), row)) for row in rows]
        company = Rows(model.open(), gpu.tokens(27), chain_parents(27), 27)
        _, logits = model.run([company, Rows(cache, tokens[rows.start : rows.stop], parents, count)])
        for row, parent in zip(rows, parents, strict=True):
            paths[row] = [*paths[parent], row]
            alone[row], bits = gpu.read(model, [tokens[row]], alone[parent].fork(alone[parent].length))
            found.append(logits.row(row - rows.start).tobytes())
            expected.append(bits)
    assert found == expected
    assert len(set(found)) == len(found)
    deepest = max(paths.values(), key=len)
    assert deepest != list(range(len(deepest)))
    cache.keep(deepest)
    assert gpu.read(model, [9], cache)[1] == gpu.read(model, [*prompt, *(tokens[i] for i in deepest), 9])[1]


def test_each_node_of_a_tree_across_a_page_equals_its_own_pass(tmp_path):
    check_tree(gpu.engine(gpu.one_layer(tmp_path, intermediate_size=260)), 126, (1, 5))


@pytest.mark.large
def test_no_family_changes_a_bit_of_a_tree(family):
    check_tree(family, 62 if gpu.INTERPRETED else 254, (1, 12) if gpu.INTERPRETED else (1, 5, 14, 47))


@pytest.mark.large
def test_every_split_of_a_long_context_changes_no_bit(tmp_path):
    check_tree(gpu.engine(gpu.one_layer(tmp_path, max_position_embeddings=1200)), 1086, (3, 9))


@pytest.mark.large
def test_no_family_changes_a_bit_of_a_reply_for_drafts_chunks_or_batches(family):
    lengths, new, chunks = ((1, 29), 6, [16]) if gpu.INTERPRETED else ((1, 13, 110, 245), 30, [1, 7, 72, 300])
    cases = [
        (gpu.tokens(n, n), new, {"temperature": 0.9 * (i % 2), "seed": i}) for i, n in enumerate(lengths)
    ]
    plain = [decode(family, prompt, count, **settings) for prompt, count, settings in cases]
    for chunk in chunks:
        requests = [request(family, prompt, count, **settings) for prompt, count, settings in cases]
        check_drafted_together(family, chunk, requests, plain, accepted=1)


def test_a_draft_token_with_nan_reaches_neither_its_siblings_nor_later_rows(tmp_path):
    folder = gpu.one_layer(
        tmp_path, edit=lambda tensors: tensors["model.embed_tokens.weight"][7].fill(np.nan)
    )
    model = gpu.engine(folder)
    cache = model.open()
    [logits] = model.run([Rows(cache, [1, 7, 2, 3, 7], [-1, 0, 0, 1, 2], 5)])
    assert np.isnan(logits.row(3)).all()
    cache.keep([0, 2])
    # The buffers' next rows still hold NaN, as the padding of these passes.
    assert gpu.read(model, [4], cache)[1] == gpu.read(model, [1, 2, 4])[1]
    assert logits.row(2).tobytes() == gpu.read(model, [1, 2])[1]
    assert np.isfinite(logits.row(2)).all()


@pytest.mark.large
@pytest.mark.parametrize("length", [0, 50, 128, 139, 140])
def test_a_fork_and_its_origin_never_see_each_others_writes(tmp_path, length):
    model, prompt = gpu.engine(gpu.one_layer(tmp_path)), gpu.tokens(140)
    origin, _ = gpu.read(model, prompt)
    fork, _ = gpu.read(model, [9, 9], origin.fork(length))
    assert gpu.read(model, [4, 4], origin)[1] == gpu.read(model, [*prompt, 4, 4])[1]
    origin.close()
    assert gpu.read(model, [5], fork)[1] == gpu.read(model, [*prompt[:length], 9, 9, 5])[1]


@pytest.mark.large
def test_a_fork_reads_no_page_that_a_window_has_dropped(tmp_path):
    model = gpu.engine(gpu.one_layer(tmp_path, model_type="mistral", sliding_window=70))
    prompt = gpu.tokens(340)
    cache, _ = gpu.read(model, prompt)
    assert [cache.reach(length) for length in (196, 197)] == [0, 197]
    assert gpu.read(model, [7], cache.fork(197))[1] == gpu.read(model, [*prompt[:197], 7])[1]


@pytest.mark.large
def test_a_pass_that_outgrows_its_plan_is_cut_and_changes_no_bit(tmp_path, monkeypatch):
    folder, prompt = gpu.one_layer(tmp_path, max_position_embeddings=60), gpu.tokens(60)
    passes = []
    for spare in (10_000, 0):
        monkeypatch.setattr(plan, "_SPARE_ENTRIES", spare)
        model = gpu.engine(folder)
        [logits] = model.run([Rows(model.open(), prompt, chain_parents(60), 50)])
        passes.append([logits.row(i).tobytes() for i in range(50)])
    assert passes[0] == passes[1]
    assert model._program.plan.parts.counts[0] < 60
