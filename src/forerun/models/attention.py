"""An attention layer, with the options in which families differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.derived import filled, part
from forerun.models.fields import Fields
from forerun.models.net import Net
from forerun.models.rope import Rope

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    size: int
    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None  # by default, one over the root of the size
    bias: bool = False
    out_bias: bool = False
    normed: bool = False  # each head of the queries and keys
    normed_whole: bool = False  # the queries and the keys, each over all its heads
    values_normed: bool = False
    values_are_keys: bool = False
    gated: bool = False  # each head of the queries comes with a gate for its output
    sinks: bool = False
    shares_kv_with: int | None = None  # in a KV-sharing layer, the layer whose keys and values it reads
    late_queries: bool = False  # projected after the write to the KV cache, where a prompt's rows stop
    boosts: op.Weight | None = None  # [position, 1]. The queries are multiplied by one plus this

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ForerunError(
                f"The model has {self.heads} heads over {self.kv_heads} key-value heads; "
                "num_key_value_heads must divide num_attention_heads."
            )

    @classmethod
    def read(cls, config: Fields, net: Net) -> Self:
        heads, bias = config.size("num_attention_heads"), config.flag("attention_bias")
        size = config.size("head_dim", net.width // heads, most=MAX_HEAD_SIZE)
        return cls(heads, config.size("num_key_value_heads", heads), size, bias=bias, out_bias=bias)

    def write(self, net: Net, layer: int, out: str) -> None:
        at, size = f"{net.root}.{layer}.self_attn", self.size
        q_width, kv_width = self.heads * size, self.kv_heads * size
        q, k, v, output = f"q of {q_width}", f"k of {kv_width}", f"v of {kv_width}", f"attention of {q_width}"

        def projection(name: str, outputs: int, out: str) -> op.Projection:
            return net.projection(f"{at}.{name}_proj", outputs, net.width, out, self.bias)

        def finish(name: str, x: str) -> None:
            if self.normed or self.normed_whole:
                net.norm(f"{at}.{name}_norm", x, x, size if self.normed else {q: q_width, k: kv_width}[x])
            if self.rope is not None:
                net.add(op.ApplyRope(x, net.rope_table(self.rope), size))

        queries = [projection("q", q_width * (1 + self.gated), q)]
        if self.gated:
            queries = [self._half(queries[0], 0, q), self._half(queries[0], 1, "output gate")]
        inputs = [] if self.late_queries else [*queries]
        if self.shares_kv_with is None:
            inputs += [projection("k", kv_width, k)]
            inputs += [] if self.values_are_keys else [projection("v", kv_width, v)]
        net.add(op.Linear("normed", inputs))
        if self.shares_kv_with is None:
            if self.values_normed:
                net.add(op.Norm(k if self.values_are_keys else v, filled(size), net.epsilon, v))
            finish("k", k)
            net.add(op.WriteKV(layer, k, v, size, self.window))
        if self.late_queries:
            net.add(op.Linear("normed", queries))
        finish("q", q)
        if self.boosts is not None:
            net.add(op.Embed(self.boosts, "boost", by_position=True), op.Add(q, q, times="boost"))
        kv_layer = layer if self.shares_kv_with is None else self.shares_kv_with
        sinks = net.tensors.take(f"{at}.sinks", self.heads) if self.sinks else None
        net.add(op.Attend(kv_layer, q, self.scale or 1 / math.sqrt(size), output, sinks=sinks))
        if self.gated:
            net.add(op.Activate("sigmoid", "output gate", output, times=output))
        net.add(op.Linear(output, [net.projection(f"{at}.o_proj", net.width, q_width, out, self.out_bias)]))

    def _half(self, both: op.Projection, which: int, out: str) -> op.Projection:
        def half(weight: op.Weight) -> op.Weight:
            shape = (weight.shape[0] // 2, *weight.shape[1:])
            return part(weight, shape, lambda array: array.reshape(self.heads, 2, -1)[:, which])

        return op.Projection(half(both.weight), out, both.bias and half(both.bias))


def with_windows(
    config: Fields, net: Net, attention: Attention, window: int | None, slides: Callable[[int], bool]
) -> list[Attention]:
    """For each layer. `slides` tells which have the window, where the config does not list them."""
    usual = [SLIDING if window and slides(layer) else FULL for layer in range(net.layers)]
    kinds = config.listed("layer_types", [FULL, SLIDING] if window else [FULL], usual)
    return [replace(attention, window=window if kind == SLIDING else None) for kind in kinds]
