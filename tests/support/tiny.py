"""Tiny random Llama checkpoints, in sizes that fill no vector, panel or group evenly."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 259,
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 400,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def weights(config, seed):
    rng = np.random.default_rng(seed)
    width, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    found = {
        "model.embed_tokens.weight": rng.normal(0, 2 * width**-0.5, (config["vocab_size"], width)),
        "model.norm.weight": rng.uniform(0.5, 1.5, width),
    }
    shapes = {
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            found[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, width)
        for name, shape in shapes.items():
            found[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
            if config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                found[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.3, shape[0])
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = rng.normal(0, 3 * width**-0.5, (config["vocab_size"], width))
    return found


def save_tokenizer(folder, reverse=False):
    """A token for each byte, so that any wider character spans tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def save(folder, *, seed=0, dtype=ml_dtypes.bfloat16, shards=1, edit=None, generation=None, **fields):
    """It declares no end token unless asked. `edit` may change the tensors before they are saved."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | fields
    tensors = weights(config, seed)
    if edit:
        edit(tensors)
    tensors = {name: value.astype(dtype) for name, value in tensors.items()}
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(files, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    for file in set(files.values()):
        part = {name: tensors[name] for name in files if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    save_tokenizer(folder)
    return folder


def edited(source, folder, edit=lambda tensors: None, config=None):
    """A copy, whose tensors `edit` may change, with another config if one is given."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def exact(reply):
    """All that must not depend on how a reply was computed. Floats compare bit for bit."""
    return reply.token_ids, reply.text, reply.logprobs, reply.finish_reason


def oracle(prompt_length, tokens, right=64, length=None, vocab_size=259):
    """A draft function that is right for `right` tokens, and then wrong up to `length`."""

    def draft(ids):
        future = tokens[len(ids) - prompt_length :][: length or right]
        return [token if i < right else (token + 1) % vocab_size for i, token in enumerate(future)]

    return draft
