"""A row's logits are the same bits however it is run."""

from itertools import cycle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import families, fp8, tiny
from support.blocks import random_blocks
from support.table import check_drafted_together, decode, request

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu._native import Machine
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.models.checkpoint import Checkpoint, read_checkpoint
from forerun.models.derived import filled
from forerun.models.families import expected_tensors, read_graph
from forerun.models.graph import BLOCK_TYPES

VARIANTS = {
    "bf16": ({}, None),
    "f16 with biases": ({"dtype": np.float16, "attention_bias": True, "mlp_bias": True}, None),
    "f32 tied": ({"dtype": np.float32, "tie_word_embeddings": True, "num_key_value_heads": 6}, None),
    "two blocks of inputs": ({"dtype": ml_dtypes.bfloat16, "intermediate_size": 2101, "head_dim": 70}, None),
    "8 bits": ({"intermediate_size": 2101}, 8),
    "5 bits": ({}, 5),
    "4 bits": ({"num_key_value_heads": 1}, 4),
}


@pytest.fixture(params=[*families.TEXT_ONLY, "ministral3", "mixtral moe", "phi3"])
def family(request):
    return families.saved(request.param)


def engine(source, threads=1, bits=None):
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source)
    return CpuEngine(read_graph(checkpoint), start_machine(threads), bits)


def in_blocks(types):
    """A Llama whose matrices take these types in turn."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
    config, turns = tiny.CONFIG | sizes | {"num_hidden_layers": 1 + (len(types) > 1)}, cycle(types)
    tensors = {
        name: random_blocks(next(turns), *shape, seed) if len(shape) > 1 else filled(*shape)
        for seed, (name, shape) in enumerate(expected_tensors(config).items())
    }
    return Checkpoint(Path(), config, {}, tensors)


def last_logits(model, cache, tokens):
    [logits] = model.run([Rows(cache, tokens, chain_parents(len(tokens)), 1)])
    cache.keep(range(len(tokens)))
    return logits.row(0).tobytes()


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_format_changes_a_bit(tmp_path, isa, variant):
    fields, bits = VARIANTS[variant]
    check_trees_threads_chunks_and_batches(tiny.save(tmp_path, **fields), bits)


def test_fp8_changes_no_bit(tmp_path, isa):
    source = tiny.save(tmp_path / "source", intermediate_size=390, num_hidden_layers=1)
    check_trees_threads_chunks_and_batches(fp8.save(source, tmp_path)[0])


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_no_block_type_changes_a_bit(dtype):
    check_trees_threads_chunks_and_batches(in_blocks([dtype]))


def test_no_mix_of_block_types_changes_a_bit(isa):
    check_trees_threads_chunks_and_batches(in_blocks(BLOCK_TYPES))


@pytest.mark.parametrize("variant", [*VARIANTS, "blocks", "fp8"])
def test_stripes_and_a_single_stream_give_the_same_bits_from_as_many_bytes(tmp_path, isa, variant):
    """A CPU uses only one of the two, so no other test here reaches the other."""
    fields, bits = VARIANTS.get(variant, (None, None))
    source = in_blocks(BLOCK_TYPES) if fields is None else read_checkpoint(tiny.save(tmp_path, **fields))
    if variant == "fp8":
        source = read_checkpoint(fp8.save(tiny.save(tmp_path / "source", hidden_size=300), tmp_path)[0])
    found = []
    for striped in (True, False):
        model = CpuEngine(read_graph(source), Machine(isa, 2, striped), bits)
        cache = model.open()
        logits = [last_logits(model, cache, part) for part in (range(40), [1], range(5))]
        found.append((logits, model.read_weights()))
    assert found[0] == found[1]


def test_no_family_changes_a_bit(family, isa):
    check_trees_threads_chunks_and_batches(family)


@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma4 moe"])
def test_no_quantized_family_changes_a_bit(name):
    check_trees_threads_chunks_and_batches(families.saved(name), 4)


def check_trees_threads_chunks_and_batches(folder, bits=None):
    rng = np.random.default_rng(1)
    # The replies cross the edges of a vector, a group and a page.
    prompts = [rng.integers(0, 259, length).tolist() for length in (1, 13, 110, 245)]
    settings = [{"temperature": 0.9 * (i % 2), "seed": i} for i in range(4)]
    alone = engine(folder, 1, bits)
    plain = [decode(alone, prompt, 30, **each) for prompt, each in zip(prompts, settings, strict=True)]
    for threads, chunk in [(1, 1), (2, 7), (3, 72), (7, 300)]:
        model = engine(folder, threads, bits)
        requests = [
            request(model, prompt, 30, **each) for prompt, each in zip(prompts, settings, strict=True)
        ]
        check_drafted_together(model, chunk, requests, plain, accepted=6)


def test_every_node_of_a_tree_grown_over_several_passes_equals_its_chain(family):
    model, rng = engine(family, 2), np.random.default_rng(2)
    prompt = rng.integers(0, 259, 120).tolist()
    cache = model.open()
    last_logits(model, cache, prompt)
    paths, rows = [], []
    for count in (1, 5, 14, 27):
        parents = [int(rng.integers(-1, len(paths) + i)) for i in range(count)]
        tokens = rng.integers(0, 259, count).tolist()
        for token, parent in zip(tokens, parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else []), token])
        [logits] = model.run([Rows(cache, tokens, parents, count)])
        rows += [logits.row(i).tobytes() for i in range(count)]
    assert rows == [last_logits(model, model.open(), prompt + path) for path in paths]


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3.5 moe", "long window"])
def test_64_threads_change_no_bit_of_a_long_context(name, isa):
    """Past two pages, threads that lack tiles share the stages of attention."""
    prompt, found = np.random.default_rng(3).integers(0, 259, 700).tolist(), []
    for threads in (1, 8, 64):
        model = engine(families.saved(name), threads)
        cache = model.open()
        found.append([last_logits(model, cache, part) for part in (prompt, [1], [2, 3, 4])])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("length", [0, 50, 128, 139, 140])
def test_a_fork_and_its_origin_never_see_each_others_writes(family, length):
    model, prompt = engine(family), list(range(140))
    origin = model.open()
    last_logits(model, origin, prompt)
    fork = origin.fork(length)
    forgotten = family.name in families.RECURRENT and length < 140
    assert fork.length == origin.reach(length) == (0 if forgotten else length)
    last_logits(model, fork, [*prompt[fork.length : length], 9, 9])
    last_logits(model, origin, [4, 4])
    assert last_logits(model, origin, [5]) == last_logits(model, model.open(), [*prompt, 4, 4, 5])
    origin.close()
    assert last_logits(model, fork, [5]) == last_logits(model, model.open(), [*prompt[:length], 9, 9, 5])


def test_a_window_bounds_its_cache_and_a_fork_behind_it_starts_over():
    model, prompt = engine(families.saved("long window")), [i % 259 for i in range(900)]
    assert model.kv_cache_bytes(128, 60) < model.kv_cache_bytes(1024, 60) == model.kv_cache_bytes(100_000, 60)
    cache = model.open()
    for start in range(0, 900, 60):
        last_logits(model, cache, prompt[start : start + 60])
    # Of 900 tokens it holds the last 300 and 128 more, in whole pages: those from 384 on.
    assert [cache.reach(length) for length in (100, 682, 683, 899)] == [0, 0, 683, 899]
    assert last_logits(model, cache.fork(683), [7]) == last_logits(model, model.open(), [*prompt[:683], 7])


@pytest.mark.parametrize("name", ["qwen3 moe", "qwen3.5", "lfm2 moe"])
def test_nan_stays_in_its_branch_through_experts_and_recurrent_layers(name, tmp_path):
    def damage(tensors):
        tensors["model.embed_tokens.weight"][7] = np.nan

    model = engine(families.edited(name, tmp_path, damage))
    cache = model.open()
    [logits] = model.run([Rows(cache, [1, 7, 2, 3], [-1, 0, 0, 1], 4)])
    assert np.isnan(logits.row(3)).all()
    cache.keep([0, 2])
    assert last_logits(model, cache, [4]) == last_logits(model, model.open(), [1, 2, 4])


def test_a_draft_token_with_nan_reaches_neither_its_siblings_nor_later_rows(tmp_path, isa):
    model = engine(
        tiny.save(tmp_path, edit=lambda tensors: tensors["model.embed_tokens.weight"][7].fill(np.nan))
    )
    cache = model.open()
    [logits] = model.run([Rows(cache, [1, 7, 2, 3, 7], [-1, 0, 0, 1, 0], 5)])
    assert np.isnan(logits.row(3)).all()
    assert logits.row(2).tobytes() == last_logits(model, model.open(), [1, 2])
    cache.keep([0, 2])
    assert last_logits(model, cache, [4]) == last_logits(model, model.open(), [1, 2, 4])
