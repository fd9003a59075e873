"""From a graph to launches on buffers that never move."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from forerun.engines.cuda.cache import NO_WINDOW, Layout, Shelf
from forerun.engines.cuda.device import Device
from forerun.engines.cuda.kernels import attention, heads, ranking, rowwise
from forerun.engines.cuda.kernels.product import product
from forerun.engines.cuda.launch import MAX_ROWS, Launch, Workspace, divide_up
from forerun.engines.cuda.matrices import Matrix, pack
from forerun.engines.cuda.plan import Plan
from forerun.models import graph as op
from forerun.models.derived import floats


def device_bytes(weights: Sequence[op.Weight]) -> int:
    return sum(2 * math.prod(weight.shape) for weight in set(weights))


class Program:
    """A Llama layer takes nine launches: a step's projections are one product, which also applies their
    bias, gate or sum, and RoPE waits for the kernel that reads its heads."""

    def __init__(
        self, graph: op.Graph, device: Device, advance: Callable[[int], None], *, ranks: bool
    ) -> None:
        """`advance` hears of each matrix's bytes once it is on the device."""
        self.launches: list[Launch] = []
        self.plan = Plan(device, graph.context_length)
        self.tile_rows = MAX_ROWS
        self._advance, self._workspace = advance, Workspace(device.place)
        self._count = self.plan.parts.counts
        self._buffers: dict[str, heads.Heads] = {}
        self._matrices: dict[tuple[op.Weight, ...], Matrix] = {}
        self._halves = _only_multiplied(graph)
        self.layout, self._layers = _shelve(graph, device)

        self._outputs: dict[str, torch.Tensor] = {}
        self._lower_all(graph.operations[: graph.prefill_operations])
        self._count = self.plan.parts.counts[2:]  # only the rows that want logits go on
        self._lower_all(graph.operations[graph.prefill_operations :])
        self.logits = self._outputs[op.LOGITS]
        self.summary = None
        if ranks:
            shape = MAX_ROWS, divide_up(graph.vocab_size, ranking.STRETCH), 2 * ranking.BEST + 1
            self.summary = self._workspace.get("summary", *shape)
            self.launches.append(ranking.rank(self._count, self.logits, self.summary))

    def run(self, rows: int) -> None:
        """The plan that was sent last, which has at most so many rows."""
        for launch in self.launches:
            launch(rows)

    def _lower_all(self, operations: Sequence[op.Operation]) -> None:
        pending = list(reversed(operations))
        while pending:
            operation = pending.pop()
            if isinstance(operation, op.Linear) and pending and (gate := _gate(operation, pending[-1])):
                self._multiply(operation.x, operation.projections, gate)
                pending.pop()
            else:
                self._lower(operation)

    def _lower(self, operation: op.Operation) -> None:
        count, plan, read, emit = self._count, self.plan.parts, self._read, self.launches.append
        match operation:
            case op.Embed(table, out, by_position):
                indices = plan.positions if by_position else plan.tokens
                emit(rowwise.embed(count, indices, self._matrix([table]), self._write(out, table.shape[1])))
            case op.Norm(x, gain, epsilon, out, centered):
                given, gains = read(x), self._vector(floats(gain))
                emit(rowwise.norm(count, given, gains, epsilon, centered, self._write(out, given.shape[1])))
            case op.AddBias(x, bias):
                biases = self._vector(floats(bias)).expand_as(read(x))
                emit(rowwise.combine(count, read(x), read(x), plus=biases))
            case op.Scale(x, factor):
                number = factor if isinstance(factor, float | int) else floats(factor).item()
                emit(rowwise.combine(count, read(x), read(x), factor=number))
            case op.Add(x, to, None):
                emit(rowwise.combine(count, read(x), read(to), plus=read(to)))
            case op.Slice(x, first, width, out):
                emit(rowwise.combine(count, read(x)[:, first : first + width], self._write(out, width)))
            case op.Activate(function, x, out, times):
                given, factors = read(x), None if times is None else read(times)
                result = self._write(out, given.shape[1])
                emit(rowwise.combine(count, given, result, function=function, times=factors))
            case op.Linear(x, projections):
                apart = any(each.add for each in projections)
                for group in [[each] for each in projections] if apart else [projections]:
                    self._multiply(x, group)
            case op.RopeTable(frequencies, gain, out):
                result = self._write(out, 2 * len(frequencies))
                emit(rowwise.rope_table(count, plan.positions, self._vector(frequencies), gain, result))
            case op.ApplyRope(x, rope_table):
                self._buffers[x] = heads.Heads(read(x), read(rope_table))
            case op.WriteKV(layer, keys, values):
                emit(heads.write_kv(plan, self._layers[layer], self._buffers[keys], read(values)))
            case op.Attend(layer, x, scale, out):
                queries, place = self._buffers[x], self._layers[layer]
                result = self._write(out, queries.values.shape[1])
                self.launches += attention.attend(count, plan, place, queries, scale, result, self._workspace)
                self.tile_rows = min(self.tile_rows, attention.tile_rows(place, result))
            case op.Output(x, name):
                self._outputs[name] = read(x)
            case _:
                raise ValueError(f"there is no kernel for {type(operation).__name__}")

    def _multiply(
        self, x: str, projections: Sequence[op.Projection], gate: op.Activate | None = None
    ) -> None:
        given, first, widths = self._read(x), projections[0], [each.weight.shape[0] for each in projections]
        if given.dtype != self.layout.dtype:
            exact, given = given, self._workspace.get("rounded", *given.shape, dtype=self.layout.dtype)
            self.launches.append(rowwise.combine(self._count, exact, given))
        matrix, bias = self._matrix([each.weight for each in projections], woven=gate is not None), None
        if any(each.bias is not None for each in projections):
            biases = [
                np.zeros(width) if each.bias is None else floats(each.bias)
                for each, width in zip(projections, widths, strict=True)
            ]
            bias = self._vector(np.concatenate(biases) if gate is None else np.stack(biases, 1).ravel())
        if gate is not None:
            out = self._write(gate.out, widths[0])
        elif first.add:
            out = self._read(first.out)
        else:
            out = self._write(" and ".join(each.out for each in projections), matrix.outputs)
            for each, part in zip(projections, out.split(widths, 1), strict=True):
                self._buffers[each.out] = heads.Heads(part, None)
        function = None if gate is None else gate.function
        self.launches.append(
            product(self._count, given, matrix, bias, out, self._workspace, gate=function, add=first.add)
        )

    def _read(self, name: str) -> torch.Tensor:
        values, rope_table = self._buffers[name]
        if rope_table is not None:
            raise ValueError("only attention can read heads after RoPE")
        return values

    def _write(self, name: str, width: int) -> torch.Tensor:
        dtype = self.layout.dtype if name in self._halves else torch.float32
        buffer = self._workspace.get(name, MAX_ROWS, width, dtype=dtype)
        self._buffers[name] = heads.Heads(buffer, None)
        return buffer

    def _matrix(self, weights: Sequence[op.Weight], *, woven: bool = False) -> Matrix:
        if (key := tuple(weights)) not in self._matrices:
            self._matrices[key] = pack(weights, self.layout.dtype, self.layout.place, woven=woven)
            self._advance(device_bytes(weights))
        return self._matrices[key]

    def _vector(self, values: object) -> torch.Tensor:
        return torch.tensor(np.asarray(values, np.float32), device=self.layout.place)


def _gate(linear: op.Linear, after: op.Operation) -> op.Activate | None:
    """`after`, if it gates one of the step's two projections with the other, in place."""
    if not isinstance(after, op.Activate) or after.out != after.x:
        return None
    outs = [each.out for each in linear.projections if not each.add]
    return after if outs == [after.x, after.times] else None


def _only_multiplied(graph: op.Graph) -> set[str]:
    """The buffers to hold in 16 bits: the products' inputs, but for those that collect sums."""
    sums = {each.to for each in graph.operations if isinstance(each, op.Add)}
    sums |= {each.out for each in graph.projections if each.add}
    return {each.x for each in graph.operations if isinstance(each, op.Linear)} - sums


def _shelve(graph: op.Graph, device: Device) -> tuple[Layout, dict[int, heads.Layer]]:
    widths = {each.out: each.weight.shape[0] for each in graph.projections}
    writes = [each for each in graph.operations if isinstance(each, op.WriteKV)]
    kinds = {each: (min(each.window or NO_WINDOW, NO_WINDOW), widths[each.keys]) for each in writes}
    order, dtype = list(dict.fromkeys(kinds.values())), device.precision(graph)
    shelves, layers = [Shelf(*kind) for kind in order], {}
    for operation, kind in kinds.items():
        shelf = shelves[index := order.index(kind)]
        layers[operation.layer] = heads.Layer(
            shelf, index, len(order), shelf.layers, operation.head_size, dtype
        )
        shelf.layers += 1
    return Layout(shelves, dtype, device.place, graph.context_length), layers
