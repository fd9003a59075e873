"""The `Engine` protocol over CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch

from forerun.decoding.engine import EncoderInput, KVCache, Output, Rows, Traits, require_only_logits
from forerun.engines.cuda.cache import PagedCache
from forerun.engines.cuda.device import EXCLUSIVE, Device, room_for_caches
from forerun.engines.cuda.launch import MAX_ROWS, PADDED_ROWS
from forerun.engines.cuda.logits import DeviceLogits
from forerun.engines.cuda.lowering import Program, device_bytes
from forerun.engines.cuda.plan import Row
from forerun.models.graph import Graph


class CudaEngine:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        advance: Callable[[int], None] = lambda done: None,
        *,
        drafts: bool = False,
    ) -> None:
        """If it `drafts`, each pass brings its rows' best logits along."""
        self.vocab_size = graph.vocab_size
        self.context_length = graph.context_length
        self.pass_bytes = device_bytes(graph.matrices)
        self.pass_weights = graph.pass_weights
        self.traits = Traits(forgets=graph.forgets, prefill_chunk=MAX_ROWS)
        self.device = device
        # Tensors made in a caller's inference mode could not be written in the loop's thread.
        with EXCLUSIVE, torch.inference_mode(False):
            program = self._program = Program(graph, device, advance, ranks=drafts)
            self._summary = None if program.summary is None else device.staging(program.summary)
            # The plan is still empty, so the kernels that run while they are recorded touch nothing.
            self._replays = {rows: device.record(partial(program.run, rows)) for rows in PADDED_ROWS}

    def kv_cache_bytes(self, slots: int, rows: int) -> int:
        return self._program.layout.bytes(slots, rows)

    def open(self, encoder_input: EncoderInput | None = None) -> KVCache:
        return PagedCache(self._program.layout)

    def run(self, batch: Sequence[Rows]) -> Sequence[Output]:
        """It returns when the device has finished, so its time is the cost that the planner should see."""
        require_only_logits(batch, "the cuda engine")
        before = {cache: len(cache.parents) for cache in map(self._checked, batch)}
        if len(before) < len(batch):
            raise ValueError("a KV cache comes twice in one pass")
        rows: list[Row] = []
        found = DeviceLogits([], [])
        try:
            with EXCLUSIVE, room_for_caches():
                for (cache, first), share in zip(before.items(), batch, strict=True):
                    cache.extend(share.parents)
                    unwanted = len(share.tokens) - share.wanted
                    rows += [
                        Row(cache, first + i, token, i >= unwanted) for i, token in enumerate(share.tokens)
                    ]
                if rows:
                    self._replay(rows, found)
        except BaseException:
            for cache, count in before.items():
                cache.shorten(count)
            raise
        bounds = pairwise([0, *accumulate(share.wanted for share in batch)])
        return [DeviceLogits(found.rows[start:end], found.summaries[start:end]) for start, end in bounds]

    def _checked(self, rows: Rows) -> PagedCache:
        """A kernel checks no address, so nothing unsound may reach one."""
        if not isinstance(rows.kv_cache, PagedCache) or rows.kv_cache.layout is not self._program.layout:
            raise ValueError("the KV cache belongs to another model")
        if len(rows.tokens) != len(rows.parents):
            raise ValueError("each row needs a token and a parent")
        if not 0 <= rows.wanted <= len(rows.tokens):
            raise ValueError("more rows are wanted than there are")
        if not all(0 <= token < self.vocab_size for token in rows.tokens):
            raise ValueError("a token id is out of range")
        return rows.kv_cache

    def _replay(self, rows: Sequence[Row], found: DeviceLogits) -> None:
        program, wanted = self._program, sum(row.wanted for row in rows)
        if not program.plan.send(rows, program.tile_rows):
            # Parents come first, and no bit depends on the other rows of a pass.
            cut = MAX_ROWS if len(rows) > MAX_ROWS else len(rows) // 2
            self._replay(rows[:cut], found)
            self._replay(rows[cut:], found)
            return
        try:
            self._replays[min(size for size in PADDED_ROWS if size >= len(rows))]()
            # The next pass overwrites the buffer, perhaps before these are read.
            found.rows.extend(program.logits[:wanted].clone().unbind())
            if self._summary is not None and program.summary is not None:
                self._summary[:wanted].copy_(program.summary[:wanted], non_blocking=True)
        finally:
            self.device.wait()
        if self._summary is not None:
            found.summaries.extend(self._summary[:wanted].numpy().copy())
