"""Logits that stay on the device until they are read."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.decoding.engine import NO_ARRAYS, Top
from forerun.engines.cuda.kernels.ranking import BEST

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class DeviceLogits:
    """A drafter's `summaries` came with its pass, so its best few cost no second visit to the device."""

    rows: list[torch.Tensor]
    summaries: list[Floats]
    _read: dict[int, Floats] = field(default_factory=dict)
    hidden = None
    named = NO_ARRAYS

    def row(self, i: int) -> Floats:
        if i not in self._read:
            self._read[i] = self.rows[i].cpu().numpy()
        return self._read[i]

    def top(self, i: int, k: int) -> Top:
        if self.summaries and k <= min(BEST, len(self.rows[i])):
            logits, ids, totals = (part.ravel() for part in np.split(self.summaries[i], [BEST, 2 * BEST], 1))
        else:
            logits = totals = self.row(i)
            ids = np.arange(len(logits), dtype=np.float32)
        best = np.argsort(-logits, kind="stable")[:k]
        with np.errstate(invalid="ignore"):
            log_total = float(np.logaddexp.reduce(totals, dtype=np.float64))
        return Top(ids[best].astype(np.int32), logits[best], log_total)
