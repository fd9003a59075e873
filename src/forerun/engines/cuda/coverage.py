"""Which graphs this engine runs. It needs neither torch nor a GPU to tell."""

from forerun.errors import ForerunError, UnsupportedError
from forerun.models import graph as op

_MAX_HEAD_SIZE = 512
_LOWERED = (
    op.Embed, op.Norm, op.AddBias, op.Scale, op.Add, op.Slice, op.Activate, op.Linear, op.RopeTable,
    op.ApplyRope, op.WriteKV, op.Attend, op.Output,
)  # fmt: skip


def require_covered(graph: op.Graph) -> None:
    """An `UnsupportedError` means that the transformers engine may run it."""
    if graph.bits is not None:
        raise ForerunError("The cuda engine does not quantize; leave quantize out, or use engine='cpu'.")
    if blocks := {weight.dtype for weight in (*graph.matrices, *graph.tables)} & {*op.BLOCK_TYPES}:
        raise ForerunError(
            f"The cuda engine cannot read {', '.join(sorted(blocks))} weights; "
            "use a model in BF16 or F16, or engine='cpu'."
        )
    if any(weight.dtype == op.FP8 for weight in (*graph.matrices, *graph.tables)):
        raise UnsupportedError("The cuda engine cannot read FP8 weights")
    for operation in graph.operations:
        match operation:
            case op.Attend() if operation.cross or operation.block or operation.bias or operation.window:
                raise UnsupportedError("The cuda engine runs no models with an encoder")
            case op.Attend() if operation.sinks:
                raise UnsupportedError("The cuda engine runs no attention sinks")
            case op.Activate("gelu_erf" | "relu"):
                raise UnsupportedError(f"The cuda engine has no kernel for {operation.function}")
            case op.Add(times="boost"):
                raise UnsupportedError("The cuda engine has no attention temperature by position")
            case op.Experts() | op.Add(times=str()):
                raise UnsupportedError("The cuda engine runs no mixtures of experts")
            case op.Convolve() | op.DeltaRule() | op.StateSpace():
                raise UnsupportedError("The cuda engine runs no recurrent layers")
            case op.WriteKV(head_size=size) if size > _MAX_HEAD_SIZE:
                raise UnsupportedError(f"The cuda engine runs no heads of more than {_MAX_HEAD_SIZE} values")
            case _ if not isinstance(operation, _LOWERED):
                raise UnsupportedError(f"The cuda engine has no kernel for {type(operation).__name__}")
