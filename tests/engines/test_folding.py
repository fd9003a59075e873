"""bf16 weights keep their values where the kernels fold them into twelve bits, and so do their products."""

import ml_dtypes
import numpy as np
import pytest

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.models import graph as op
from forerun.models.derived import constant, floats

OUTPUTS, INPUTS = 69, 2150  # two blocks of inputs, and the last panel and group part empty


def weights(kind, scale=0.02):
    rng = np.random.default_rng(0)
    values = rng.normal(0, scale, (OUTPUTS, INPUTS))
    if kind == "strays":
        rows, columns = rng.integers(OUTPUTS, size=100), rng.integers(INPUTS, size=100)
        values[rows, columns] *= 2.0 ** rng.choice([-60, -20, 9], 100)
        values[[0, -1], [0, -1]] = 300 * scale
    elif kind == "pruned":
        values *= rng.random(values.shape) < 0.5
    elif kind == "dead rows":
        values[::3] *= 1e-9
    return constant(values.astype(ml_dtypes.bfloat16).view(np.uint16))


def run(engine, tokens):
    return engine.run([Rows(engine.open(), tokens, chain_parents(len(tokens)), len(tokens))])[0].rows


def product(x, *matrices):
    """The sum of the matrices' products, made in one step."""
    projections = [op.Projection(each, f"y{i}") for i, each in enumerate(matrices)]
    sums = [op.Add(each.out, projections[-1].out) for each in projections[:-1]]
    operations = [op.Embed(constant(x), "x"), op.Linear("x", projections), *sums]
    return CpuEngine(op.Graph(operations, OUTPUTS, 99), start_machine(2))


@pytest.mark.parametrize("scale", [1e-37, 0.02, 1e33])
@pytest.mark.parametrize("kind", ["normal", "strays", "pruned", "dead rows"])
def test_every_weight_keeps_its_value(isa, kind, scale):
    weight = weights(kind, scale)
    engine = CpuEngine(op.Graph([op.Embed(weight, "x")], INPUTS, 99), start_machine(2))
    assert np.array_equal(run(engine, range(OUTPUTS)), floats(weight))


@pytest.mark.parametrize("kinds", [["strays"], ["pruned"], ["dead rows", "strays"], ["strays", "dead rows"]])
def test_a_product_is_right_and_has_the_same_bits_in_any_tile(isa, kinds):
    """The input is whole numbers, which rounding to bf16 leaves alone."""
    matrices = [weights(kind) for kind in kinds]
    x = np.random.default_rng(1).integers(-127, 128, (27, INPUTS)).astype(np.float32)
    engine, expected = product(x, *matrices), sum(x.astype(float) @ floats(each).T for each in matrices)
    alone = np.concatenate([run(engine, [row]) for row in range(len(x))])
    assert np.abs(alone - expected).max() < 1e-5 * np.abs(expected).max()
    for rows in (*range(2, 14), 27):
        assert run(engine, range(rows)).tobytes() == alone[:rows].tobytes()


@pytest.mark.parametrize("kind", ["normal", "strays", "pruned", "dead rows"])
def test_only_a_matrix_with_few_strays_is_folded(isa, kind):
    x = np.ones((1, INPUTS), np.float32)
    halves = product(x, constant(np.zeros((OUTPUTS, INPUTS), np.float16))).read_weights()
    folded = isa == "avx512bf16" and kind != "dead rows"
    assert product(x, weights(kind)).read_weights() == halves * (0.75 if folded else 1)
