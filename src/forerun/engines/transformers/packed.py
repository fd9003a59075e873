"""A weight that looks like an fp32 tensor to the model's code, and is multiplied by our kernels.

Only the way that the code uses a weight tells whether it is a matrix, and which of its dimensions is the
input. So it is packed at its first product. Any use that is not known here gets a plain tensor in fp32.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.engines.cpu import _native
from forerun.engines.cpu.float_matrix import FloatMatrix

DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class _Values:
    """One matrix, or a stack of them for experts. It is held once: as it was loaded, packed or widened."""

    def __init__(self, loaded: Tensor, machine: _native.Machine) -> None:
        self.nbytes = loaded.nbytes
        self._machine, self._shape = machine, loaded.shape
        self._tensor: Tensor | None = loaded
        self._widened = False
        self._matrices: list[FloatMatrix] = []
        self._transposed = False  # whether the last dimension is that of the matrices' outputs

    def matrix(self, index: int, transposed: bool) -> FloatMatrix | None:
        """None if the model also needs the values in another form."""
        if self._tensor is not None and not self._widened:
            stack = self._tensor.reshape(-1, *self._shape[-2:])
            self._matrices = [self._pack(each.T if transposed else each) for each in stack]
            self._tensor, self._transposed = None, transposed
        return self._matrices[index] if self._matrices and transposed == self._transposed else None

    def embed(self, ids: Tensor) -> Tensor:
        if self._tensor is not None or self._transposed:
            return functional.embedding(ids, self.widened() if self._tensor is None else self._tensor).float()
        rows = self._matrices[0].read(ids.long().flatten().numpy())
        return torch.from_numpy(rows).view(*ids.shape, self._shape[-1])

    def widened(self) -> Tensor:
        """A copy, since some models change their weights as they run."""
        if self._tensor is None:
            read = torch.from_numpy(np.stack([each.read(np.arange(each.outputs)) for each in self._matrices]))
            self._tensor = (read.mT if self._transposed else read).contiguous().view(self._shape)
        elif not self._widened:
            self._tensor = self._tensor.to(torch.float32, copy=True)
        self._widened, self._matrices = True, []
        return self._tensor

    def _pack(self, weights: Tensor) -> FloatMatrix:
        stored = weights.contiguous().view(torch.uint16 if weights.element_size() == 2 else torch.float32)
        return FloatMatrix(self._machine, stored.numpy(), DTYPES[weights.dtype])


class PackedWeight(Tensor):
    """It has no storage, so whatever gets past `__torch_function__` comes to `__torch_dispatch__`."""

    _held: _Values
    _index: int | None  # in the stack, if it is one matrix of several
    _transposed: bool
    _ndim: int  # `ndim` would take a second trip through `__torch_function__`

    @staticmethod
    def of(loaded: Tensor, machine: _native.Machine) -> "PackedWeight":
        """`loaded` has two or three dimensions, and is never written to."""
        return _view(_Values(loaded.detach(), machine), loaded.shape, None, False)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._held.nbytes

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if (own := _OWN.get(function)) is not None and (result := own(*arguments, **keywords)) is not None:
            return result
        if function in _DESCRIPTIONS:
            return super().__torch_function__(function, types, arguments, keywords)  # type: ignore[no-untyped-call]
        return cls.__torch_dispatch__(function, types, arguments, keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = {name: _widened(each) for name, each in (keywords or {}).items()}
        return function(*_widened(arguments), **keywords)


def _view(values: _Values, shape: Sequence[int], index: int | None, transposed: bool) -> PackedWeight:
    with torch.inference_mode():  # or torch could not take the widened values for a view of it
        view = Tensor._make_wrapper_subclass(PackedWeight, shape, dtype=torch.float32)
    view._held, view._index, view._transposed, view._ndim = values, index, transposed, len(shape)
    return view


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if not isinstance(value, PackedWeight):
        return value
    tensor = value._held.widened()[... if value._index is None else value._index]
    return tensor.mT if value._transposed else tensor


def _product(x: Tensor, weight: PackedWeight, index: int | None, transposed: bool) -> Tensor | None:
    """With `transposed`, the weight's last dimension is that of the outputs, as in `x @ weight`."""
    if type(x) is not Tensor or x.dtype != torch.float32:
        return None
    matrix = weight._held.matrix(index or 0, transposed != weight._transposed)
    if matrix is None or x.shape[-1] != matrix.inputs:
        return None
    rows = x.numpy(force=True)
    out = matrix.multiply(rows.reshape(-1, matrix.inputs))
    return torch.from_numpy(out.reshape(*rows.shape[:-1], matrix.outputs))


def _is_packed(weight: object, dimensions: int) -> bool:
    return isinstance(weight, PackedWeight) and weight._ndim == dimensions


# Each of these gives None for a call that it does not cover. Their parameters have torch's names.


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    out = _product(input, weight, weight._index, False) if _is_packed(weight, 2) else None
    return out if out is None or bias is None else out.add_(bias)


def _matmul(input: Tensor, other: Any = None, **rest: Any) -> Tensor | None:
    return _product(input, other, other._index, True) if _is_packed(other, 2) and not rest else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **scales: Any) -> Tensor | None:
    out = None if scales else _matmul(mat1, mat2)
    return None if out is None else out.add_(input)


def _each_expert(groups: Sequence[Tensor], stack: PackedWeight) -> Tensor | None:
    outs = [_product(rows, stack, index, True) for index, rows in enumerate(groups) if len(rows)]
    found = [out for out in outs if out is not None]
    return torch.cat(found) if found and len(found) == len(outs) else None


def _grouped_mm(mat_a: Tensor, mat_b: Any, offs: Tensor | None = None, **rest: Any) -> Tensor | None:
    if offs is None or not _is_packed(mat_b, 3) or any(each is not None for each in rest.values()):
        return None
    edges = [0, *offs.tolist()]
    if mat_a.ndim != 2 or edges[-1] != len(mat_a):
        return None
    return _each_expert([mat_a[start:end] for start, end in pairwise(edges)], mat_b)


def _bmm(input: Tensor, mat2: Any, **rest: Any) -> Tensor | None:
    covered = _is_packed(mat2, 3) and len(input) == len(mat2) and not rest
    out = _each_expert(input.unbind(), mat2) if covered else None
    return None if out is None else out.view(*input.shape[:2], -1)


def _embedding(input: Tensor, weight: PackedWeight, max_norm: float | None = None, **_: Any) -> Tensor | None:
    whole = _is_packed(weight, 2) and weight._index is None and not weight._transposed
    return weight._held.embed(input) if whole and max_norm is None else None


def _expert(stack: Any, index: Any) -> Tensor | None:
    single = type(index) is int or (type(index) is Tensor and index.ndim == 0 and index.dtype == torch.int64)
    if not single or not _is_packed(stack, 3):
        return None
    return _view(stack._held, stack.shape[1:], range(len(stack))[index], stack._transposed)


def _transpose(weight: PackedWeight, dim0: int = 0, dim1: int = -1) -> Tensor | None:
    *stack, height, width = shape = weight.shape
    if {dim0 % len(shape), dim1 % len(shape)} != {len(stack), len(stack) + 1}:
        return None
    return _view(weight._held, (*stack, width, height), weight._index, not weight._transposed)


def _unchanged(weight: Any, *wanted: Any, **named: Any) -> Tensor | None:
    """A conversion to what the weight already claims to be."""
    same = all(each in (torch.float32, torch.device("cpu")) for each in (*wanted, *named.values()))
    return weight if same and isinstance(weight, PackedWeight) else None


def _assign(weight: Tensor, values: Tensor) -> Tensor | None:
    """`weight.data = values`, which would else change only a passing view."""
    return _widened(weight).copy_(values) if isinstance(weight, PackedWeight) else None


_OWN: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    getattr(torch, "_grouped_mm", None): _grouped_mm,  # what `functional.grouped_mm` calls
    Tensor.__getitem__: _expert,
    Tensor.data.__set__: _assign,  # type: ignore[attr-defined]
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([Tensor.transpose, Tensor.t, Tensor.T.__get__], _transpose),  # type: ignore[attr-defined]
    **dict.fromkeys([Tensor.to, Tensor.float], _unchanged),
    Tensor.type: lambda weight, dtype=None: _unchanged(weight, dtype),
}
_PROPERTIES = "shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_meta", "requires_grad"
_DESCRIPTIONS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    getattr(Tensor, name) for name in ("__len__", "size", "dim", "numel", "element_size", "is_floating_point")
}
