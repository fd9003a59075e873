"""DFlash, and DSpark, which adds a Markov head and a confidence head to it.

Every layer's keys and values for a committed token come straight from the target's hidden states. Only the
rows of the block go through the layers.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.derived import filled, integers
from forerun.models.families.gemma3 import rejoin
from forerun.models.fields import Tensors
from forerun.models.heads.dflash_config import Layout, read_layout, refusals
from forerun.models.heads.head import STATE, TAPS, Block, Confidence, Head, Markov
from forerun.models.net import Net
from forerun.models.rope import pairs_apart

_EMBEDDING, _OUTPUT_LAYER = "embed_tokens.weight", "lm_head.weight"


def dflash(config: Mapping[str, Any], tensors: Tensors, target: op.Graph) -> Head:
    with refusals():
        head = _head(read_layout(config, tensors.source, target), tensors, target)
        tensors.ignore(r"t2d|verifier_(norm|lm_head)\.weight")  # speculators trains with these
        tensors.finish()
    return head


def _head(layout: Layout, tensors: Tensors, target: op.Graph) -> Head:
    width, taps = layout.width, len(layout.taps) * layout.width
    sizes = layout.vocab_size, target.context_length + layout.rows, len(layout.layers), width
    context, net = (Net(tensors, *sizes, layout.epsilon, False, layout.function) for _ in range(2))

    context.add(op.Input(TAPS, taps), op.Linear(TAPS, [context.projection("fc", width, taps, "normed")]))
    context.norm("hidden_norm", "normed")
    own = _EMBEDDING in tensors and not layout.frozen_embedding
    tensors.ignore(_EMBEDDING)
    net.add(
        op.Embed(tensors.take(_EMBEDDING, target.vocab_size, width) if own else target.embedding, "stream")
    )
    if layout.embedding_scale != 1:
        net.add(op.Scale("stream", layout.embedding_scale))
    for layer in range(net.layers):
        at, out = f"layers.{layer}", "branch" if layout.gemma else "stream"
        net.norm(f"{at}.input_layernorm")
        _attend(context, net, layout, layer, out)
        if layout.gemma:
            rejoin(net, f"{at}.post_attention_layernorm")
        net.norm(f"{at}.{'pre_feedforward' if layout.gemma else 'post_attention'}_layernorm")
        net.mlp(f"{at}.mlp", layout.inner, out)
        if layout.gemma:
            rejoin(net, f"{at}.post_feedforward_layernorm")
            net.add(op.Scale("stream", tensors.take(f"{at}.layer_scalar", 1)))
    net.norm("norm")
    _logits(net, layout, target)

    graphs = [
        replace(each.head_graph(target), vocab_size=net.vocab_size, context_length=net.context_length)
        for each in (context, net)
    ]
    block = _block(layout, tensors, target)
    kind = "DSpark" if block.markov else "DFlash"
    return Head(kind, layout.taps, graphs[0], graphs[1], block, _target_tokens(layout, tensors, target))


def _attend(context: Net, net: Net, layout: Layout, layer: int, out: str) -> None:
    """Both lists get the keys and values of "normed", by the same weights. Only the block has queries."""
    attention, causal = layout.layers[layer].attention, layout.layers[layer].causal
    at, size = f"layers.{layer}.self_attn", attention.size
    q_width, kv_width = attention.heads * size, attention.kv_heads * size

    def paired(weight: op.Weight) -> op.Weight:
        """Queries and keys in the same new order give the same scores."""
        return pairs_apart(weight, size) if layout.adjacent_rope else weight

    def with_rope(x: str, outputs: int) -> tuple[op.Projection, op.Norm, op.ApplyRope]:
        stored = net.projection(f"{at}.{x}_proj", outputs, net.width, x, attention.bias)
        return (
            op.Projection(paired(stored.weight), x, stored.bias and paired(stored.bias)),
            op.Norm(x, paired(net.tensors.take(f"{at}.{x}_norm.weight", size)), net.epsilon, x),
            op.ApplyRope(x, net.rope_table(layout.rope), size),
        )

    (queries, *finish_queries), (keys, *finish_keys) = with_rope("q", q_width), with_rope("k", kv_width)
    inputs = [keys]
    if not attention.values_are_keys:
        inputs.append(net.projection(f"{at}.v_proj", kv_width, net.width, "v", attention.bias))
    if attention.values_normed:
        finish_keys.insert(0, op.Norm(inputs[-1].out, filled(size), net.epsilon, "v"))
    write = op.WriteKV(layer, "k", "v", size)
    context.rope_table(layout.rope)
    context.add(op.Linear("normed", inputs), *finish_keys, write)
    scale = attention.scale or 1 / math.sqrt(size)
    net.add(
        op.Linear("normed", [queries, *inputs]), *finish_keys, write, *finish_queries,
        op.Attend(layer, "q", scale, "attention", block=not causal, window=attention.window),
        op.Linear("attention", [net.projection(f"{at}.o_proj", net.width, q_width, out, attention.bias)]),
    )  # fmt: skip


def _logits(net: Net, layout: Layout, target: op.Graph) -> None:
    own = _OUTPUT_LAYER in net.tensors or net.vocab_size < target.vocab_size
    weight = net.tensors.take(_OUTPUT_LAYER, net.vocab_size, net.width) if own else target.output_layer
    net.add(op.Output("normed", STATE))
    net.output_layer(weight, cap=layout.cap, gain=layout.output_scale)


def _block(layout: Layout, tensors: Tensors, target: op.Graph) -> Block:
    block, take = Block(layout.rows, layout.mask_token, layout.first_slot), tensors.take
    if rank := layout.markov_rank:
        preceding = take("markov_head.markov_w1.weight", target.vocab_size, rank)
        following = take("markov_head.markov_w2.weight", layout.vocab_size, rank)
        block = replace(block, markov=Markov(preceding, following))
    if width := layout.confidence_width:
        weight, bias = take("confidence_head.proj.weight", 1, width), take("confidence_head.proj.bias", 1)
        block = replace(block, confidence=Confidence(weight, bias))
    return block


def _target_tokens(layout: Layout, tensors: Tensors, target: op.Graph) -> NDArray[np.int32] | None:
    """d2t holds how far each of the head's tokens lies from the target's."""
    if layout.vocab_size == target.vocab_size:
        tensors.ignore("d2t")
        return None
    tokens = np.arange(layout.vocab_size) + integers(tensors.take("d2t", layout.vocab_size))
    if np.isin(np.arange(target.vocab_size), tokens).sum() < len(tokens):
        raise ForerunError(
            f"d2t does not name {len(tokens)} different tokens of the target's {target.vocab_size}; "
            "download the head again."
        )
    return tokens.astype(np.int32)
