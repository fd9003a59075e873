"""The engine against transformers in fp32."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import families, gpu
from transformers import AutoModelForCausalLM

from forerun.decoding.engine import Rows, chain_parents


def errors(folder, reference, length, wanted):
    """Each row's distance from the reference, over the length of that."""
    model, tokens = gpu.engine(folder), gpu.tokens(length)
    [logits] = model.run([Rows(model.open(), tokens, chain_parents(length), wanted)])
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0, -wanted:].numpy()
    found = np.stack([logits.row(i) for i in range(wanted)])
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    ("name", "length"),
    [("gemma4 unified", 30), *(pytest.param(name, 128, marks=pytest.mark.large) for name in gpu.DENSE)],
)
def test_logits_agree_with_transformers(name, length):
    # These checkpoints are in fp32, so rounding the weights to fp16 adds to rounding their inputs.
    assert errors(families.saved(name), families.original(name), length, length - 3).max() < 0.01


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"attention_bias": True, "mlp_bias": True, "hidden_size": 264, "intermediate_size": 260}, 150),
        pytest.param(
            {"dtype": ml_dtypes.bfloat16, "tie_word_embeddings": True}, 1100, marks=pytest.mark.large
        ),
        pytest.param({"head_dim": 512, "num_key_value_heads": 1}, 300, marks=pytest.mark.large),
    ],
    ids=["split sums", "bf16 over every_split", "the largest head"],
)
def test_awkward_shapes_agree_with_transformers(tmp_path, fields, length):
    folder = gpu.one_layer(tmp_path, **{"hidden_size": 78, "max_position_embeddings": length} | fields)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert errors(folder, reference, length, 8).max() < (
        0.03 if "dtype" in fields and not gpu.INTERPRETED else 0.004
    )


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_drafters_best_logits_come_with_its_pass(tmp_path, monkeypatch):
    folder = gpu.one_layer(
        tmp_path,
        vocab_size=4100,
        hidden_size=16,
        edit=lambda tensors: tensors["model.embed_tokens.weight"][7].fill(np.nan),
    )
    model, waits = gpu.engine(folder, drafts=True), []
    wait = type(model.device).wait
    monkeypatch.setattr(type(model.device), "wait", lambda device: waits.append(wait(device)))
    [logits] = model.run([Rows(model.open(), [1, 7], [-1, 0], 2)])
    with monkeypatch.context() as guarded:
        guarded.delattr(type(logits), "row")
        best, damaged = logits.top(0, 8), logits.top(1, 8)
    assert len(waits) == 1
    assert np.isnan(damaged.log_total)
    assert damaged.ids.max() < 4100
    row = logits.row(0)
    for top, k in ((best, 8), (logits.top(0, 20), 20)):
        assert top.ids.tolist() == np.argsort(-row)[:k].tolist()
        assert top.logits.tolist() == row[top.ids].tolist()
        assert top.log_total == pytest.approx(np.logaddexp.reduce(row.astype(float)), abs=1e-4)
