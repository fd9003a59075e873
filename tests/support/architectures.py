"""Tiny random models of transformers, and its own `generate` as the reference."""

import torch
import transformers

VOCAB, WINDOW = 259, 8
PROMPT = [5, 17, 99, 5, 17, 201, 3, 44, 5, 17]

_DENSE = {
    "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 200,
}  # fmt: skip
_PLAIN = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_T5 = {"d_model": 48, "d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {
    "d_model": 48, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 70, "decoder_ffn_dim": 70, "decoder_start_token_id": 2,
}  # fmt: skip

# Each with its config, and the draft shapes that the probe must find it to verify.
ARCHITECTURES = {
    "gpt2": ({"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 200}, "trees"),
    "llama": (_DENSE, "trees"),
    "qwen3": (_DENSE, "trees"),
    "gpt_neox": (_PLAIN | {"intermediate_size": 70}, "trees"),
    "opt": (_PLAIN | {"ffn_dim": 70, "word_embed_proj_dim": 48}, "trees"),
    "mixtral": (_DENSE | {"num_local_experts": 4, "intermediate_size": 64}, "trees"),
    "mistral": (_DENSE | {"sliding_window": WINDOW}, "trees"),
    "gemma3_text": (_DENSE | _MIXED, "trees"),
    "bloom": (_PLAIN, "chains"),
    "gpt_neo": (_PLAIN | {"attention_types": [[["global", "local"], 1]], "window_size": 24}, "chains"),
    "qwen3_5_text": (_DENSE | _DELTA, "chains"),
    "lfm2": (_DENSE | {"layer_types": ["conv", "full_attention"]}, "chains"),
    "mamba": ({"hidden_size": 48, "num_hidden_layers": 2, "state_size": 4}, "chains"),
    "t5": (_T5, "trees"),
    "bart": (_BART | {"max_position_embeddings": 200, "forced_eos_token_id": None}, "trees"),
}
_OTHERS = {
    "rwkv": {"hidden_size": 48, "num_hidden_layers": 2},
    "whisper": _BART | {"begin_suppress_tokens": None, "max_target_positions": 100},
}
_CLASSES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bart": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}


def build(kind, *, blur=0.0, generation=None, **fields):
    """It has no end token. With `blur`, it is a drafter for the model without."""
    fields = (_OTHERS.get(kind) or ARCHITECTURES[kind][0]) | fields
    ids = {"vocab_size": VOCAB, "eos_token_id": None, "bos_token_id": 2, "pad_token_id": 1}
    ids["tie_word_embeddings"] = False
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ids | fields)
    model = _CLASSES.get(kind, transformers.AutoModelForCausalLM).from_config(config).eval()
    # As initialized, a model hardly heeds its context, and a wrong KV cache would go unseen.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "A_log" not in name:
                own, noise = torch.randn(2, *weight.shape)
                small = 0.4 if ".q." in name else 1.5  # T5 does not scale its scores
                weight.copy_((own + blur * noise) * small * weight.shape[-1] ** -0.5)
    vars(model.generation_config).update(generation or {})
    return model


def reference(model, prompt, max_tokens, **settings):
    """The new tokens of transformers' own greedy or beam search."""
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "num_beams": 1, "attention_mask": torch.ones_like(ids)} | settings
    output = model.generate(ids, max_new_tokens=max_tokens, **settings)[0].tolist()
    return output[1 if model.config.is_encoder_decoder else len(prompt) :]
