"""A tiny random checkpoint of each form of T5 and of BART, saved by transformers, with its tokenizer."""

import json
import tempfile
from functools import cache
from pathlib import Path

from safetensors.numpy import load_file, save_file
from support import tiny, vocabularies

from forerun.decoding.engine import EncoderInput, Rows, chain_parents
from forerun.engines.cpu.encoder_decoder import EncoderDecoder
from forerun.engines.cpu.machine import start_machine
from forerun.models.checkpoint import read_checkpoint
from forerun.models.families import read_graph

# As in the published ones, the vocabulary is padded beyond the tokenizer's.
_T5 = {
    "model_type": "t5", "vocab_size": 89, "d_model": 78, "d_ff": 101, "d_kv": 13, "num_heads": 6,
    "num_layers": 2, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
_GATED = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
# The fields are in the spelling of transformers 4.
FORMS = {
    "t5": _T5,
    "flan": _GATED | {"num_decoder_layers": 3, "d_kv": 18, "num_heads": 3},
    "mt5": _GATED | {
        "model_type": "mt5", "relative_attention_num_buckets": 10, "relative_attention_max_distance": 21,
    },
    "madlad": _GATED | {"d_kv": 22, "num_heads": 5, "pad_token_id": 1, "eos_token_id": 2},
    "bart": {
        "model_type": "bart", "vocab_size": 263, "d_model": 78, "encoder_layers": 3, "decoder_layers": 2,
        "encoder_attention_heads": 6, "decoder_attention_heads": 3, "encoder_ffn_dim": 101,
        "decoder_ffn_dim": 53, "max_position_embeddings": 500, "scale_embedding": True,
        "decoder_start_token_id": 2, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
        "forced_eos_token_id": None,
    },
}  # fmt: skip
_FOLDER = tempfile.TemporaryDirectory()


def random_model(fields, seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**fields)).eval()
    with torch.no_grad():
        if fields.get("tie_word_embeddings") is False:  # transformers 5 ties all that it builds
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for key, weight in model.state_dict().items():
            if "relative_attention_bias" in key or key == "final_logits_bias":
                weight.normal_(0, 1)
            elif key.endswith("Attention.q.weight"):  # nothing else scales T5's scores
                weight.normal_(0, 1.2 * (weight.shape[-1] * fields["d_kv"]) ** -0.5)
            elif weight.ndim > 1:
                weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.rand_like(weight) - 0.5)
    return model


@cache
def original(name, seed=0):
    """Another `seed` gives a sibling, with the same tokenizer."""
    return random_model(FORMS[name], seed)


@cache
def saved(name, seed=0):
    """MADLAD-400 is stored as it was published, with its shared table under the decoder's name."""
    folder = Path(_FOLDER.name) / f"{name}-{seed}"
    original(name, seed).save_pretrained(folder)
    if name == "madlad":
        tensors = load_file(folder / "model.safetensors")
        tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        declared = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
        (folder / "config.json").write_text(json.dumps(FORMS[name] | declared))
    if name == "bart":
        vocabularies.save_bart_tokenizer(folder)
    else:
        vocabularies.save_t5_tokenizer(folder, "t5" if name == "flan" else name)
    return folder


def edited(name, *arguments, **keywords):
    return tiny.edited(saved(name), *arguments, **keywords)


def engine(folder, threads=1, bits=None):
    return EncoderDecoder(read_graph(read_checkpoint(folder)), start_machine(threads), bits)


def opened(model, tokens):
    return model.open(EncoderInput(tuple(tokens)))


def chain(kv_cache, tokens, **fields):
    return Rows(kv_cache, tokens, chain_parents(len(tokens)), len(tokens), **fields)
