"""A model as a list of operations on named buffers. Families write it, and engines run it.

A buffer holds one vector for each row of a pass, always of one width. A graph's inputs and outputs
have names. A row goes as far as the last write to the KV cache, and further only for an output that it wants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from forerun.errors import ForerunError

Function = Literal["silu", "gelu", "gelu_erf", "relu", "sigmoid", "tanh"]
"""gelu is the approximation by tanh, and gelu_erf the exact function."""
Bits = Literal[4, 5, 8] | None
"""How far matrices are quantized at load. None keeps them as they are stored."""

BLOCK_TYPES = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 1], "Q5_0": [0], "Q5_1": [0, 1], "Q4_K": [0, 1], "Q5_K": [0, 1],
    "Q6_K": [104], "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": [], "Q2_K": [40, 41], "Q3_K": [54], "IQ1_S": [0],
    "IQ1_M": [], "IQ2_XXS": [0], "IQ2_XS": [0], "IQ2_S": [0], "IQ3_XXS": [0], "IQ3_S": [0],
}  # fmt: skip
"""GGUF's quantized types that a matrix or a table may keep, and which pairs of a block's bytes are floats."""
FP8 = "FP8"
"""The type of a matrix in blocks of E4M3 codes (`fp8_blocks.py`), which GGUF does not have."""

LOGITS = "logits"
UNLIMITED = 2**24
"""The context length of a model that knows only the distances between positions."""


def layer_output(layer: int) -> str:
    """The name of a layer's hidden states, which are transformers' `hidden_states[layer + 1]`.

    So the last layer's have had the final norm, and layer -1 is what the first layer reads.
    """
    return f"layer {layer}"


class Weight(Protocol):
    """A hashable array that is read on demand, so that an engine can load one weight at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def dtype(self) -> str:
        """F32, F16, BF16, FP8, or one of `BLOCK_TYPES`."""

    def read(self) -> NDArray[Any]:
        """In float32, float16, or uint16 for the bits of bf16. Blocks come as a last axis of bytes."""

    def __hash__(self) -> int: ...


class Operation:
    """Each is a dataclass. The cpu engine hands its fields, in order, to the function of the same name in
    native/operations/."""


@dataclass(frozen=True)
class Input(Operation):
    """The buffer `name` gets the floats that the caller gives for each row."""

    name: str
    width: int


@dataclass(frozen=True)
class Output(Operation):
    """A caller may ask by `name` for what `x` holds at this point."""

    x: str
    name: str


@dataclass(frozen=True)
class Embed(Operation):
    """The table's row for each token, or for each position."""

    table: Weight
    out: str
    by_position: bool = False


@dataclass(frozen=True)
class Norm(Operation):
    """Each run of the gain's size, over its root mean square. If `centered`, it first loses its mean."""

    x: str
    gain: Weight
    epsilon: float
    out: str
    centered: bool = False


@dataclass(frozen=True)
class AddBias(Operation):
    x: str
    bias: Weight


@dataclass(frozen=True)
class Scale(Operation):
    """In place, by a number or a weight of one element."""

    x: str
    factor: float | Weight


@dataclass(frozen=True)
class Add(Operation):
    """to += x * times, where `times` has a width of one."""

    x: str
    to: str
    times: str | None = None


@dataclass(frozen=True)
class Multiply(Operation):
    """x *= by"""

    x: str
    by: str


@dataclass(frozen=True)
class ChooseBySigmoid(Operation):
    """In place, for `Experts`. Only the `chosen` with the largest sigmoid(score) + bias stay above -inf.

    They become the logarithms of their sigmoids, so their softmax is each one's share of the sigmoids' sum.
    """

    scores: str
    bias: Weight
    chosen: int


@dataclass(frozen=True)
class Slice(Operation):
    x: str
    first: int
    width: int
    out: str


@dataclass(frozen=True)
class Activate(Operation):
    """out = function(x) * times"""

    function: Function
    x: str
    out: str
    times: str | None = None


@dataclass(frozen=True)
class Projection:
    """out = x @ weight.T + bias, or with `add`, that on top of what `out` holds."""

    weight: Weight
    out: str
    bias: Weight | None = None
    add: bool = False


@dataclass(frozen=True)
class Linear(Operation):
    """Several projections of one input, in one step."""

    x: str
    projections: Sequence[Projection]


@dataclass(frozen=True)
class Experts(Operation):
    """The sum of a row's `chosen` best experts, each down(function(gate(x)) * up(x)).

    Each counts by its scale times the softmax of `scores`: over the chosen if `normalize`, else over all.
    Biases are those of one expert after another. With a `limit`, gate(x) is capped at it and up(x) at plus
    or minus it, and an expert is down(function(slope * gate) * gate * (up + 1)).
    """

    x: str
    scores: str
    chosen: int
    normalize: bool
    scales: Weight
    function: Function
    gates: Sequence[Weight]
    ups: Sequence[Weight]
    downs: Sequence[Weight]
    out: str
    gate_biases: Weight | None = None
    up_biases: Weight | None = None
    down_biases: Weight | None = None
    limit: float | None = None
    slope: float = 1.0

    def __post_init__(self) -> None:
        for experts in (self.gates, self.ups, self.downs):
            if len(dtypes := sorted({each.dtype for each in experts})) > 1:
                raise ForerunError(
                    f"The model mixes {' and '.join(dtypes)} among the experts of one layer; "
                    "use a copy whose experts all have one type."
                )

    def matrices(self, first: int | None = None) -> list[Weight]:
        return [*self.gates[:first], *self.ups[:first], *self.downs[:first]]


@dataclass(frozen=True)
class RopeTable(Operation):
    """The cosines and then the sines of each row's position times `frequencies`, all times `gain`."""

    frequencies: Sequence[float]
    gain: float
    out: str


@dataclass(frozen=True)
class ApplyRope(Operation):
    """RoPE, in place. With n frequencies, element i < n of each head is paired with element i + n."""

    x: str
    rope_table: str
    head_size: int


@dataclass(frozen=True)
class WriteKV(Operation):
    """Write the rows' keys and values to the KV cache. A query sees `window` positions, with its own."""

    layer: int
    keys: str
    values: str
    head_size: int
    window: int | None = None


@dataclass(frozen=True)
class Attend(Operation):
    """Attention over the keys and values that `layer` wrote, which several layers may share.

    They are the sequence's own, or with `cross` the kept ones of another sequence, its source. A row sees its
    ancestors within the layer's window, or with `block` every key, before it and after it.
    A `window` of its own hides older keys in the same way, but the KV cache keeps them for forks.
    `bias` is [2 * reach + 1, head], by the key's position less the query's. Its ends hold beyond the reach.
    `sinks` has a score for each head, which joins its softmax as that of a key whose value is zero.
    """

    layer: int
    queries: str
    scale: float
    out: str
    cross: bool = False
    block: bool = False
    bias: Weight | None = None
    window: int | None = None
    sinks: Weight | None = None


@dataclass(frozen=True)
class Convolve(Operation):
    """Each element over its own last values, in place. The weights are [element, tap], the oldest first."""

    x: str
    weights: Weight


@dataclass(frozen=True)
class DeltaRule(Operation):
    """The gated delta rule (Yang et al., 2024). For each row, a head's state S [key, value] becomes

        S *= exp(-rate * softplus(step));  S += outer(key, (value - key @ S) * sigmoid(strength))

    and gives query @ S. Neighbouring heads share a key and a query where there are fewer of those.
    If `tiled`, the heads take them in turn instead.
    """

    queries: str
    keys: str
    values: str
    steps: str
    strengths: str
    rates: Weight
    key_size: int
    out: str
    tiled: bool = False


@dataclass(frozen=True)
class StateSpace(Operation):
    """Mamba-2 (Dao and Gu, 2024), whose C, B and x are the queries, keys and values. With t = softplus(step),

        S *= exp(-rate * t);  S += outer(key, value * t)

    and a head gives query @ S + skip * value. Neighbouring heads share a key and a query, as above.
    """

    queries: str
    keys: str
    values: str
    steps: str
    rates: Weight
    skips: Weight
    key_size: int
    out: str


Stateful = WriteKV | Convolve | DeltaRule | StateSpace
"""The operations that write the KV cache, of which a recurrent layer's state is a part."""


@dataclass(frozen=True)
class Graph:
    operations: Sequence[Operation]
    vocab_size: int
    context_length: int
    bits: Bits = None  # as the user asked
    output_bits: Bits = None  # for a drafter's output layer, where that differs from the other matrices
    target: "Graph | None" = None  # a draft head's, whose packed matrices it shares
    encoder: "Graph | None" = None  # its KV cache is the source of this graph's cross-attention
    family: str | None = None  # the `model_type` of its text model
    longer: "Graph | None" = None  # for a longer context, which changes the logits at every position

    @property
    def parts(self) -> list["Graph"]:
        """Any encoder, and then this graph. The other properties cover one graph alone."""
        return [self] if self.encoder is None else [self.encoder, self]

    @property
    def outputs(self) -> list[str]:
        return [operation.name for operation in self.operations if isinstance(operation, Output)]

    @property
    def hidden_layers(self) -> int:
        """The number of layers whose hidden states are outputs."""
        names = set(self.outputs)
        return next(layer for layer in count() if layer_output(layer) not in names)

    @property
    def embedding(self) -> Weight:
        return self.tables[0]

    @property
    def output_layer(self) -> Weight:
        return self.projections[-1].weight

    @property
    def mixtures(self) -> list[Experts]:
        return [operation for operation in self.operations if isinstance(operation, Experts)]

    @property
    def projections(self) -> list[Projection]:
        linear = [operation for operation in self.operations if isinstance(operation, Linear)]
        return [projection for operation in linear for projection in operation.projections]

    @property
    def matrices(self) -> list[Weight]:
        """The weights that a pass of one row reads whole, if it chooses the first experts."""
        dense = [projection.weight for projection in self.projections]
        return dense + [weight for each in self.mixtures for weight in each.matrices(each.chosen)]

    @property
    def pass_weights(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.matrices)

    @property
    def prefill_operations(self) -> int:
        """How many of the operations a row takes that wants no output."""
        return max((i + 1 for i, each in enumerate(self.operations) if isinstance(each, Stateful)), default=0)

    @property
    def prompt_multiply_adds(self) -> int:
        """In the matrices, for a row that wants no output."""
        return replace(self, operations=self.operations[: self.prefill_operations]).pass_weights

    @property
    def tables(self) -> list[Weight]:
        """The weights of which a pass reads single rows."""
        return [operation.table for operation in self.operations if isinstance(operation, Embed)]

    @property
    def forgets(self) -> bool:
        """Whether a KV cache may lose what a fork of its earlier tokens would need."""
        stateful = [each for each in self.operations if isinstance(each, Stateful)]
        return any(not isinstance(each, WriteKV) or each.window is not None for each in stateful)
