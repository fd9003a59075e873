"""Tiny DFlash and DSpark heads in each dialect, random or trained, and what they should predict.

The backbone of the reference is transformers' DFlash, which it ships as Muse Glimmer's assistant.
"""

import json
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from support import tiny
from torch.nn.functional import cross_entropy
from transformers.models.glm import modeling_glm
from transformers.models.muse_glimmer_assistant import modeling_muse_glimmer_assistant as muse

FULL, SLIDING = "full_attention", "sliding_attention"
MASK = 258
_FOLDER = tempfile.TemporaryDirectory()
_LAYERS = {
    "intermediate_size": 83, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3,
    "head_dim": 14, "max_position_embeddings": 100, "rms_norm_eps": 1e-5, "layer_types": [FULL, FULL],
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}  # fmt: skip
_WINDOW = {"layer_types": [SLIDING, FULL], "sliding_window": 11, "use_sliding_window": True}
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 25}
_GEMMA = {
    "global_head_dim": 24, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 9}},
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Recipe:
    """What the reference computes. Of the config, it reads only `layers`."""

    dialect: str
    layers: dict = field(default_factory=dict)  # changes to the config of its layers
    stated: dict = field(default_factory=dict)  # how the config says what follows
    states: tuple[int, ...] = (1, 0)  # which of transformers' `hidden_states` it reads
    rows: int = 5
    first_slot: int = 0
    causal: tuple[bool, ...] = (False, False)  # for each layer
    rank: int = 0
    confidence: int | None = None  # how many elements of the Markov embedding it reads
    embedding_scale: float | None = 1  # None is the target's
    multiplier: float = 1
    cap: float | None = None
    tokens: int | None = None  # of a reduced vocabulary


_ZLAB = Recipe("z-lab", first_slot=1, embedding_scale=None)
_DSPARK = Recipe("DeepSpec", rank=7, confidence=7)
_GEMMA_DSPARK = replace(_DSPARK, dialect="Gemma", embedding_scale=None)
RECIPES = {
    "dflash": _ZLAB,
    "dspark": _DSPARK,
    "dflash, sliding": replace(
        _ZLAB, layers=_WINDOW | {"rope_parameters": _YARN}, states=(2,), causal=(True, False),
        stated={"input_embedding_scale": 3.0, "output_multiplier": 0.6, "final_logit_softcapping": 2.0},
        embedding_scale=3, multiplier=0.6, cap=2,
    ),
    "dflash, sliding both ways": replace(_ZLAB, layers=_WINDOW, stated={"is_causal": False}),
    "dflash, causal": replace(_ZLAB, stated={"is_causal": True}, causal=(True, True)),
    "DeepSpec's dflash": Recipe("DeepSpec", {"attention_bias": True}, {"partial_rotary_factor": 0.5}),
    "gemma dspark": replace(_GEMMA_DSPARK, layers=_GEMMA | {"attention_k_eq_v": True}, confidence=0),
    "gemma dspark with values": replace(
        _GEMMA_DSPARK, layers=_GEMMA, stated={"final_logit_softcapping": 3.0}, cap=3
    ),
    "liquid": replace(_DSPARK, dialect="Liquid"),
    "liquid with biases": replace(_DSPARK, dialect="Liquid", layers={"attention_bias": True}),
    "speculators' dflash": Recipe("speculators", _WINDOW, first_slot=1, causal=(True, False)),
    "speculators' dspark": replace(
        _DSPARK, dialect="speculators", layers=_WINDOW, stated={"sliding_window_non_causal": True}, tokens=101
    ),
    "speculators' first dspark": replace(
        _DSPARK, dialect="speculators", first_slot=1, confidence=None, tokens=101
    ),
}  # fmt: skip


def config(recipe, width, target_layers, vocab_size=259):
    """As the dialect's trainer saves it."""
    layers = _LAYERS | {"model_type": "qwen3", "hidden_size": width, "vocab_size": vocab_size} | recipe.layers
    block = {"block_size": recipe.rows, "mask_token_id": MASK}
    taps = {"target_layer_ids": [each - 1 for each in recipe.states]}
    if recipe.dialect != "speculators":
        layers["num_target_layers"] = target_layers
    dspark = {"markov_rank": recipe.rank, "enable_confidence_head": recipe.confidence is not None}
    if recipe.rank:
        dspark |= {"markov_head_type": "vanilla", "confidence_head_with_markov": bool(recipe.confidence)}
    match recipe.dialect:
        case "z-lab":
            own = {
                "architectures": ["DFlashDraftModel"],
                "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            }
            return layers | own | recipe.stated | {"block_size": 16, "dflash_config": block | taps}
        case "Liquid":
            del dspark["confidence_head_with_markov"]
            own = {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False}
            return (
                layers | own | dspark | {"block_size": block.pop("block_size"), "dflash_config": block | taps}
            )
        case "speculators":
            own = {
                "speculators_model_type": "dspark" if recipe.rank else "dflash",
                "architectures": ["DSparkDraftModel" if recipe.rank else "DFlashDraftModel"],
                "transformer_layer_config": layers | {"model_type": "llama"},
                "aux_hidden_state_layer_ids": list(recipe.states),
                "draft_vocab_size": recipe.tokens or vocab_size,
                "sliding_window_non_causal": False,
            }
            anchor = {} if recipe.first_slot else {"sample_from_anchor": True}
            return own | block | anchor | (dspark if recipe.rank else {}) | recipe.stated
    own = {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
    if recipe.dialect == "Gemma":
        own |= {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text"}
    return layers | own | dspark | block | taps | recipe.stated


class _GemmaBackbone(torch.nn.Module):
    """Gemma's own layers over the context and the block, with the context put in before each attention."""

    def __init__(self, layers, taps):
        super().__init__()
        self.text = transformers.Gemma4TextModel(transformers.Gemma4TextConfig(**layers))
        del self.text.embed_tokens
        self.fc = torch.nn.Linear(taps * layers["hidden_size"], layers["hidden_size"], bias=False)
        self.hidden_norm = torch.nn.RMSNorm(layers["hidden_size"], layers["rms_norm_eps"])

    def forward(self, block, states, masks, positions):
        context, length = self.hidden_norm(self.fc(states)), states.shape[1]
        stream = torch.cat([context, block], 1)
        rope = self.text.rotary_emb(stream, positions, FULL)
        for layer in self.text.layers:
            with layer.input_layernorm.register_forward_hook(
                lambda module, inputs, normed: torch.cat([context, normed[:, length:]], 1)
            ):
                mask = torch.nn.functional.pad(masks[FULL], (0, 0, length, 0), value=True)
                stream = layer(stream, position_embeddings=rope, attention_mask=mask, shared_kv_states={})
        return (self.text.norm(stream[:, length:]),)


class Reference(torch.nn.Module):
    def __init__(self, recipe, target):
        """`target` is a model of transformers. The head keeps it, but not as a part of itself."""
        super().__init__()
        self.recipe, self.target = recipe, [target]
        vocab_size, width = target.get_input_embeddings().weight.shape
        self.layers = layers = _LAYERS | {"hidden_size": width, "vocab_size": vocab_size} | recipe.layers
        if recipe.dialect == "Gemma":
            self.backbone = _GemmaBackbone(json.loads(json.dumps(layers)), len(recipe.states))
        else:
            ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | {"mask_token_id": MASK}
            own = transformers.MuseGlimmerAssistantConfig(
                **layers, **ends, target_layer_ids=list(recipe.states)
            )
            self.backbone = transformers.MuseGlimmerAssistantModel(own)
        for name, module in self.backbone.named_modules():
            if layers.get("attention_bias") and "self_attn" in name and name.endswith("_proj"):
                module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
        self.tokens = torch.randperm(vocab_size)[: recipe.tokens].sort().values
        self.markov_head, self.confidence_head = torch.nn.Module(), torch.nn.Module()
        if recipe.rank:
            self.markov_head.markov_w1 = torch.nn.Embedding(vocab_size, recipe.rank)
            self.markov_head.markov_w2 = torch.nn.Linear(recipe.rank, len(self.tokens), bias=False)
        if recipe.confidence is not None:
            self.confidence_head.proj = torch.nn.Linear(width + recipe.confidence, 1)

    def states(self, hidden, roots, places):
        """[text, root, slot, width], of a block for each of `roots` [text, root], which lie at `places`."""
        taps = torch.cat([hidden[each] for each in self.recipe.states], -1)
        recipe, embedding, length = self.recipe, self.target[0].get_input_embeddings(), taps.shape[1]
        tokens = torch.nn.functional.pad(roots[..., None], (0, recipe.rows - 1), value=MASK).flatten(1)
        scale = recipe.embedding_scale
        block = embedding(tokens) if scale is None else embedding.weight[tokens] * scale
        start = places.repeat_interleave(recipe.rows)[:, None]
        queries = start + torch.arange(recipe.rows).repeat(len(places))[:, None]
        keys = torch.cat([torch.arange(length), queries[:, 0]])
        seen = torch.cat([keys[:length] < start, start == start.T], 1)
        masks = {}
        for kind, causal in zip(self.layers["layer_types"], recipe.causal, strict=True):
            window = self.layers["sliding_window"] if kind == SLIDING else torch.inf
            masks[kind] = (seen & (queries - keys < window) & (not causal or keys <= queries))[None, None]
        with _adjacent_rope() if recipe.dialect == "Liquid" else nullcontext():
            states = self.backbone(block, taps, masks, keys[None])[0]
        return states.unflatten(1, (-1, recipe.rows))[:, :, recipe.first_slot :]

    def predict(self, states, previous):
        """The logits of `self.tokens`, and any confidence, from slots' states and the tokens before them."""
        recipe = self.recipe
        logits = states @ self.target[0].get_output_embeddings().weight[self.tokens].T * recipe.multiplier
        if recipe.cap:
            logits = recipe.cap * torch.tanh(logits / recipe.cap)
        if recipe.rank:
            embedded = self.markov_head.markov_w1(previous)
            logits = logits + self.markov_head.markov_w2(embedded)
            states = torch.cat([states, embedded], -1) if recipe.confidence else states
        return logits, None if recipe.confidence is None else self.confidence_head.proj(states)[..., 0]

    @torch.no_grad()
    def expected(self, tokens, path):
        """Log-probabilities, and any confidence, after `tokens` and the draft tokens in `path`."""
        *context, root = tokens
        hidden = _hidden_states(self.target[0], tuple(context))
        states = self.states(hidden, torch.tensor([[root]]), torch.tensor([len(context)]))[0, 0, len(path)]
        logits, confidence = self.predict(states, torch.tensor([root, *path][-1]))
        logprobs = torch.full([self.layers["vocab_size"]], -torch.inf)
        logprobs[self.tokens] = logits.log_softmax(0)
        return logprobs.numpy(), None if confidence is None else float(confidence)

    def tensors(self):
        recipe, target, found = self.recipe, self.target[0], {}
        for name, weight in self.state_dict().items():
            short = name.removeprefix("backbone.").removeprefix("text.").removeprefix("encoder.")
            found[short.replace("output_norm_enc", "hidden_norm")] = weight
        if recipe.tokens or recipe.dialect in ("DeepSpec", "Gemma"):
            found["lm_head.weight"] = target.get_output_embeddings().weight[self.tokens]
            found["embed_tokens.weight"] = target.get_input_embeddings().weight
        if recipe.tokens:
            found["d2t"] = self.tokens - torch.arange(recipe.tokens)
            found["t2d"] = torch.isin(torch.arange(self.layers["vocab_size"]), self.tokens)
        return {name: weight.detach().clone() for name, weight in found.items()}

    def config(self):
        depth = self.target[0].config.get_text_config().num_hidden_layers
        return config(self.recipe, self.layers["hidden_size"], depth, self.layers["vocab_size"])

    def save(self, folder=None):
        folder = Path(folder or tempfile.mkdtemp(dir=_FOLDER.name))
        (folder / "config.json").write_text(json.dumps(self.config()))
        save_file(self.tensors(), folder / "model.safetensors")
        return folder


@cache
def _hidden_states(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states


def _adjacent_rope():
    """GLM's RoPE pairs neighbours."""

    def apply_rope(queries, keys, cos, sin):
        rows = queries.shape[-2]
        queries, _ = modeling_glm.apply_rotary_pos_emb(queries, queries, cos[:, -rows:], sin[:, -rows:])
        return queries, modeling_glm.apply_rotary_pos_emb(keys, keys, cos, sin)[1]

    return mock.patch.object(muse, "apply_rotary_pos_emb", apply_rope)


@cache
def _target(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.requires_grad_(False)


@cache
def reference(name, target):
    """A random head of one of the `RECIPES`, for the model in the folder `target`."""
    target = _target(target)
    torch.manual_seed(1)
    head = Reference(RECIPES[name], target).eval().requires_grad_(False)
    for key, weight in head.state_dict().items():
        if weight.ndim > 1:
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
        elif head.recipe.dialect == "Gemma" and ("q_norm" in key or "k_norm" in key):
            weight.uniform_(0.2, 0.8)  # nothing else scales its scores
        else:
            weight.add_(torch.rand_like(weight) - 0.5)
    return head


@cache
def random_head(name, target):
    """The folder of that head. `target` may be `families.saved(...)` or `tiny.save(...)`."""
    return reference(name, target).save()


LETTERS, LENGTH = 23, 46


def pattern(starts, length=LENGTH):
    """What the trained target writes: each letter is the successor of the one two places back.

    No pair of tokens recurs within `LENGTH`, so lookup finds nothing. A root says nothing of the next token,
    which a head must get from the hidden states.
    """
    steps = torch.arange(length)
    return (torch.as_tensor(starts)[..., steps % 2] + steps // 2) % LETTERS


def _train(model, loss, steps=50):
    """On no text whose two starts differ by a multiple of 5."""
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    gaps = torch.tensor([gap for gap in range(LETTERS) if gap % 5])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (step + 1) / 5, 3 * (1 - step / steps))
        first = torch.randint(LETTERS, (8,))
        optimizer.zero_grad()
        loss(pattern(torch.stack([first, first + gaps[torch.randint(len(gaps), (8,))]], 1))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.eval().requires_grad_(False)


@cache
def trained_target():
    torch.manual_seed(0)
    sizes = tiny.CONFIG | {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    own = {"model_type": "qwen3", "architectures": None, "rope_theta": 20.0, "initializer_range": 0.05}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes | own))
    _train(model, lambda tokens: cross_entropy(model(tokens).logits[:, 1:-1].mT, tokens[:, 2:]))
    folder = Path(_FOLDER.name) / "target"
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


@cache
def trained(name):
    """The folders of a target and of a head that predicts it, for "dflash" or "dspark"."""
    target, recipe = _target(trained_target()), RECIPES[name]
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 20.0}
    head = Reference(replace(recipe, layers={"rope_parameters": rope}, rows=5 + recipe.first_slot), target)

    def loss(tokens):
        places = 6 + torch.randperm(LENGTH - 11)[:6]
        hidden = target(tokens, output_hidden_states=True, logits_to_keep=1).hidden_states
        blocks = tokens[:, places[:, None] + torch.arange(6)]
        logits, confidence = head.predict(head.states(hidden, blocks[..., 0], places), blocks[..., :-1])
        total = cross_entropy(logits.flatten(0, 2), blocks[..., 1:].flatten())
        if confidence is not None:
            right = (logits.argmax(-1) == blocks[..., 1:]).float()
            total = total + torch.nn.functional.binary_cross_entropy_with_logits(confidence, right)
        return total

    _train(head, loss)
    return trained_target(), head.save()
