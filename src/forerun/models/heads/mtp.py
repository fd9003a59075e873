"""The MTP layer of Qwen3.5 and its successors: one more full-attention layer, which drafts token by token."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.checkpoint import Checkpoint
from forerun.models.derived import computed, part
from forerun.models.families import qwen3_5
from forerun.models.families.llama import write_layer
from forerun.models.fields import Fields, Tensors
from forerun.models.fp8 import read_fp8
from forerun.models.heads import MTP
from forerun.models.heads.head import STATE, TAPS, Head
from forerun.models.weights import FLOAT_TYPES

_DENSE, _SPARSE = "qwen3_5_text", "qwen3_5_moe_text"
_FAMILIES = {"qwen3_5": _DENSE, "qwen3_5_moe": _SPARSE, _DENSE: _DENSE, _SPARSE: _SPARSE}
_MLX = "qwen3_5_mtp"
_OWN = re.compile(r"(?:(?:model|language_model)\.)*+(mtp\..*)")
# A head that is stored alone may come with copies of these tensors of its target.
_COPIES = r"(?:(?:model|language_model)\.)*+(?:embed_tokens|(?:verifier_)?lm_head|norm)\.weight"
_LARGEST_BLOCK = 256  # weights, in any quantized type


@dataclass(frozen=True)
class _Layout:
    prefix: str = "mtp."
    layers: str = "mtp.layers"
    embedding_norm: str = "pre_fc_norm_embedding"
    hidden_norm: str = "pre_fc_norm_hidden"
    fc: str = "fc"
    norm: str = "norm"
    gain_offset: float = 1


_QWEN_LAYOUT, _MLX_LAYOUT = _Layout(), _Layout("", "layers", gain_offset=0)
_SPECULATORS_LAYOUT = _Layout(
    "mtp_layers.0.", "mtp_layers", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"
)


def mtp(config: Mapping[str, Any], tensors: Tensors, target: op.Graph) -> Head:
    """From the config of a whole model, or that of a head in the layout of `speculators` or of MLX."""
    fields, layout = _read_config(config, tensors, target), _layout(config, tensors)
    dedicated = fields.flag("mtp_use_dedicated_embeddings")
    parts = qwen3_5.read_parts(fields, tensors, sparse=target.family == _SPARSE)
    net, at = parts.net, layout.prefix
    net.root, net.gain_offset = layout.layers, layout.gain_offset

    def table(name: str, targets: op.Weight, *, required: bool = False) -> op.Weight:
        return tensors.take(name, *targets.shape) if required or name in tensors else targets

    of_embedding, of_hidden = _halves(tensors.take(f"{at}{layout.fc}.weight", net.width, 2 * net.width))
    net.add(op.Embed(table(f"{at}embed_tokens.weight", target.embedding, required=dedicated), "embedded"))
    net.norm(at + layout.embedding_norm, "embedded")
    net.add(op.Linear("normed", [op.Projection(of_embedding, "stream")]), op.Input(TAPS, net.width))
    net.norm(at + layout.hidden_norm, TAPS)
    net.add(op.Linear("normed", [op.Projection(of_hidden, "stream", add=True)]))
    write_layer(net, 0, replace(parts.attention, late_queries=True), parts.mlp)
    net.norm(at + layout.norm)
    net.add(op.Output("normed", STATE))
    net.output_layer(table(f"{at}lm_head.weight", target.output_layer))
    fields.finish()
    tensors.ignore(_COPIES)
    tensors.finish()
    graph = net.head_graph(target)
    return Head(MTP, [target.hidden_layers - 1], graph, graph)


def own_mtp(checkpoint: Checkpoint) -> Callable[[op.Graph], Head] | None:
    """Reads the checkpoint's head when it is called. Many fine-tunes declare one and lack its tensors."""
    own = {found[1]: each for name, each in checkpoint.tensors.items() if (found := _OWN.fullmatch(name))}
    if own and str(checkpoint.config.get("model_type")) in _FAMILIES:
        return partial(mtp, checkpoint.config, Tensors(own))
    return None


def only_mtp(names: Iterable[str]) -> bool:
    """Whether these are the tensors of a head that is stored alone, under its target's config."""
    rest = [name for name in names if not re.fullmatch(_COPIES, name)]
    return bool(rest) and all(name.startswith(_QWEN_LAYOUT.prefix) for name in rest)


def _read_config(config: Mapping[str, Any], tensors: Tensors, target: op.Graph) -> Fields:
    """The fields of the text model, which must be the target's."""
    outer = Fields(config, tensors.source)
    fields = outer.group("transformer_layer_config") or outer.group("text_config") or outer
    for each in (outer, fields):
        each.only("quantization")
        each.only("mtp_num_hidden_layers", 0, 1)
        each.only("num_nextn_predict_layers", 0, 1)
    read_fp8(tensors, outer, fields)
    fields.only("is_causal", True)
    kinds = list(_FAMILIES)
    kind = fields.choice("model_type", [*kinds, None], None) or outer.choice("model_type", kinds, "")
    vocab_size, width = target.embedding.shape
    for name, found, wanted in (
        ("model_type", _FAMILIES[kind], target.family),
        ("hidden_size", fields.size("hidden_size"), width),
        ("vocab_size", fields.size("vocab_size"), vocab_size),
    ):
        if found != wanted:
            raise ForerunError(
                f"The MTP head is for another target: {name} is {found} in {tensors.source}, but {wanted} in "
                "the target; use the target's own head, or another drafter."
            )
    return fields


def _layout(config: Mapping[str, Any], tensors: Tensors) -> _Layout:
    if config.get("speculators_model_type") == "mtp":
        return _SPECULATORS_LAYOUT
    # MLX drops the prefix when it adds the one to the gains.
    converted = config.get("model_type") == _MLX and "mtp.fc.weight" not in tensors
    return _MLX_LAYOUT if converted else _QWEN_LAYOUT


def _halves(matrix: op.Weight) -> tuple[op.Weight, op.Weight]:
    """Its left columns and its right ones. Quantized blocks are kept unless the cut may pass through one."""
    shape = matrix.shape[0], matrix.shape[1] // 2
    if matrix.dtype not in FLOAT_TYPES and shape[1] % _LARGEST_BLOCK:
        matrix = computed(matrix, np.asarray)
    return (
        part(matrix, shape, lambda array: np.hsplit(array, 2)[0]),
        part(matrix, shape, lambda array: np.hsplit(array, 2)[1]),
    )
