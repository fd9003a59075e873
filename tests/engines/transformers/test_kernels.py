"""On a CPU a model computes in fp32, and our kernels multiply its matrices at their stored size."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support import tiny
from support.architectures import PROMPT, build, reference
from torch.nn import functional

import forerun
from forerun.engines.cpu import _native
from forerun.engines.cpu.float_matrix import FloatMatrix
from forerun.engines.transformers import loading, packed
from forerun.engines.transformers.packed import PackedWeight
from forerun.engines.transformers.threads import dismiss_workers, lend_workers
from forerun.loading import drafters

REPEATS = PROMPT * 3


def machine(threads=1):
    return _native.Machine(_native.instruction_sets()[0], threads)


@pytest.fixture
def widened(monkeypatch):
    """The shapes of the weights that got a plain tensor in fp32."""
    shapes, widen = set(), packed._Values.widened
    monkeypatch.setattr(packed._Values, "widened", lambda self: shapes.add(self._shape) or widen(self))
    return shapes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_multiply_as_their_values_in_fp32_do_whatever_the_rows(isa, dtype):
    torch.manual_seed(0)
    weights = (torch.randn(37, 2100) * torch.logspace(-7, 2, 2100)).to(dtype)
    own = FloatMatrix(_native.Machine(isa, 2), weights.view(torch.uint16).numpy(), packed.DTYPES[dtype])
    x, values = torch.randn(80, 2100).numpy(), weights.float().numpy()
    expected = FloatMatrix(machine(), values, "F32").multiply(x)
    np.testing.assert_allclose(expected, x.astype(float) @ values.T, atol=0.01)
    for rows in (0, 1, 5, 80):
        assert np.array_equal(own.multiply(x[:rows]), expected[:rows])
    assert np.array_equal(own.read(np.arange(37)), values)
    with pytest.raises(ValueError, match="out of range"):
        own.read(np.array([37]))
    with pytest.raises(ValueError, match="do not fit"):
        own.multiply(x[:, :100])


@pytest.mark.parametrize(("threads", "team"), [(2, 2), (2, 3), (3, 2)])
def test_torchs_threads_give_the_same_product(threads, team):
    weights, x = np.random.default_rng(0).standard_normal((2, 300, 70), np.float32)
    borrowing, before = machine(threads), torch.get_num_threads()
    torch.set_num_threads(team)
    lend_workers(borrowing)
    torch.set_num_threads(before)
    found, expected = (FloatMatrix(each, weights, "F32").multiply(x) for each in (borrowing, machine()))
    dismiss_workers()
    assert np.array_equal(found, expected)


X, IDS, ENDS = (
    torch.linspace(-1, 1, 72).view(3, 3, 8),
    torch.tensor([[7, 0, 7]]),
    torch.tensor([2, 2, 3]).int(),
)
USES = {
    "linear": (2, lambda w: functional.linear(X, w.to(X.device, X.dtype), X[0, 0]), True),
    "Conv1D": (2, lambda w: torch.addmm(X[0, 0], X[1], w), True),
    "transposed": (2, lambda w: X @ w.float().T, True),
    "tied": (2, lambda w: functional.linear(functional.embedding(IDS, w), w), True),
    "one expert": (3, lambda w: functional.linear(X, w[IDS[0, 1]]) + functional.linear(X, w[-1]), True),
    "grouped": (3, lambda w: functional.grouped_mm(X[0], w.transpose(-2, -1), offs=ENDS), True),
    "all experts": (3, lambda w: torch.bmm(X, w), True),
    "both ways": (2, lambda w: functional.linear(X, w) @ w, False),
    "sliced": (3, lambda w: (X @ w[1]) * torch.cat([w[1].T[:2], w[2][:1]]), False),
    "scaled": (2, lambda w: torch.addmm(X[0, 0], X[1], w, alpha=2), False),
    "changed": (2, lambda w: (X @ w) + w.data.div_(2).sum() + (X @ w), False),
    "assigned": (2, lambda w: setattr(w, "data", w.data / 2) or X @ w, False),
    "keywords": (3, lambda w: torch.bmm(X, w, out=X * 0) + torch.mm(X[0], mat2=w[0]), False),
    "copied": (2, lambda w: X @ w + X @ torch.tensor(w), False),
    "converted": (3, lambda w: torch.as_tensor(w.transpose(1, 2), dtype=torch.float64), False),
    "no ids": (2, lambda w: functional.linear(X[0, :0], w) + functional.embedding(IDS[:, :0], w), True),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", USES)
def test_a_packed_weight_acts_as_its_values_in_fp32(name, inference, widened):
    dimensions, use, stays_packed = USES[name]
    stored = torch.randn((3, 8, 8)[-dimensions:], generator=torch.Generator().manual_seed(0)).bfloat16()
    weight, plain = PackedWeight.of(stored, machine()), stored.float()
    for _ in range(2):
        with torch.inference_mode(inference):
            torch.testing.assert_close(use(weight), use(plain))
    assert (not widened) == stays_packed


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("gpt2", torch.float16),
        ("mixtral", torch.bfloat16),
        ("qwen3_5_text", torch.bfloat16),
        ("t5", torch.float16),
    ],
    ids=str,
)
def test_a_16_bit_model_speculates_and_answers_as_in_fp32(kind, dtype, widened):
    theirs = build(kind, tie_word_embeddings=kind == "gpt2").to(dtype)
    model = forerun.load(theirs)
    assert model._frontend.prepare(REPEATS, {})[0].draft is not None
    plain, fixed = (model.generate(REPEATS, max_tokens=20, draft_tokens=n, logprobs=True) for n in (0, 3))
    assert {weight.dtype for weight in theirs.parameters()} == {dtype}
    assert fixed.token_ids == plain.token_ids == reference(theirs.float(), REPEATS, 20)
    assert fixed.stats.drafted > 0
    np.testing.assert_allclose(*([each.logprob for each in it.logprobs] for it in (plain, fixed)), atol=2e-4)
    assert all(shape[1] == 1 for shape in widened), "only a convolution needs a plain tensor"


def test_a_checkpoint_is_held_once_and_gets_its_sibling(tmp_path, target, monkeypatch):
    read, loaded = loading.read_model, []

    def spy(*arguments):
        model = read(*arguments)
        loaded.extend(
            weakref.ref(each.weight.untyped_storage()) for each in model.modules() if is_linear(each)
        )
        return model

    monkeypatch.setattr(loading, "read_model", spy)
    monkeypatch.setattr(drafters, "sibling", lambda config: str(target))
    gc.disable()
    try:
        model = forerun.load(tiny.save(tmp_path, dtype=np.float16, hidden_size=72), engine="transformers")
        assert {each() for each in loaded} == {None}
    finally:
        gc.enable()
    engine = model._frontend.engine
    assert engine.pass_bytes == pytest.approx(2 * engine.pass_weights, rel=0.02)
    assert model._frontend.pair.draft.engine.traits.bit_exact


def is_linear(module):
    return isinstance(module, torch.nn.Linear)


def test_the_kv_cache_grows_past_a_page_and_a_fork_leaves_it_alone():
    theirs, prompt = build("llama"), (PROMPT * 13)[:124]
    model = forerun.load(theirs)
    first = model.generate(prompt, max_tokens=12, draft_tokens=3).token_ids
    assert first == reference(theirs, prompt, 12)
    for other in (prompt + first[:2] + PROMPT, prompt + first + PROMPT):
        reply = model.generate(other, max_tokens=6)
        assert (reply.token_ids, reply.stats.cached_tokens > 124) == (reference(theirs, other, 6), True)
