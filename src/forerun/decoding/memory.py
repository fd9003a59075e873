"""The caches' memory, counted in slots: one token's keys and values in the target and in its drafter."""

from dataclasses import dataclass

from forerun.decoding.engine import PROMPT_ROWS, EncoderInput, Traits

PAGE = 128  # caches grow by so many slots
ROUND = PROMPT_ROWS  # no round runs more guesses


def slots(length: int, source: EncoderInput | None, traits: Traits) -> int:
    """Of one cache. Forks share their pages, so a sum of these is an upper bound."""
    encoded = 0 if source is None else len(source.tokens) or traits.encoder_length
    return -(-(length + encoded) // PAGE) * PAGE


@dataclass(frozen=True)
class Memory:
    limit: int = 2**62  # in bytes
    slot_bytes: int = 1

    @property
    def slots(self) -> int:
        return self.limit // self.slot_bytes // PAGE * PAGE

    def longest(self, traits: Traits) -> int:
        """The most tokens of a request that fits alone. It may be negative."""
        return self.slots - ROUND - (traits.encoder_length if traits.encoder else 0)
