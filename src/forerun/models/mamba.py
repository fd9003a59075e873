"""A Mamba-2 layer, which stands in for attention in most layers of a hybrid."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from forerun import numerics
from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.attention import MAX_HEAD_SIZE
from forerun.models.derived import computed
from forerun.models.fields import Fields
from forerun.models.net import Net

MAMBA_FIELDS = (
    "mamba_chunk_size", "mamba_conv_bias", "mamba_d_conv", "mamba_d_head", "mamba_d_state", "mamba_expand",
    "mamba_n_groups", "mamba_n_heads", "mamba_proj_bias", "time_step_limit",
)  # fmt: skip
# transformers 5 saves an infinity as an object.
_NO_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}]


@dataclass(frozen=True)
class Mamba:
    heads: int
    inner: int  # the width of all heads together
    state_size: int
    taps: int
    bias: bool
    convolution_bias: bool

    @classmethod
    def read(cls, config: Fields, net: Net) -> Self:
        config.assume(mamba_conv_bias=True)
        config.only("time_step_limit", *_NO_LIMIT)
        config.only("mamba_n_groups", 1)
        heads, inner = config.size("mamba_n_heads", 128), config.size("mamba_expand", 2) * net.width
        if inner % heads:
            raise ForerunError("The model's mamba_n_heads must divide mamba_expand times hidden_size.")
        config.only("mamba_d_head", "auto", inner // heads)
        return cls(
            heads,
            inner,
            state_size=config.size("mamba_d_state", 256, most=MAX_HEAD_SIZE),
            taps=config.size("mamba_d_conv", 4, least=2),
            bias=config.flag("mamba_proj_bias"),
            convolution_bias=config.flag("mamba_conv_bias"),
        )

    def write(self, net: Net, layer: int, out: str) -> None:
        at, take = f"{net.root}.{layer}.mamba", net.tensors.take
        inner, size, width = self.inner, self.state_size, self.inner + 2 * self.state_size
        parts = {"mamba gate": inner, "convolved": width, "steps": self.heads}
        net.add(
            op.Linear("normed", net.fused(f"{at}.in_proj", parts, self.bias)),
            op.AddBias("steps", take(f"{at}.dt_bias", self.heads)),
        )
        net.convolve(f"{at}.conv1d", "convolved", width, self.taps, self.convolution_bias)
        rates, skips = decay_rates(net, at, self.heads), take(f"{at}.D", self.heads)
        net.add(
            op.Activate(net.function, "convolved", "convolved"),
            op.Slice("convolved", 0, inner, "values"),
            op.Slice("convolved", inner, size, "keys"),
            op.Slice("convolved", inner + size, size, "queries"),
            op.StateSpace("queries", "keys", "values", "steps", rates, skips, size, "recalled"),
            op.Activate("silu", "mamba gate", "recalled", times="recalled"),
        )
        net.norm(f"{at}.norm", "recalled", "recalled", inner)
        net.add(op.Linear("recalled", [net.projection(f"{at}.out_proj", net.width, inner, out, self.bias)]))


def decay_rates(net: Net, at: str, heads: int) -> op.Weight:
    """A checkpoint has their logarithms, and a converted file their negatives."""
    stored = net.tensors.take(f"{at}.A_log", heads)
    return computed(stored, np.negative if net.tensors.converted else numerics.exp)
