"""From a graph to a program of the C++ core, one weight at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from forerun.engines.cpu import _native
from forerun.models import graph as op
from forerun.models.derived import constant, finite_floats, floats
from forerun.models.finite import is_finite, not_finite
from forerun.models.gguf.grids import grid
from forerun.models.graph import Bits
from forerun.models.weights import FLOAT_TYPES

Entry = tuple[op.Weight, str]
"""A matrix, and the type that it has in memory."""

BLOCK_SIZES = _native.block_sizes()
ROUNDED = {8: "Q8_B", 5: "Q5_0", 4: "Q4_0"}
_WORTH_ROUNDING = 1.25  # times the bytes that it would leave
# So that a target shares matrices with its quantized copy and its draft head.
# A matrix keeps its machine, and so its id, alive.
_packed: WeakValueDictionary[tuple[int, op.Weight, str], _native.Matrix] = WeakValueDictionary()


def pass_bytes(graph: op.Graph, bits: Bits) -> int:
    types = _matrix_types(graph, bits)
    return sum(_bytes(weight, types[weight]) for weight in graph.matrices)


def missing_bytes(graph: op.Graph, machine: _native.Machine, bits: Bits) -> int:
    """What lowering this graph would add to the memory in use."""
    entries = {entry for part in graph.parts for entry in _entries(part, bits)}
    return sum(_bytes(*entry) for entry in entries if (id(machine), *entry) not in _packed)


def _bytes(weight: op.Weight, dtype: str) -> int:
    if dtype == weight.dtype:
        return weight.nbytes
    weights, size = BLOCK_SIZES[dtype]
    return math.prod(weight.shape) * size // weights


def _type(weight: op.Weight, bits: Bits) -> str:
    if bits is None or weight.nbytes < _WORTH_ROUNDING * _bytes(weight, ROUNDED[bits]):
        return weight.dtype
    return ROUNDED[bits]


def _table_type(graph: op.Graph, table: op.Weight) -> str:
    return _shared_types(graph).get(table) or _type(table, graph.bits and 8)


def _shared_types(graph: op.Graph) -> dict[op.Weight, str]:
    return {} if graph.target is None else dict(_entries(graph.target, None))


def _matrix_types(graph: op.Graph, bits: Bits) -> dict[op.Weight, str]:
    """`bits` are a drafter's. A target's output layer keeps 8 bits, and every router all of its own."""
    scores = {mixture.scores for mixture in graph.mixtures}
    types = {
        weight: _type(weight, bits or graph.bits) for each in graph.mixtures for weight in each.matrices()
    }
    for each in graph.projections:
        if bits is None and each.weight.shape[0] == graph.vocab_size:
            types[each.weight] = _table_type(graph, each.weight)
        elif each.weight.shape[0] == graph.vocab_size:
            types[each.weight] = _type(each.weight, graph.output_bits or bits)
        else:
            types[each.weight] = _type(each.weight, None if each.out in scores else bits or graph.bits)
    shared = _shared_types(graph)
    if graph.output_bits and shared.get(graph.output_layer) in FLOAT_TYPES:
        del shared[graph.output_layer]  # a head rounds its own copy, unless the target's is quantized
    return {weight: shared.get(weight, dtype) for weight, dtype in types.items()}


def _entries(graph: op.Graph, bits: Bits) -> list[Entry]:
    """A weight is in memory twice while it is packed, so the largest, the vocabulary's, go first."""
    entries = [(table, _table_type(graph, table)) for table in graph.tables]
    entries += _matrix_types(graph, bits).items()
    return sorted(dict.fromkeys(entries), key=lambda entry: entry[0].shape[0] != graph.vocab_size)


def _pack(weight: op.Weight, dtype: str, machine: _native.Machine, *, drafts: bool) -> _native.Matrix:
    rounded = dtype != weight.dtype
    if rounded and weight.dtype in op.BLOCK_TYPES:
        weight = constant(floats(weight))
    rows = weight.read()
    matrix = _native.Matrix(machine, rows.view("uint8"), weight.dtype, dtype, grid(dtype))
    # Rounding turns a NaN into a number, and nothing judges a drafter's logits. MXFP4's NaN is a number too.
    # Packing has just mapped the pages, so the check costs least here.
    if (rounded or drafts or dtype == "MXFP4") and not is_finite(rows, weight.dtype, machine.threads):
        raise not_finite()
    return matrix


def _field(value: Any, matrices: Mapping[op.Weight, _native.Matrix]) -> Any:
    """As the core takes it. A weight that is no packed matrix goes as its values, column by column."""
    match value:
        case None | str() | int() | float():
            return value
        case op.Projection():
            return _field(list(vars(value).values()), matrices)
        case Sequence():
            return [_field(each, matrices) for each in value]
    return matrices[value] if value in matrices else finite_floats(value).T.ravel().tolist()


def lower(
    graph: op.Graph,
    machine: _native.Machine,
    bits: Bits,
    advance: Callable[[int], None],
    source: _native.Program | None,
) -> _native.Program:
    """`advance` hears of each matrix's share of `missing_bytes` when it has been packed."""
    held = {}
    for entry in _entries(graph, bits):
        if (matrix := _packed.get((id(machine), *entry))) is None:
            matrix = _packed[id(machine), *entry] = _pack(*entry, machine, drafts=bits is not None)
            advance(_bytes(*entry))
        held[entry] = matrix
    matrices = {entry[0]: held[entry] for entry in _matrix_types(graph, bits).items()}
    tables = {table: held[table, _table_type(graph, table)] for table in graph.tables}

    program = _native.Program(machine, graph.context_length, source)
    for operation in graph.operations:
        packed = tables if isinstance(operation, op.Embed) else matrices
        program.append(type(operation).__name__, _field(list(vars(operation).values()), packed))
    return program
