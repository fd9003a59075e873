"""Positions for the decoders that take none as an argument, and count slots instead: T5's and BART's kinds.

In a tree, a row's slot is not its position. The probe at load checks that these hooks have their effect.
"""

from typing import Any

import torch


class SlotPositions:
    def __init__(self, decoder: torch.nn.Module) -> None:
        self._keys: torch.Tensor | None = None
        self._rows = 0
        for module in decoder.modules():
            if isinstance(table := getattr(module, "relative_attention_bias", None), torch.nn.Module):
                table.register_forward_hook(self._relative)
        if isinstance(table := getattr(decoder, "embed_positions", None), torch.nn.Module):
            table.register_forward_pre_hook(self._absolute, with_kwargs=True)

    def place(self, positions: torch.Tensor | None, rows: int) -> None:
        """For the next pass: every slot's position, or None in a chain. The last `rows` are the new ones."""
        self._keys, self._rows = positions, rows

    def _relative(self, table: torch.nn.Module, arguments: Any, bias: torch.Tensor) -> torch.Tensor | None:
        """`bias` is [row, slot, head], by the distance between slots. Its last row has every distance."""
        if self._keys is None:
            return None
        distances = (self._keys[-self._rows :, None] - self._keys).clamp(min=0)
        return bias[-1, -1 - distances]

    def _absolute(self, table: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        if self._keys is None or (counted := keywords.get("position_ids")) is None:
            return None
        return arguments, keywords | {"position_ids": self._keys[-self._rows :].view_as(counted)}
