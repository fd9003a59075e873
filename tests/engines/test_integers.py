"""The 16-bit product follows its contract bit for bit, and none of its integer sums overflows."""

import ml_dtypes
import numpy as np
import pytest
from support import fp8
from support.graphs import ending_in

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu._native import Machine
from forerun.engines.cpu.engine import CpuEngine
from forerun.models import graph as op
from forerun.models.derived import constant, floats

OUTPUTS, INPUTS, SPAN = 69, 2150, 256  # two blocks of inputs, and the last panel, span and group part empty
STORAGES = {
    "fp16": (np.float16, False),
    "bf16": (ml_dtypes.bfloat16, False),
    "12 bits": (ml_dtypes.bfloat16, True),
}


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


def stored(values, dtype):
    rounded = np.asarray(values).astype(dtype)
    return constant(rounded if dtype == np.float16 else rounded.view(np.uint16))


def run(operations, width, count, isa, packed=True):
    engine = CpuEngine(ending_in("y", operations, width, 999), Machine(isa, 2, packed=packed))
    return engine.run([Rows(engine.open(), range(count), chain_parents(count), count)])[0].rows


def product(x, weight, isa, packed):
    operations = [op.Embed(constant(x), "x"), op.Linear("x", [op.Projection(weight, "y")])]
    return run(operations, weight.shape[0], len(x), isa, packed)


def spans(values, size=SPAN):
    return np.pad(values, [(0, 0), (0, -values.shape[1] % size)]).reshape(len(values), -1, size)


def normalizer(parts):
    """The power of two that takes each span's largest magnitude into [2, 4)."""
    return np.ldexp(np.float32(4), -np.frexp(np.maximum(np.abs(parts).max(-1), 2.0**-100))[1])


def whole_weights(values, size=SPAN):
    parts = spans(values, size)
    up = normalizer(parts)
    squares = np.cumsum(np.square(parts * up[..., None]), -1, np.float32)[..., -1]
    factor = up * 2.0**12 / 2.0 ** sum(squares * 4.0**bits > 65520**2 for bits in (10, 11, 12))
    return np.rint(parts * factor[..., None]).astype(np.int64), 1 / factor


def whole_inputs(x):
    parts = spans(x)
    up = normalizer(parts)
    parts = parts * up[..., None]
    sums = np.cumsum(np.square(parts).reshape(*up.shape, -1, 16), -2, np.float32)[..., -1, :]
    for half in (8, 4, 2, 1):
        sums = sums[..., :half] + sums[..., half:]
    length = np.sqrt(np.maximum(sums[..., 0], 4))
    return np.rint(parts * (32752 / length)[..., None]).astype(np.int64), length / 32752 / up


def contract(x, values):
    """With 64-bit sums. Also gives the largest of them."""
    (weights, scales), (inputs, units) = whole_weights(values), whole_inputs(x)
    dots = np.einsum("rsk,osk->sro", inputs, weights)
    total = np.zeros(dots.shape[1:], np.float32)
    for dot, unit, scale in zip(dots, units.T, scales.T, strict=True):
        total += dot.astype(np.float32) * unit[:, None] * scale.astype(np.float32)
    return total, np.abs(dots).max()


def extreme(rng, count):
    """Rows that near a bound: flat, with spikes, or of a length just within a power of two."""
    rows = rng.choice([-1.0, 1.0], (count, INPUTS))
    for row in rows:
        row *= rng.random(INPUTS) < rng.choice([1, 1, 1, 0.25, 1 / 16, 1 / 256])
        row *= rng.choice([1, 0.996, 0.9995, 0.999, 1.004, 1.41, rng.uniform(1, 2)]) * 2.0 ** rng.integers(
            -8, 8
        )
        row *= rng.choice([1, 1, rng.lognormal(0, 1)]) * (
            rng.lognormal(0, 1, INPUTS) if rng.random() < 0.2 else 1
        )
    return rows


@pytest.mark.parametrize("seed", range(3))
def test_no_sum_overflows_where_inputs_line_up_with_extreme_weights(isa, storage, seed):
    rng, (dtype, packed) = np.random.default_rng(seed), storage
    weight = stored(extreme(rng, OUTPUTS), dtype)
    x = (
        floats(weight) * rng.choice([-1, 1], (OUTPUTS, 1)) * 10.0 ** rng.integers(-20, 20, (OUTPUTS, 1))
    ).astype(np.float32)
    expected, largest = contract(x, floats(weight))
    assert 0.99 * 2**31 < largest < 2**31
    assert np.array_equal(product(x, weight, isa, packed), expected)


def test_a_row_has_the_contracts_bits_in_a_tile_of_any_size(isa, storage):
    rng, (dtype, packed) = np.random.default_rng(3), storage
    weight = stored(rng.standard_t(3, (OUTPUTS, INPUTS)) / 50, dtype)
    x = rng.standard_t(2, (27, INPUTS)).astype(np.float32)
    x[5] = 0
    expected, true = contract(x, floats(weight))[0], x.astype(float) @ floats(weight).T
    assert np.linalg.norm(expected - true) < 3e-4 * np.linalg.norm(true)
    for rows in (*range(1, 14), 27):
        assert np.array_equal(product(x[:rows], weight, isa, packed), expected[:rows])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("scale", [1e-25, 0.02, 1e37])
def test_a_bf16_weight_keeps_its_value_unless_it_is_tiny_beside_its_span(isa, packed, scale):
    weight = stored(np.random.default_rng(4).normal(0, scale, (OUTPUTS, INPUTS)), ml_dtypes.bfloat16)
    found, values = run([op.Embed(weight, "y")], INPUTS, OUTPUTS, isa, packed), floats(weight)
    assert np.array_equal(found[np.abs(values) > scale / 10], values[np.abs(values) > scale / 10])
    assert np.abs(found - values).max() < scale / 3000


def test_more_rows_than_a_kernel_takes_at_once(isa, storage):
    rng, (dtype, packed) = np.random.default_rng(6), storage
    weight, x = stored(rng.normal(0, 1, (5, 300)), dtype), rng.normal(0, 1, (400, 300)).astype(np.float32)
    assert np.array_equal(product(x, weight, isa, packed), contract(x, floats(weight))[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_not_rounded_to_a_number(isa, storage, bad):
    x, values = np.ones((2, INPUTS), np.float32), np.ones((OUTPUTS, INPUTS))
    x[0, 300] = values[7, -1] = bad
    damaged = np.isnan(product(x, stored(values, storage[0]), isa, storage[1]))
    assert (damaged[0].all(), np.flatnonzero(damaged[1]).tolist()) == (True, [7])


def fp8_contract(x, codes, stored_scales):
    """A span is two blocks, and the product with a block's scale is fused with the addition."""
    (weights, powers), (inputs, units) = whole_weights(codes.astype(np.float32), 128), whole_inputs(x)
    inputs, scales = inputs.reshape(len(x), -1, 128), powers.astype(np.float32) * stored_scales
    total, largest = np.zeros((len(x), len(codes)), np.float32), 0
    for block in range(weights.shape[1]):
        dot = inputs[:, block] @ weights[:, block].T
        term = (dot.astype(np.float32) * units[:, block // 2, None]).astype(float) * scales[:, block]
        total, largest = (total + term).astype(np.float32), max(largest, np.abs(dot).max())
    return total, largest


def fp8_scales(rng, codes):
    return rng.lognormal(-8, 1, spans(codes.view(np.uint8), 128).shape[:2]).astype(np.float32)


@pytest.mark.parametrize("inputs", [1, 128, 2150, 2300])
def test_an_fp8_row_has_the_contracts_bits_in_a_tile_of_any_size(isa, inputs):
    rng = np.random.default_rng(7)
    values = rng.standard_t(3, (OUTPUTS, inputs)) * 2.0 ** rng.integers(-10, 6, (OUTPUTS, 1))
    codes, x = values.clip(-448, 448).astype(fp8.E4M3), rng.standard_t(2, (27, inputs)).astype(np.float32)
    codes[3, :128] = x[5] = 0
    weight = fp8.weight(codes, scales := fp8_scales(rng, codes))
    expected, true = fp8_contract(x, codes, scales)[0], x.astype(float) @ floats(weight).T
    assert np.linalg.norm(expected - true) < 3e-4 * np.linalg.norm(true)
    for rows in (*range(1, 14), 27):
        assert np.array_equal(product(x[:rows], weight, isa, True), expected[:rows])


def test_no_sum_overflows_where_inputs_line_up_with_extreme_fp8_weights(isa):
    rng = np.random.default_rng(8)
    codes = extreme(rng, OUTPUTS).clip(-448, 448).astype(fp8.E4M3)
    codes[:9] = rng.choice([-1, 1], (9, INPUTS)) * np.arange(7, 16)[:, None]
    x = codes.astype(np.float32) * (np.arange(INPUTS) // 128 % 4 % 3 == 0)  # one block of each span
    expected, largest = fp8_contract(x, codes, scales := fp8_scales(rng, codes))
    assert 0.96 * 2**31 < largest < 2**31
    assert np.array_equal(product(x, fp8.weight(codes, scales), isa, True), expected)


def test_an_fp8_weight_keeps_its_value_unless_it_is_tiny_beside_its_block(isa):
    """Each row has every code up to its own, alone beside that one, so each power of two is met."""
    rng, sizes = np.random.default_rng(9), np.minimum(np.arange(127), np.arange(127)[:, None])
    bits = np.zeros((127, 127, 128), np.uint8)
    bits[..., 0], bits[..., 1], bits[..., 2] = sizes, sizes + 128, np.arange(127)[:, None]
    codes = bits.reshape(127, -1).view(fp8.E4M3)
    scales = fp8_scales(rng, codes)
    found = spans(run([op.Embed(fp8.weight(codes, scales), "y")], codes.shape[1], 127, isa), 128)
    values = spans(codes.astype(np.float32), 128)
    peaks, true = values[..., 2:3], values * scales[..., None]
    kept = (np.abs(values) >= peaks / 1024) | (peaks < 32)
    assert np.array_equal(found[kept], true[kept])
    assert (np.abs(found - true) <= peaks * scales[..., None] / 16_000).all()


def test_an_fp8_code_of_nan_is_not_rounded_to_a_number(isa):
    codes = np.ones((OUTPUTS, INPUTS), fp8.E4M3)
    codes[7, -1], codes[40, 0] = np.nan, -np.nan
    weight = fp8.weight(codes, fp8_scales(np.random.default_rng(0), codes))
    assert np.flatnonzero(np.isnan(product(np.ones((1, INPUTS), "f4"), weight, isa, True))).tolist() == [
        7,
        40,
    ]


def test_twelve_bits_are_a_quarter_less_to_read(isa):
    weight = stored(np.ones((64, 2048)), ml_dtypes.bfloat16)
    graph = op.Graph([op.Embed(weight, "x"), op.Linear("x", [op.Projection(weight, "y")])], 64, 9)
    wide, packed = (CpuEngine(graph, Machine(isa, 1, packed=each)).read_weights() for each in (False, True))
    assert wide - packed == (weight.nbytes // 4 if isa.startswith("avx") else 0)


@pytest.mark.parametrize("kind", ["flat", "random", "huge", "tiny"])
@pytest.mark.parametrize("size", [22, 300])
def test_attention_is_close_to_the_true_one_for_extreme_values(isa, kind, size):
    """Equal scores and values at their bound bring each sum over a page nearest to 2^31."""
    rng, count = np.random.default_rng(5), 300
    q, k, v = rng.normal(0, 1, (3, count, size)).astype(np.float32)
    if kind == "flat":
        q[:], v[:] = 0, rng.choice([-1, 1], size)
    scale = np.float32({"huge": 1e12, "tiny": 1e-12}.get(kind, 1))
    q, k, v = q / scale, k * scale, v * scale
    operations = [op.Embed(constant(values), name) for name, values in {"q": q, "k": k, "v": v}.items()]
    operations += [op.WriteKV(0, "k", "v", size), op.Attend(0, "q", size**-0.5, "y")]
    scores = np.where(np.tri(count), np.exp(q.astype(float) @ k.T * size**-0.5), 0)
    true = scores / scores.sum(1, keepdims=True) @ v
    errors = np.linalg.norm(run(operations, size, count, isa) - true, axis=1) / np.linalg.norm(true, axis=1)
    assert errors.max() < 1e-3
