"""Positions for the decoders that take none as an argument, and count slots instead: T5's and BART's kinds.

In a tree, a row's slot is not its position. The probe at load checks that these hooks have their effect.
"""

from functools import partial
from typing import Any

import torch


class SlotPositions:
    def __init__(self, decoder: torch.nn.Module) -> None:
        self._keys: torch.Tensor | None = None
        self._rows = 0
        for module in decoder.modules():
            if isinstance(table := getattr(module, "relative_attention_bias", None), torch.nn.Module):
                # Not the module itself, which would be a cycle that keeps its weights alive.
                buckets = partial(
                    getattr(type(module), "_relative_position_bucket", _unknown),
                    bidirectional=False,
                    num_buckets=getattr(module, "relative_attention_num_buckets", 0),
                    max_distance=getattr(module, "relative_attention_max_distance", 0),
                )
                table.register_forward_pre_hook(partial(self._distances, buckets))
        if isinstance(table := getattr(decoder, "embed_positions", None), torch.nn.Module):
            table.register_forward_pre_hook(self._absolute, with_kwargs=True)

    def place(self, positions: torch.Tensor | None, rows: int) -> None:
        """For the next pass: every slot's position, or None in a chain. The last `rows` are the new ones."""
        self._keys, self._rows = positions, rows

    def _distances(self, buckets: Any, table: torch.nn.Module, arguments: Any) -> Any:
        return None if self._keys is None else buckets(self._keys - self._keys[-self._rows :, None])

    def _absolute(self, table: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        if self._keys is None or (counted := keywords.get("position_ids")) is None:
            return None
        return arguments, keywords | {"position_ids": self._keys[-self._rows :].view_as(counted)}


def _unknown(*arguments: Any, **keywords: Any) -> None:
    """Leaves the model's own buckets."""
