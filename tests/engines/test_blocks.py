"""GGUF's quantized types keep every weight's value, and their products are right and invariant."""

from dataclasses import replace

import numpy as np
import pytest
from support.blocks import block_size, random_blocks, set_scales
from support.graphs import ending_in

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.lowering import pass_bytes
from forerun.engines.cpu.machine import start_machine
from forerun.models import graph as op
from forerun.models.derived import constant, floats

pytestmark = pytest.mark.parametrize("dtype", op.BLOCK_TYPES)


def awkward(dtype):
    """Two blocks of inputs, the last panel part empty, and for small blocks the last nest too."""
    return random_blocks(dtype, 37, 2304 if block_size(dtype)[0] == 256 else 2144)


def run(operations, tokens, bits=None, together=None):
    engine = CpuEngine(ending_in("y", operations, 37, 64), start_machine(2), bits)
    found = []
    for first in range(0, len(tokens), together or len(tokens)):
        part = tokens[first : first + (together or len(tokens))]
        [logits] = engine.run([Rows(engine.open(), part, chain_parents(len(part)), len(part))])
        found += list(logits.rows)
    return np.array(found)


def product(x, weight, **how):
    operations = [op.Embed(constant(x), "x"), op.Linear("x", [op.Projection(weight, "y")])]
    return run(operations, range(len(x)), **how)


def test_every_weight_equals_the_gguf_packages(dtype, isa):
    weight = awkward(dtype)
    engine = CpuEngine(ending_in("x", [op.Embed(weight, "x")], weight.shape[1], 64), start_machine(2))
    [logits] = engine.run([Rows(engine.open(), range(37), chain_parents(37), 37)])
    assert np.array_equal(logits.rows, floats(weight))


def test_the_weights_take_about_their_stored_size(dtype, isa):
    weight = random_blocks(dtype, 64, 512)
    operations = [
        op.Embed(constant(np.ones((1, 512), np.float32)), "x"),
        op.Linear("x", [op.Projection(weight, "y")]),
    ]
    held = CpuEngine(ending_in("y", operations, 64, 64), start_machine(1)).read_weights()
    assert 1 <= held / weight.nbytes <= (1.22 if dtype == "IQ3_S" else 1.11)


def test_a_product_loses_only_the_rounding_of_its_input(dtype, isa):
    """Whole numbers up to 127, which rounding leaves alone."""
    weight = awkward(dtype)
    x = np.random.default_rng(1).integers(-127, 128, (13, weight.shape[1])).astype(np.float32)
    x[:, ::32] = 127
    expected = x.astype(float) @ floats(weight).T
    assert np.abs(product(x, weight) - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_levels_overflow_no_short_sum(dtype, isa, byte):
    blocks = awkward(dtype).read().copy()
    blocks[:] = byte
    size = block_size(dtype)[1]
    if dtype == "MXFP4":
        blocks[:, ::size] = 127
    else:
        set_scales(blocks.reshape(-1, size), dtype, 0.5)
    weight = replace(awkward(dtype), read=lambda: blocks)
    x = np.array([[127], [-127]], np.float32).repeat(weight.shape[1], 1)
    assert product(x, weight) == pytest.approx(x.astype(float) @ floats(weight).T, rel=1e-5)


def test_an_outlier_costs_the_other_groups_nothing_up_to_eight_times_their_size(dtype, isa):
    weight, rng = awkward(dtype), np.random.default_rng(4)
    x = rng.integers(-127, 128, (5, weight.shape[1] // 32, 32)).astype(np.float32)
    x[..., 0] = 127
    steps = rng.integers(1, 9, (*x.shape[:2], 1))
    steps[:, ::8] = 8
    x = (x * steps).astype(np.float32).reshape(5, -1)
    expected = x.astype(float) @ floats(weight).T
    assert np.abs(product(x, weight) - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_row_has_the_same_bits_in_a_tile_of_any_size(dtype, isa):
    weight = awkward(dtype)
    x = np.random.default_rng(2).normal(0, 1, (19, weight.shape[1])).astype(np.float32)
    alone = product(x, weight, together=1)
    for together in (*range(2, 14), 19):
        assert product(x, weight, together=together).tobytes() == alone.tobytes()


@pytest.mark.parametrize("place", [0, 13, 2143])
def test_a_nan_in_the_input_is_not_rounded_to_a_number(dtype, isa, place):
    weight = awkward(dtype)
    x = np.ones((2, weight.shape[1]), np.float32)
    x[0, place] = np.nan
    damaged, sound = product(x, weight)
    assert np.isnan(damaged).all()
    assert np.isfinite(sound).all()


def test_a_drafter_rounds_only_what_that_makes_much_smaller(dtype):
    weight = awkward(dtype)
    graph = op.Graph([op.Linear("x", [op.Projection(weight, "y")])], 37, 64)
    x = np.random.default_rng(3).normal(0, 1, (2, weight.shape[1])).astype(np.float32)
    rounded = dtype in ("Q8_0", "Q5_1", "Q6_K")
    assert pass_bytes(graph, 8) == weight.nbytes
    assert pass_bytes(graph, 4) == (37 * weight.shape[1] * 18 // 32 if rounded else weight.nbytes)
    assert np.array_equal(product(x, weight, bits=4), product(x, constant(floats(weight)), bits=4)) == rounded
