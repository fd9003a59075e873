"""The `Engine` protocol over a program of the C++ core."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import Arrays, EncoderInput, KVCache, Output, Rows, Top, Traits
from forerun.engines.cpu import _native
from forerun.engines.cpu.host import free_memory
from forerun.engines.cpu.lowering import lower, missing_bytes, pass_bytes
from forerun.errors import EngineError, ForerunError
from forerun.models.graph import LOGITS, Bits, Graph, layer_output

# Enough rows to hide the reading of the weights behind arithmetic, and few enough that a reply waits little.
_SHORT_CHUNK = 72


@dataclass(frozen=True)
class _Output:
    machine: _native.Machine
    rows: NDArray[np.float32]
    hidden: NDArray[np.float32] | None
    named: Arrays

    def row(self, i: int) -> NDArray[np.float32]:
        row: NDArray[np.float32] = self.rows[i]
        return row

    def top(self, i: int, k: int) -> Top:
        k = min(k, self.rows.shape[1])
        ids, best = np.empty(k, np.int32), np.empty(k, np.float32)
        return Top(ids, best, self.machine.top(self.rows[i], ids, best))


def _traits(graph: Graph) -> Traits:
    traits = Traits(forgets=graph.forgets, hidden_layers=graph.hidden_layers)
    if LOGITS in graph.outputs and graph.projections:
        traits = replace(traits, output_share=math.prod(graph.output_layer.shape) / graph.pass_weights)
    if not graph.mixtures:
        # Twice the rows unpack each panel half as often. More outgrow the second-level cache.
        # A KV cache that forgets can be forked only between chunks, so it keeps the short ones.
        rows = _SHORT_CHUNK if graph.forgets else 2 * _SHORT_CHUNK
        return replace(traits, prefill_chunk=rows, prefill_chunk_beside_decoding=_SHORT_CHUNK)
    chosen = sum(weight.nbytes for each in graph.mixtures for weight in each.matrices(each.chosen))
    stored = sum(weight.nbytes for each in graph.mixtures for weight in each.matrices())
    return replace(
        traits,
        # An expert sees only a few of the rows, so it takes more of them to hide its reading.
        prefill_chunk=3 * _SHORT_CHUNK,
        expert_share=chosen / sum(weight.nbytes for weight in graph.matrices),
        expert_chance=chosen / stored,
    )


def require_memory(graph: Graph, machine: _native.Machine, bits: Bits) -> None:
    if (needed := missing_bytes(graph, machine, bits)) > (free := free_memory()):
        raise _too_large(needed, f"{free / 1e9:.1f} GB are free")


def _too_large(needed: int, reason: str) -> ForerunError:
    return ForerunError(
        f"The model needs {needed / 1e9:.1f} GB of memory, but {reason}; "
        "close other programs, or use a smaller model."
    )


class CpuEngine:
    def __init__(
        self,
        graph: Graph,
        machine: _native.Machine,
        bits: Bits = None,
        advance: Callable[[int], None] = lambda done: None,
        source: "CpuEngine | None" = None,
    ) -> None:
        """The graph's cross-attention reads the KV caches of `source`."""
        self.vocab_size = graph.vocab_size
        self.context_length = graph.context_length
        self.machine = machine
        self.pass_bytes = pass_bytes(graph, bits)
        self.pass_weights = graph.pass_weights
        self.traits = _traits(graph)
        self._logits_width = graph.vocab_size if LOGITS in graph.outputs else 0
        self.prompt_multiply_adds = graph.prompt_multiply_adds
        require_memory(graph, machine, bits)
        other = source._program if source else None
        try:
            self._program: _native.Program = lower(graph, machine, bits, advance, other)
        except MemoryError as error:
            raise _too_large(missing_bytes(graph, machine, bits), "the system refused it") from error

    def output_width(self, name: str) -> int:
        return self._program.output_width(name)

    def read_weights(self) -> int:
        """Only load each weight from memory, with no arithmetic. The time of this is the floor.

        It gives their bytes, which are fewer than `pass_bytes` where bf16 gets 12-bit packing.
        """
        return self._program.read_weights()

    def kv_cache_bytes(self, slots: int, rows: int) -> int:
        return self._program.cache_bytes(slots, rows)

    def open(self, encoder_input: EncoderInput | None = None) -> KVCache:
        return self._program.open()

    def run(self, batch: Sequence[Rows]) -> Sequence[Output]:
        try:
            return self._run(batch)
        except MemoryError as error:
            raise EngineError(
                "There is no memory left for the KV cache; use shorter or fewer prompts."
            ) from error

    def _run(self, batch: Sequence[Rows]) -> Sequence[Output]:
        """The core reads and fills arrays, each bound to a share and to a name in the graph."""
        width, shares, inputs, outputs, found = self.output_width, [], [], [], []
        shortlists: dict[int, NDArray[np.bool_]] = {}
        logits = np.empty((sum([rows.wanted for rows in batch]), self._logits_width), np.float32)
        for share, rows in enumerate(batch):
            if rows.wanted < 0:
                raise ValueError("the number of wanted rows is negative")
            source = cast("_native.KVCache | None", rows.source)
            shares.append((cast(_native.KVCache, rows.kv_cache), rows.tokens, rows.parents, source))
            own, logits, hidden, named = logits[: rows.wanted], logits[rows.wanted :], None, {}
            if self._logits_width:
                outputs.append((share, LOGITS, own))
                if rows.shortlist is not None:
                    shortlists[len(outputs) - 1] = rows.shortlist
            if len(rows.hidden_layers):
                names = [layer_output(layer) for layer in rows.hidden_layers]
                hidden = np.empty((len(rows.tokens), len(names), width(names[0])), np.float32)
                outputs += [(share, name, hidden[:, i]) for i, name in enumerate(names)]
            for name in rows.outputs:
                named[name] = np.empty((rows.wanted, width(name)), np.float32)
                outputs.append((share, name, named[name]))
            for name, values in rows.inputs.items():
                inputs.append((share, name, np.ascontiguousarray(values)))
            found.append(_Output(self.machine, own, hidden, named))
        self._program.run(shares, inputs, outputs, shortlists)
        return found
