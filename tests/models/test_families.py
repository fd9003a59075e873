"""Each family on the cpu engine, against transformers in fp32."""

import json

import numpy as np
import pytest
import torch
from support import families, tiny

import forerun
from forerun import ForerunError
from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import UnsupportedError
from forerun.models.checkpoint import read_checkpoint
from forerun.models.families import expected_tensors, read_graph

pytestmark = pytest.mark.filterwarnings("error:Ignoring unknown fields")

TOKENS = np.random.default_rng(0).integers(0, 259, 450).tolist()


def logits(folder):
    engine = CpuEngine(read_graph(read_checkpoint(folder)), start_machine(2))
    return engine.run([Rows(engine.open(), TOKENS, chain_parents(len(TOKENS)), len(TOKENS))])[0].rows


@pytest.mark.parametrize("name", families.ALL)
def test_logits_agree_with_transformers(name, isa):
    with torch.no_grad():
        expected = families.original(name)(torch.tensor([TOKENS])).logits[0].numpy()
    errors = np.linalg.norm(logits(families.saved(name)) - expected, axis=1) / np.linalg.norm(
        expected, axis=1
    )
    # The cache's 16 bits cause these errors. Where two experts nearly tie, they may also pick the other.
    assert np.median(errors) < 0.002
    assert np.quantile(errors, 0.95 if "moe" in name else 1) < 0.01


@pytest.mark.parametrize("name", families.ALL)
def test_the_older_spelling_and_the_defaults_give_the_same_model(name, tmp_path):
    older = families.edited(name, tmp_path, config=families.ALL[name])
    assert logits(older).tobytes() == logits(families.saved(name)).tobytes()


@pytest.mark.parametrize("name", [name for name in families.TEXT_ONLY if name != "gemma4 moe"])
def test_a_config_alone_tells_the_tensors(name):
    """But for Gemma's stacks of experts, which it expects one by one."""
    checkpoint = read_checkpoint(families.saved(name))
    assert expected_tensors(checkpoint.config) == {
        key: each.shape for key, each in checkpoint.tensors.items()
    }


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ({"factor": None}, {}),
        ({"original_max_position_embeddings": 9}, {"original_max_position_embeddings": 250}),
    ],
    ids=["the lengths imply its factor", "the outer length counts"],
)
def test_other_spellings_of_yarn(tmp_path, inner, outer):
    config = families.ALL["qwen2"]
    spelled = families.edited(
        "qwen2", tmp_path, config=config | outer | {"rope_scaling": config["rope_scaling"] | inner}
    )
    assert logits(spelled).tobytes() == logits(families.saved("qwen2")).tobytes()


def test_olmo_adds_the_older_spelling_of_rope_to_the_newer(tmp_path):
    config = families.ALL["olmo3"]
    full = {"rope_theta": 777.0}
    apart = config | {"rope_parameters": {"full_attention": full}}
    together = config | {"rope_scaling": config["rope_scaling"] | full}
    found = [
        logits(families.edited("olmo3", tmp_path / name, config=each))
        for name, each in [("a", apart), ("b", together)]
    ]
    assert found[0].tobytes() == found[1].tobytes() != logits(families.saved("olmo3")).tobytes()


def test_yarn_opens_its_context(tmp_path):
    config = families.ALL["qwen2"] | {"max_position_embeddings": 250}
    assert forerun.load(families.edited("qwen2", tmp_path, config=config)).context_length == 1000


@pytest.mark.parametrize(("context_length", "count"), [(None, 450), (500, 450), (501, 501)])
def test_longrope_has_its_long_factors_only_in_a_long_context(context_length, count):
    model, text = (
        forerun.load(families.saved("phi4 mini"), context_length=context_length),
        (2 * TOKENS)[:count],
    )
    with torch.no_grad():
        rows = families.original("phi4 mini")(torch.tensor([text])).logits[0].log_softmax(-1)
    found = [each.logprob for each in model.score(text[:1], text[1:450])]
    assert model.context_length == (context_length or 500)
    np.testing.assert_allclose(found, rows[range(449), text[1:450]], atol=0.02)


@pytest.mark.parametrize("engine", ["cpu", "transformers"])
def test_phi_needs_none_of_the_code_that_it_brings(tmp_path, engine):
    own = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "eos_token_id": None}
    config = families.ALL["phi3"] | own | {"pad_token_id": 1, "full_attn_mod": 1, "lm_head_bias": False}
    model = forerun.load(families.edited("phi3", tmp_path, config=config), engine=engine)
    assert len(model.generate([5, 9], max_tokens=2).token_ids) == 2


def test_the_cuda_engine_names_what_it_lacks_for_ministral_3():
    with pytest.raises(UnsupportedError, match="attention temperature"):
        require_covered(read_graph(read_checkpoint(families.saved("ministral3"))))


def test_mixtral_may_have_the_names_and_stacks_of_transformers_5(tmp_path):
    def rename(tensors):
        tensors.clear()
        tensors |= {key: each.numpy() for key, each in families.original("mixtral moe").state_dict().items()}
        assert "model.layers.0.mlp.experts.gate_up_proj" in tensors

    renamed = families.edited("mixtral moe", tmp_path, rename)
    assert logits(renamed).tobytes() == logits(families.saved("mixtral moe")).tobytes()


def test_a_prefix_that_a_trainer_repeated_changes_nothing(tmp_path):
    def nest(tensors):
        for key in list(tensors):
            tensors[key.replace("model.", "model.language_model.language_model.", 1)] = tensors.pop(key)

    nested = families.edited("qwen3.5 with eyes", tmp_path, nest)
    assert logits(nested).tobytes() == logits(families.saved("qwen3.5 with eyes")).tobytes()


def test_a_self_draft_prefills_no_prompt(monkeypatch):
    model, rows = forerun.load(families.saved("qwen3.5"), draft="quantized"), []
    small = model._frontend.pair.draft.engine
    monkeypatch.setattr(small, "run", lambda batch, run=small.run: rows.extend(batch[0].tokens) or run(batch))
    stats = model.generate(TOKENS, max_tokens=20, draft_tokens=3).stats
    assert len(rows) == stats.drafted > stats.accepted > 3


@pytest.mark.parametrize("name", families.TEXT_ONLY)
def test_a_quantized_copy_drafts_and_beams_and_scores_agree(name):
    model = forerun.load(families.saved(name), draft="quantized", engine="cpu")
    settings = {"max_tokens": 40, "temperature": 0.7, "seed": 1, "logprobs": True}
    plain, fixed, planned = (model.generate("Hello", draft_tokens=n, **settings) for n in (0, 3, None))
    assert tiny.exact(plain) == tiny.exact(fixed) == tiny.exact(planned)
    assert 5 < fixed.stats.accepted < fixed.stats.drafted
    assert model.score("Hello", plain.token_ids) == plain.logprobs
    beams = [model.generate("Hello", max_tokens=12, num_beams=3, draft_tokens=n).token_ids for n in (0, 2)]
    assert beams[0] == beams[1]


def test_experts_may_be_stored_in_stacks_and_unused_tensors_beside_them(tmp_path):
    def stack(tensors):
        for layer in range(2):
            at = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                np.stack([tensors.pop(f"{at}.{i}.{part}_proj.weight") for i in range(7)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{at}.gate_up_proj": np.concatenate([gate, up], 1), f"{at}.down_proj": down}
        tensors["mtp.fc.weight"] = np.ones(3, np.float32)

    stacked = families.edited("qwen3.5 moe", tmp_path, stack)
    assert logits(stacked).tobytes() == logits(families.saved("qwen3.5 moe")).tobytes()


def test_granites_experts_may_have_the_names_that_transformers_gives_them_in_memory(tmp_path):
    families.original("granite4 moe").save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.block_sparse_moe.router.weight" in read_checkpoint(tmp_path).tensors
    assert logits(tmp_path).tobytes() == logits(families.saved("granite4 moe")).tobytes()


def test_olmo_3_with_one_set_of_rope_parameters_scales_only_its_full_layers(tmp_path):
    config = dict(families.ALL["olmo3"])
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": 5e5}
    flat = families.edited("olmo3", tmp_path, config=config)
    assert logits(flat).tobytes() == logits(families.saved("olmo3")).tobytes()


def test_a_multimodal_checkpoint_ends_at_its_text_models_end_token(tmp_path):
    config = families.ALL["qwen3.5 with eyes"]
    config = config | {"text_config": config["text_config"] | {"eos_token_id": 17}}
    assert 17 in read_checkpoint(families.edited("qwen3.5 with eyes", tmp_path, config=config)).end_token_ids


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types.*a list of 3"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "layer_types.*chunked_attention"),
        ("gemma3 with eyes", {"text_config": {"model_type": "gemma2"}}, "text_config.model_type"),
        ("gemma3 with eyes", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no keys to share"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config.1.sliding_window"),
        ("gemma4", {"per_layer_config": {"last": {}}}, "keyed by layer"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gpt2", {"activation_function": "mish"}, "activation_function"),
        ("gpt2", {"n_head": 5}, "n_head must divide"),
        ("granite3", {"logits_scaling": 0}, "logits_scaling"),
        ("granite3 moe", {"num_local_experts": 0}, "num_local_experts.*from 1"),
        ("granite4 moe", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite4 moe", {"normalization_function": "layernorm"}, "normalization_function"),
        ("granite4 hybrid moe", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("granite4 hybrid moe", {"mamba_n_heads": 5}, "must divide"),
        ("granite4 hybrid moe", {"time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2 moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("mistral", {"is_causal": False}, "is_causal"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map"),
        ("phi4 mini", {"rope_scaling": families.LONGROPE | {"long_mscale": 2}}, "long_mscale"),
        ("phi4 mini", {"rope_scaling": families.LONGROPE | {"long_factor": [1]}}, "a list of 6"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen3 moe", {"num_experts_per_tok": 8}, "num_experts_per_tok.*from 1 to 7"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "must divide"),
        ("qwen3.5", {"partial_rotary_factor": 2}, "gives RoPE to 48 of a head's 24"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(name, fields, message):
    with pytest.raises(ForerunError, match=message):
        expected_tensors(families.ALL[name] | fields)


@pytest.mark.parametrize("name", families.TEXT_ONLY)
def test_no_value_of_any_field_escapes_as_another_error(name):
    config, refused = json.loads((families.saved(name) / "config.json").read_text()), 0
    for field in config:
        for value in (None, 0, -1, 1, 0.5, 1e300, 2**24, True, "x", [], [[]], {}, {"x": []}):
            try:
                expected_tensors(config | {field: value})
            except (ForerunError, UserWarning):
                refused += 1
    assert refused > 100


def test_an_unsupported_field_is_named_before_the_weights_that_it_changes(tmp_path):
    tiny.change_config(tiny.save(tmp_path), vocab_size=300, hidden_act="mish")
    with pytest.raises(UnsupportedError, match="hidden_act"):
        read_graph(read_checkpoint(tmp_path))
