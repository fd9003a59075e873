"""What loading hands to the front end, as plain values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from forerun.decoding.disk.folder import Folder
from forerun.decoding.engine import Engine
from forerun.decoding.memory import PAGE
from forerun.drafting.answers import DraftFunction
from forerun.drafting.bridge import Bridge
from forerun.drafting.heads.started import StartedHead
from forerun.settings.checks import whole_number
from forerun.text.tokenizer.tokenizer import Tokenizer

# What an engine needs run in a caller's thread, just before the loop's thread takes the cores.
Handovers: TypeAlias = tuple[Callable[[], None], ...]


@dataclass(frozen=True)
class Started:
    """A model whose weights are in memory."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]
    run_by: str
    identify: Callable[[], str]  # gives the fingerprint
    low_precision: bool = False  # its rounding lets draft tokens change most replies
    handovers: Handovers = ()

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of all that decides the bits of the KV cache and the logits, wherever the files lie.

        That is the weights as they were loaded, the config, the quantization, the context length, the engine
        and Forerun's own code. Only a model that torch multiplies takes time over it.
        """
        return self.identify()

    @property
    def decoder_start(self) -> list[int]:
        config = self.generation_config
        token = config.get("decoder_start_token_id", config.get("bos_token_id"))
        return [whole_number("The checkpoint's decoder_start_token_id", token, 0, self.engine.vocab_size - 1)]


@dataclass(frozen=True)
class Draft:
    """The drafter that `draft=` chose. Lookup drafts beside it."""

    name: str
    engine: Engine | None = None
    bridge: Bridge | None = None
    handovers: Handovers = ()
    function: DraftFunction | None = None
    head: StartedHead | None = None
    self_draft: bool = False  # the engine runs on forks of the target's KV cache
    on_request: bool = False  # a call that does not ask to speculate is decoded plainly
    identify: Callable[[], str] = lambda: ""

    @cached_property
    def fingerprint(self) -> str:
        """Together with the target's, it decides the bits of a draft model or a head. Lookup has none."""
        return self.identify()


@dataclass(frozen=True)
class Disk:
    """The place of the prefix cache on disk."""

    folder: Folder
    threads: int  # that read it


@dataclass(frozen=True)
class Pair:
    """A target with its drafter."""

    target: Started
    draft: Draft
    defaults: Mapping[str, Any]  # the settings of the checkpoint's generation config
    kv_cache_limit: int  # in bytes
    longest: int  # the tokens of a context, and of an encoder's text, that this limit holds
    disk: Disk | None = None


def kv_cache_bytes(target: Engine, draft: Draft, slots: int, rows: int) -> int:
    """What one sequence needs in both models. A self-draft owns only the pages that it writes to."""
    if draft.head is not None:
        return target.kv_cache_bytes(slots, rows) + draft.head.kv_cache_bytes(slots, rows)
    own = min(slots, rows and rows + 2 * PAGE) if draft.self_draft else slots
    return target.kv_cache_bytes(slots, rows) + (
        draft.engine.kv_cache_bytes(own, rows) if draft.engine and own else 0
    )
