"""What loading hands to the front end, as plain values."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from forerun.decoding.engine import Engine
from forerun.decoding.memory import PAGE
from forerun.drafting.bridge import Bridge
from forerun.drafting.function import DraftFunction
from forerun.settings.checks import whole_number
from forerun.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Started:
    """A model whose weights are in memory."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]
    run_by: str
    low_precision: bool = False  # its rounding lets draft tokens change most replies

    @property
    def decoder_start(self) -> list[int]:
        config = self.generation_config
        token, most = (
            config.get("decoder_start_token_id", config.get("bos_token_id")),
            self.engine.vocab_size - 1,
        )
        return [whole_number("The checkpoint's decoder_start_token_id", token, 0, most)]


@dataclass(frozen=True)
class Draft:
    """The drafter that `draft=` chose. Lookup drafts beside it."""

    name: str
    engine: Engine | None = None
    bridge: Bridge | None = None
    function: DraftFunction | None = None
    self_draft: bool = False  # the engine runs on forks of the target's KV cache
    on_request: bool = False  # a call that does not ask to speculate is decoded plainly


@dataclass(frozen=True)
class Pair:
    """A target with its drafter."""

    target: Started
    draft: Draft
    defaults: Mapping[str, Any]  # the settings of the checkpoint's generation config
    kv_cache_limit: int  # in bytes
    context_length: int  # the engine's, or less if the KV cache's limit holds fewer tokens
    handovers: Set[Callable[[], None]]  # run in a caller's thread before the loop's thread takes the cores


def kv_cache_bytes(target: Engine, draft: Draft, slots: int, rows: int) -> int:
    """What one sequence needs in both models. A self-draft owns only the pages that it writes to."""
    own = min(slots, rows and rows + 2 * PAGE) if draft.self_draft else slots
    return target.cache_bytes(slots, rows) + (
        draft.engine.cache_bytes(own, rows) if draft.engine and own else 0
    )
