"""Starting a model on the device, and checking it there before a reply depends on it."""

from collections.abc import Callable

import torch

from forerun.decoding.engine import Engine, KVCache, Rows, chain_parents
from forerun.engines.cuda.device import Device
from forerun.engines.cuda.engine import CudaEngine
from forerun.engines.cuda.lowering import device_bytes
from forerun.errors import ForerunError, one_line
from forerun.models.graph import Graph

# The checked path starts just before the edge of a block of keys and of a tile of rows, and crosses both.
_LEAD, _DEPTH = 62, 3


def weight_bytes(graph: Graph) -> int:
    return device_bytes([*graph.matrices, *graph.tables])


def start_engine(graph: Graph, device: Device, advance: Callable[[int], None], *, drafts: bool) -> CudaEngine:
    needed, free = weight_bytes(graph), device.free_memory()
    too_large = (
        f"The model needs over {needed / 1e9:.1f} GB on the {device.name}, which has {free / 1e9:.1f} GB "
        "free; close other programs on it, or use a smaller model or engine='cpu'."
    )
    if needed > free:
        raise ForerunError(too_large)
    try:
        engine = CudaEngine(graph, device, advance, drafts=drafts)
        invariant = _is_invariant(engine)
    except ForerunError:
        raise
    except torch.OutOfMemoryError as error:
        raise ForerunError(too_large) from error
    except Exception as error:  # Triton's compiler, the C compiler that it calls and the driver share no type
        raise ForerunError(
            f"The kernels could not be built or run on the {device.name} ({one_line(error):.300}); "
            "use engine='cpu', and please report it."
        ) from error
    if not invariant:
        raise ForerunError(
            f"On the {device.name}, a pass of many rows differs from passes of one, so draft tokens could "
            "change the reply; use engine='cpu', and please report it."
        )
    return engine


def _is_invariant(engine: Engine) -> bool:
    """One pass over a prompt and a tree, against one path of it row by row."""
    depth = min(_DEPTH, engine.context_length - 1)
    lead = min(_LEAD, engine.context_length - depth)
    tokens = [(7 * i + 1) % engine.vocab_size for i in range(lead + 2 * depth)]
    # Each row of the path comes after a sibling, so none lies in the slot of its position.
    parents = chain_parents(lead) + [lead - 1 + i - i % 2 for i in range(2 * depth)]
    [together] = engine.run([Rows(engine.open(), tokens, parents, 2 * depth)])
    cache = engine.open()
    _advance(engine, cache, tokens[:lead])
    path = range(1, 2 * depth, 2)
    return all(_advance(engine, cache, [tokens[lead + i]]) == together.row(i).tobytes() for i in path)


def _advance(engine: Engine, cache: KVCache, tokens: list[int]) -> bytes:
    [logits] = engine.run([Rows(cache, tokens, chain_parents(len(tokens)), 1)])
    cache.keep(range(len(tokens)))
    return logits.row(0).tobytes()
