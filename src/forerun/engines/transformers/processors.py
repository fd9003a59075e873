"""A `LogitsProcessor` of transformers as one of ours, on any engine."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray


def call_on_tensors(processor: Callable[..., object], ids: list[int], logits: NDArray[np.float64]) -> object:
    """As `generate` calls it: with a batch of one, in fp32 and without gradients."""
    with torch.no_grad():
        scores = processor(torch.tensor([ids]), torch.from_numpy(logits.astype(np.float32))[None])
    return scores.squeeze(0) if isinstance(scores, torch.Tensor) else scores
