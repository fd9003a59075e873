"""A summary of each row of logits, from which the host finds a drafter's best few."""

import torch
import triton
import triton.language as tl

from forerun.engines.cuda.launch import Launch

BEST, STRETCH = 8, 4096


@triton.jit
def _rank(count, logits, width, out, BEST: tl.constexpr, STRETCH: tl.constexpr):
    row, stretch = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(count):
        return
    token = stretch * STRETCH + tl.arange(0, STRETCH)
    values = tl.load(logits + row * width + token, token < width, float("-inf"))
    at = out + (row * tl.num_programs(1) + stretch) * (2 * BEST + 1)
    peak = tl.max(values, 0)
    tl.store(at + 2 * BEST, peak + tl.log(tl.sum(tl.exp(values - peak), 0)))
    for rank in range(BEST):
        best = tl.max(values, 0)
        # Where all are NaN, none equals the best, and the id must still be a token.
        found = tl.min(tl.where(values == best, token, width - 1), 0)
        tl.store(at + rank, best)
        tl.store(at + BEST + rank, found.to(tl.float32))
        values = tl.where(token == found, float("-inf"), values)


def rank(count: torch.Tensor, logits: torch.Tensor, out: torch.Tensor) -> Launch:
    """`out` is [row][stretch of tokens][its best logits, their ids, and the log of its sum of exp]."""
    constants = {"BEST": BEST, "STRETCH": STRETCH}
    return Launch(_rank, lambda rows: (rows, out.shape[1]), (count, logits, logits.shape[1], out), constants)
