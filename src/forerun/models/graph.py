"""A model as a list of operations on named buffers. Families write it, and engines run it.

A buffer holds one vector for each row of a pass. The last buffer written is the logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Protocol

from numpy.typing import NDArray


class Weight(Protocol):
    """A hashable promise of an array, so that an engine can load one weight at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    def read(self) -> NDArray[Any]:
        """In float32, float16, or uint16 for the bits of bf16."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Embed:
    table: Weight
    out: str


@dataclass(frozen=True)
class RmsNorm:
    x: str
    gain: Weight
    epsilon: float
    out: str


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
class Angles:
    """The cosines and then the sines of each row's position times `frequencies`."""

    frequencies: Sequence[float]
    out: str


@dataclass(frozen=True)
class Rotate:
    """Rotary embedding in place: element i of each head turns with element i + head_size / 2."""

    x: str
    angles: str


@dataclass(frozen=True)
class Remember:
    """Write the rows' keys and values to the cache."""

    layer: int
    keys: str
    values: str


@dataclass(frozen=True)
class Narrow:
    """From here on, only the rows whose logits are wanted."""


@dataclass(frozen=True)
class Attend:
    layer: int
    queries: str
    scale: float
    out: str


@dataclass(frozen=True)
class SiluGate:
    """out = silu(gate) * up"""

    gate: str
    up: str
    out: str


Operation = Embed | RmsNorm | Linear | Angles | Rotate | Remember | Narrow | Attend | SiluGate


@dataclass(frozen=True)
class Graph:
    operations: Sequence[Operation]
    vocab_size: int
    context_length: int
    layers: int
    kv_heads: int
    head_size: int

    @property
    def matrices(self) -> list[Weight]:
        """The weights that a pass reads whole."""
        linear = [operation for operation in self.operations if isinstance(operation, Linear)]
        return [projection.weight for operation in linear for projection in operation.projections]

    @property
    def prompt_multiply_adds(self) -> int:
        """In the matrices, for a row whose logits are not wanted."""
        before = list(takewhile(lambda operation: not isinstance(operation, Narrow), self.operations))
        return sum(math.prod(weight.shape) for weight in replace(self, operations=before).matrices)

    @property
    def tables(self) -> list[Weight]:
        """The weights of which a pass reads single rows."""
        return [operation.table for operation in self.operations if isinstance(operation, Embed)]
