"""A model as a list of operations on named buffers. Families write it, and engines run it.

A buffer holds one vector for each row of a pass, always of one width. The last new value is the logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Function = Literal["silu", "gelu", "sigmoid", "tanh"]
"""gelu is its approximation by tanh."""
Bits = Literal[4, 5, 8] | None
"""How far matrices are quantized at load. None keeps them as they are stored."""

BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
"""GGUF's quantized types that a matrix or a table may keep."""


class Weight(Protocol):
    """A hashable promise of an array, so that an engine can load one weight at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def dtype(self) -> str:
        """F32, F16, BF16, or one of `BLOCK_TYPES`."""

    def read(self) -> NDArray[Any]:
        """In float32, float16, or uint16 for the bits of bf16. Blocks come as a last axis of bytes."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Embed:
    """The table's row for each token, or for each position."""

    table: Weight
    out: str
    by_position: bool = False


@dataclass(frozen=True)
class Norm:
    """Each run of the gain's size, over its root mean square. If `centered`, it first loses its mean."""

    x: str
    gain: Weight
    epsilon: float
    out: str
    centered: bool = False


@dataclass(frozen=True)
class AddBias:
    x: str
    bias: Weight


@dataclass(frozen=True)
class Scale:
    """In place, by a number or a weight of one element."""

    x: str
    factor: float | Weight


@dataclass(frozen=True)
class Add:
    """to += x * times, where `times` has a width of one."""

    x: str
    to: str
    times: str | None = None


@dataclass(frozen=True)
class Slice:
    x: str
    first: int
    width: int
    out: str


@dataclass(frozen=True)
class Activate:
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
class Linear:
    """Several projections of one input, in one step."""

    x: str
    projections: Sequence[Projection]


@dataclass(frozen=True)
class Experts:
    """The sum of a row's `chosen` best experts, each down(function(gate(x)) * up(x)).

    Each counts by its scale times the softmax of `scores`: over the chosen if `normalize`, else over all.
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

    def matrices(self, count: int | None = None) -> list[Weight]:
        return [*self.gates[:count], *self.ups[:count], *self.downs[:count]]


@dataclass(frozen=True)
class Angles:
    """The cosines and then the sines of each row's position times `frequencies`, all times `gain`."""

    frequencies: Sequence[float]
    gain: float
    out: str


@dataclass(frozen=True)
class Rotate:
    """Rotary embedding in place. With n frequencies, element i < n of each head turns with element i + n."""

    x: str
    angles: str
    head_size: int


@dataclass(frozen=True)
class Remember:
    """Write the rows' keys and values to the cache. A query sees `window` positions, its own among them."""

    layer: int
    keys: str
    values: str
    head_size: int
    window: int | None = None


@dataclass(frozen=True)
class Attend:
    """To what `layer` has remembered. Several layers' queries may attend to one."""

    layer: int
    queries: str
    scale: float
    out: str


@dataclass(frozen=True)
class Convolve:
    """Each element over its own last values, in place. The weights are [element, tap], the oldest first."""

    x: str
    weights: Weight


@dataclass(frozen=True)
class DeltaRule:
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
class Narrow:
    """From here on, only the rows whose logits are wanted."""


Remembering = Remember | Convolve | DeltaRule
Operation = (
    Embed | Norm | AddBias | Scale | Add | Slice | Activate | Linear | Experts | Angles | Rotate | Attend
    | Narrow | Remembering
)  # fmt: skip


@dataclass(frozen=True)
class Graph:
    operations: Sequence[Operation]
    vocab_size: int
    context_length: int
    bits: Bits = None  # as the user asked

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
    def prompt_multiply_adds(self) -> int:
        """In the matrices, for a row whose logits are not wanted."""
        before = list(takewhile(lambda operation: not isinstance(operation, Narrow), self.operations))
        return sum(math.prod(weight.shape) for weight in replace(self, operations=before).matrices)

    @property
    def tables(self) -> list[Weight]:
        """The weights of which a pass reads single rows."""
        return [operation.table for operation in self.operations if isinstance(operation, Embed)]

    @property
    def forgets(self) -> bool:
        """Whether a cache may lose what a fork of its earlier tokens would need."""
        remembering = [each for each in self.operations if isinstance(each, Remembering)]
        return any(not isinstance(each, Remember) or each.window is not None for each in remembering)
