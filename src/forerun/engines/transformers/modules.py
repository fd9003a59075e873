"""Our own view of a model's modules, with matrix products that stay cheap for a few rows.

On x86, torch's default product takes two to three times as long for 2 or 3 rows as for one, which would
eat all that speculation gains. oneDNN, which ships inside torch, takes about the same for a few rows as
for one, but for one it is the slower.
"""

import copy
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

# Below this many weights, the cost of the call into oneDNN outweighs the product.
_LEAST_WEIGHTS = 2**17
_USUAL_ROWS = 8
_torch_only = ContextVar("torch_only", default=False)


def own_copy(model: torch.nn.Module) -> Any:
    """New modules in evaluation mode around the same weights, so that the user's model stays as it was."""
    copies: dict[str, torch.nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        other = copies[path] = copy.copy(module)
        # A module holds its children and its hooks in dictionaries.
        vars(other).update(
            {name: copy.copy(each) for name, each in vars(module).items() if isinstance(each, dict)}
        )
        other.training = False
        if path:
            parent, _, name = path.rpartition(".")
            copies[parent].register_module(name, other)
    return copies[""]


def use_onednn(model: Any, spare_bytes: int) -> None:
    """Where `spare_bytes` has room for all of them, the weights get a copy in oneDNN's own, faster layout."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return
    dtypes = [torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]
    layers = [
        layer
        for layer in model.modules()
        if type(layer) in (torch.nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and type(layer.weight) is torch.nn.Parameter
        and layer.weight.is_cpu
        and layer.weight.dtype in dtypes
        and layer.weight.numel() >= _LEAST_WEIGHTS
    ]
    repack = sum(layer.weight.nbytes for layer in layers) <= spare_bytes
    for layer in layers:
        weight = layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()
        if repack:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        # Around a copy of the layer, since a cycle would keep the weights alive after `close`.
        layer.forward = partial(_product, copy.copy(layer).forward, weight, layer.bias)


@contextmanager
def torch_products(only: bool) -> Iterator[None]:
    """For a pass that must round as transformers' own does."""
    before = _torch_only.set(only)
    try:
        yield
    finally:
        _torch_only.reset(before)


def _product(usual: Any, weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> Any:
    if rows.numel() == rows.shape[-1] or _torch_only.get():
        return usual(rows)
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
