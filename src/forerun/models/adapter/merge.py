"""An adapter's changes, matched with the weights of a base. No value is computed until a weight is read."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import ForerunError
from forerun.models.adapter.change import Change
from forerun.models.adapter.config import MERGE_IT
from forerun.models.adapter.files import Adapter, bare
from forerun.models.checkpoint import Checkpoint
from forerun.models.graph import Weight
from forerun.models.quantization import quantization_of
from forerun.models.siblings import text_model
from forerun.models.weights import FLOAT_TYPES

_EMBEDDINGS, _OUTPUT = ("embed_tokens.weight", "wte.weight", "shared.weight"), "lm_head.weight"


@dataclass(frozen=True)
class Base:
    weights: Mapping[str, Weight]
    embedding: str
    output: str  # the output layer's weight, which a tied model need not have
    tied: bool
    transposed: Container[str]  # the matrices that are stored inputs first
    has_encoder: bool


def merged_checkpoint(checkpoint: Checkpoint, adapter: Adapter) -> tuple[Checkpoint, dict[str, Weight]]:
    """For our own families: the checkpoint with its new vocabulary's size, and the merged weights."""
    config, base = dict(checkpoint.config), _stored_base(checkpoint.config, checkpoint.tensors)
    if table := (merged := merged_weights(adapter, base)).get(base.embedding):
        size, inner = {"vocab_size": table.shape[0]}, config.get("text_config")
        config |= {"text_config": {**inner, **size}} if isinstance(inner, Mapping) else size
    return replace(checkpoint, config=config), merged


def _stored_base(config: Mapping[str, Any], weights: Mapping[str, Weight]) -> Base:
    names, (family, text) = {bare(name): name for name in weights}, text_model(config)
    embedding = next((names[name] for name in _EMBEDDINGS if name in names), "")
    tied = _OUTPUT not in names or text.get("tie_word_embeddings") is True
    transposed = {name for name in weights if family == "gpt2" and ".c_" in name}
    has_encoder = any(name.startswith("encoder.") for name in names)
    return Base(weights, embedding, names.get(_OUTPUT, _OUTPUT), tied, transposed, has_encoder)


def require_plain(config: Mapping[str, Any], adapter: Adapter | None) -> None:
    """MXFP4 holds only stacked experts, which no adapter that is accepted changes."""
    method = quantization_of(config)
    if adapter and method and not (isinstance(method, Mapping) and method.get("quant_method") == "mxfp4"):
        raise ForerunError(
            f"{adapter.name} cannot be merged into quantized weights; give the unquantized base as the "
            "model, with adapter= (--adapter) and perhaps quantize=."
        )


def merged_weights(adapter: Adapter, base: Base) -> dict[str, Weight]:
    """Those that change, by their names in the base."""
    weights, changes = dict(base.weights), dict(adapter.changes)
    tables = bare(base.embedding), bare(base.output)
    if base.has_encoder and any(name.endswith((*_EMBEDDINGS, tables[1])) for name in changes):
        raise ForerunError(
            f"{adapter.name} changes the embeddings or the output layer of an encoder-decoder; {MERGE_IT}."
        )
    if base.tied and base.embedding in weights and not changes.keys().isdisjoint(tables):
        weights.setdefault(base.output, weights[base.embedding])
        both = _tied(changes.get(tables[0], Change()), changes.get(tables[1]), adapter.config.keeps_tied)
        changes |= dict(zip(tables, both, strict=True))
    names, merged = {bare(name): name for name in weights}, {}
    for key, change in changes.items():
        if (name := names.get(key)) is None:
            raise _misfit(adapter, f"the model has no weight {key!r}")
        weight = weights[name]
        change = replace(change, transposed=change.transposed or name in base.transposed)
        if weight.dtype not in FLOAT_TYPES:
            raise _misfit(adapter, f"{key!r} is stored in {weight.dtype}")
        shape = (change.copy or change.base or weight).shape
        # An adapter that has added tokens brings whole tables.
        same = shape == weight.shape or (key in tables and shape[1:] == weight.shape[1:])
        if not same or change.misfit(shape):
            raise _misfit(adapter, f"its tensors for {key!r} do not fit the shape {weight.shape}")
        merged[name] = change.applied(weight, adapter.threads)
    if base.output in merged and base.tied and changes[tables[0]] == changes[tables[1]]:
        merged[base.output] = merged[base.embedding]
    if len({each.shape[0] for name, each in (weights | merged).items() if bare(name) in tables}) > 1:
        raise _misfit(adapter, "it resizes only one of the embeddings and the output layer")
    return merged


def _tied(embedding: Change, output: Change | None, keeps_tied: bool) -> tuple[Change, Change]:
    """As in training: both share the base's weight and the trained rows, but each has its own update."""
    if output is None and keeps_tied:
        return embedding, embedding
    output = output or Change()
    if output.rows is None and output.copy is None:
        output = replace(output, rows=embedding.rows, tokens=embedding.tokens)
    shared = embedding.base or output.base
    return replace(embedding, base=shared), replace(output, base=shared)


def _misfit(adapter: Adapter, cause: str) -> ForerunError:
    made_for = f", {adapter.config.base!r:.200}" if adapter.config.base else ""
    return ForerunError(
        f"The adapter {adapter.name} does not fit this model: {cause}; use the base that it was trained on"
        f"{made_for}, or merge it with peft's merge_and_unload."
    )
