"""Gumbel noise as a pure function of (key, position, token id)."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.engine import EncoderInput

# The increment and the two multipliers of the SplitMix64 generator.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXES = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
# No noise reaches 37, and only that of the highest 1/256 of all bits reaches 5.6.
_MOST_NOISE, _USUAL_NOISE, _LUCKY = 37.0, 5.6, np.uint64(255 << 56)
_STRETCH = 8192  # tokens, so that the arrays between the steps stay in the cache


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def request_key(
    seed: int, prompt: Sequence[int], choice: int = 0, encoder_input: EncoderInput | None = None
) -> int:
    """The prompt is part of the key, so that one seed does not tie many prompts together."""
    encoder_input = encoder_input or EncoderInput()
    tokens = np.asarray([*encoder_input.tokens, *prompt], "<u4")
    return _digest(f"{seed} {choice} ".encode() + tokens.tobytes() + encoder_input.samples)


def open_uniforms(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Odd multiples of 2**-53, which a double holds exactly: never 0 and never 1."""
    return ((bits >> np.uint64(11)) | np.uint64(1)).view(np.int64).astype(np.float64) * 2.0**-53


def _bits(key: int, position: int, ids: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Each position has its own SplitMix64 stream, and a token's id is its counter."""
    bits = ids.astype(np.uint64) * _STEP + np.uint64(_digest(f"{key} {position}".encode()))
    for shift, multiplier in _MIXES:
        bits ^= bits >> shift
        bits *= multiplier
    bits ^= bits >> np.uint64(31)
    return bits


def gumbel(key: int, position: int, ids: NDArray[np.integer]) -> NDArray[np.float64]:
    return -numerics.log(-numerics.log(open_uniforms(_bits(key, position, ids))))


def noisy_argmax(scores: NDArray[np.float64], key: int, position: int) -> int:
    """The argmax of scores plus noise. Logarithms are taken only for the tokens that could win."""
    best = np.array([scores.argmax()])
    [bar] = scores[best] + gumbel(key, position, best)
    found = []
    for start in range(0, len(scores), _STRETCH):
        ids = start + np.flatnonzero(scores[start : start + _STRETCH] > bar - _MOST_NOISE)
        if len(ids):
            found.append(ids[(scores[ids] > bar - _USUAL_NOISE) | (_bits(key, position, ids) >= _LUCKY)])
    ids = np.concatenate(found)
    return int(ids[(scores[ids] + gumbel(key, position, ids)).argmax()])
