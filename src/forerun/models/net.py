"""What families write their operations with. The residual is the buffer "stream", and its norm "normed"."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Self

import numpy as np

from forerun.models import graph as op
from forerun.models.derived import computed, filled, rows, unstacked
from forerun.models.fields import Fields, Tensors
from forerun.models.rope import Rope

MAX_LAYERS, MAX_EXPERTS = 512, 1024
FUNCTIONS: dict[str, op.Function] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu"),
    "gelu": "gelu_erf",
    "relu": "relu",
}


def read_function(config: Fields, name: str, default: str) -> op.Function:
    return FUNCTIONS[config.choice(name, list(FUNCTIONS), default)]


@dataclass(frozen=True)
class Mixture:
    count: int
    chosen: int
    inner: int
    normalize: bool = True
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of an expert's own matrices

    @classmethod
    def read(cls, config: Fields, chosen: str = "num_experts_per_tok", normalize: bool = True) -> Self:
        config.ignore("output_router_logits", "router_aux_loss_coef")
        count = config.size(
            "num_local_experts" if "num_local_experts" in config else "num_experts", most=MAX_EXPERTS
        )
        return cls(count, config.size(chosen, most=count), config.size("moe_intermediate_size"), normalize)


@dataclass
class Net:
    tensors: Tensors
    vocab_size: int
    context_length: int
    layers: int
    width: int
    epsilon: float
    tied: bool
    function: op.Function
    gain_offset: float = 0  # some families store a norm's gain less one
    root: str = "model.layers"  # a layer's tensors are named by this and its number
    _operations: list[op.Operation] = field(default_factory=list)
    _rope_tables: dict[Rope, str] = field(default_factory=dict)

    @classmethod
    def read(cls, config: Fields, tensors: Tensors, function: op.Function | None = None) -> Self:
        """From the fields that most families share."""
        return cls(
            tensors,
            vocab_size=config.size("vocab_size"),
            context_length=config.size("max_position_embeddings"),
            layers=config.size("num_hidden_layers", most=MAX_LAYERS),
            width=config.size("hidden_size"),
            epsilon=config.number("rms_norm_eps", 1e-6),
            tied=config.flag("tie_word_embeddings"),
            function=function or read_function(config, "hidden_act", "silu"),
        )

    def add(self, *operations: op.Operation) -> None:
        self._operations += operations

    def embed(self, name: str = "model.embed_tokens") -> None:
        self.add(op.Embed(self.tensors.take(f"{name}.weight", self.vocab_size, self.width), "stream"))

    def norm(self, name: str, x: str = "stream", out: str = "normed", size: int | None = None) -> None:
        offset = 0 if self.tensors.converted else self.gain_offset
        gain = computed(self.tensors.take(f"{name}.weight", size or self.width), partial(np.add, offset))
        self.add(op.Norm(x, gain, self.epsilon, out))

    def layer_norm(self, name: str, out: str = "normed") -> None:
        gain, bias = (self.tensors.take(f"{name}.{part}", self.width) for part in ("weight", "bias"))
        self.add(op.Norm("stream", gain, self.epsilon, out, centered=True), op.AddBias(out, bias))

    def projection(self, name: str, outputs: int, inputs: int, out: str, bias: bool = False) -> op.Projection:
        """A projection into the residual stream adds to it."""
        weight = self.tensors.take(f"{name}.weight", outputs, inputs)
        added = self.tensors.take(f"{name}.bias", outputs) if bias else None
        return op.Projection(weight, out, added, add=out == "stream")

    def fused(self, name: str, widths: Mapping[str, int], bias: bool = False) -> list[op.Projection]:
        """Projections that are stored as one, each into a buffer of its width."""
        whole = self.projection(name, sum(widths.values()), self.width, "", bias)
        return [
            op.Projection(
                rows(whole.weight, first, width), out, whole.bias and rows(whole.bias, first, width)
            )
            for (out, width), first in zip(widths.items(), accumulate([0, *widths.values()]), strict=False)
        ]

    def convolve(self, name: str, x: str, width: int, taps: int, bias: bool) -> None:
        self.add(op.Convolve(x, self.tensors.take(f"{name}.weight", width, 1, taps)))
        if bias:
            self.add(op.AddBias(x, self.tensors.take(f"{name}.bias", width)))

    def rope_table(self, rope: Rope) -> str:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = f"rope table {len(self._rope_tables)}"
            self.add(op.RopeTable(rope.frequencies, rope.gain, self._rope_tables[rope]))
        return self._rope_tables[rope]

    def mlp(self, at: str, inner: int, out: str = "stream", bias: bool = False) -> None:
        self.gated(
            self.projection(f"{at}.gate_proj", inner, self.width, f"gate of {inner}", bias),
            self.projection(f"{at}.up_proj", inner, self.width, f"up of {inner}", bias),
            self.projection(f"{at}.down_proj", self.width, inner, out, bias),
        )

    def gated(self, gate: op.Projection, up: op.Projection, down: op.Projection) -> None:
        self.add(
            op.Linear("normed", [gate, up]),
            op.Activate(self.function, gate.out, gate.out, times=up.out),
            op.Linear(gate.out, [down]),
        )

    def router(self, name: str, mixture: Mixture, bias: bool = False) -> None:
        self.add(op.Linear("normed", [self.projection(name, mixture.count, self.width, "scores", bias)]))

    def experts(
        self,
        at: str,
        mixture: Mixture,
        out: str,
        scales: op.Weight | None = None,
        stacks: tuple[str, str] | None = None,
    ) -> None:
        """By the `router`'s scores. Checkpoints store each expert's matrices, or stacks of them all.

        `stacks` are a family's own names for that of the gates with the ups, and for that of the downs.
        """
        take, width, inner, everyone = self.tensors.take, self.width, mixture.inner, range(mixture.count)
        mlx = at.removesuffix("experts") + "switch_mlp"
        first, second = stacks or (f"{at}.gate_up_proj", f"{at}.down_proj")
        if stacks or first in self.tensors:
            gates, ups = unstacked(take(first, mixture.count, 2 * inner, width), 2)
            [downs] = unstacked(take(second, mixture.count, width, inner), 1)
        elif f"{mlx}.gate_proj.weight" in self.tensors:
            [gates] = unstacked(take(f"{mlx}.gate_proj.weight", mixture.count, inner, width), 1)
            [ups] = unstacked(take(f"{mlx}.up_proj.weight", mixture.count, inner, width), 1)
            [downs] = unstacked(take(f"{mlx}.down_proj.weight", mixture.count, width, inner), 1)
        else:
            gate, up, down = mixture.names
            gates = [take(f"{at}.{i}.{gate}.weight", inner, width) for i in everyone]
            ups = [take(f"{at}.{i}.{up}.weight", inner, width) for i in everyone]
            downs = [take(f"{at}.{i}.{down}.weight", width, inner) for i in everyone]
        routing = "scores", mixture.chosen, mixture.normalize, scales or filled(mixture.count)
        self.add(op.Experts("normed", *routing, self.function, gates, ups, downs, out))

    def end_layer(self, layer: int) -> None:
        """The last layer's hidden states come after the final norm, so `logits` names them."""
        if layer < self.layers - 1:
            self.add(op.Output("stream", op.layer_output(layer)))

    def output_layer(
        self, weight: op.Weight, bias: op.Weight | None = None, cap: float | None = None, gain: float = 1
    ) -> None:
        """The logits of "normed", times `gain` and then under a soft `cap`."""
        self.add(op.Linear("normed", [op.Projection(weight, "logits", bias)]))
        if (factor := gain / (cap or 1)) != 1:
            self.add(op.Scale("logits", factor))
        if cap is not None:
            self.add(op.Activate("tanh", "logits", "logits"), op.Scale("logits", cap))
        self.add(op.Output("logits", op.LOGITS))

    def logits(
        self,
        cap: float | None = None,
        scale: float | None = None,
        bias: op.Weight | None = None,
        encoder: Self | None = None,
    ) -> op.Graph:
        """Ends the list, from "normed" times `scale`."""
        self.add(op.Output("normed", op.layer_output(self.layers - 1)))
        if scale is not None:
            self.add(op.Scale("normed", scale))
        table = next(each.table for each in self._operations if isinstance(each, op.Embed))
        # As in transformers, an output layer that was saved counts, even where the config ties it.
        if "lm_head.weight" in self.tensors or not self.tied:
            table = self.tensors.take("lm_head.weight", self.vocab_size, self.width)
        self.output_layer(table, bias, cap)
        return replace(self._graph(), encoder=encoder._graph() if encoder else None)

    def head_graph(self, target: op.Graph) -> op.Graph:
        """Ends a draft head's list."""
        return op.Graph(self._operations, target.vocab_size, target.context_length, target=target)

    def _graph(self) -> op.Graph:
        context = max([self.context_length, *(rope.reach for rope in self._rope_tables)])
        return op.Graph(self._operations, self.vocab_size, context)
