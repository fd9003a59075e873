"""An adapter's folder, read: the change that its tensors make to each weight."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.adapter.change import Change
from forerun.models.adapter.config import AdapterConfig, read_adapter_config
from forerun.models.finite import is_finite, not_finite
from forerun.models.pickled import read_pickled
from forerun.models.weights import OTHER_PARTS, Tensor, read_header
from forerun.models.zeros import refuse_holes

ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_LONGEST_NAME = 256
# Releases of transformers, and its classes, put the text model under different prefixes.
_PREFIX = re.compile(r"((base_model|model|language_model|transformer)\.)*")
# By the ending of a tensor's name: the field of `Change` that it fills, and the weight that it changes.
_PARTS = {
    r"lora_A\.weight|lora_embedding_A": ("down", "weight"),
    r"lora_B\.weight|lora_embedding_B": ("up", "weight"),
    r"lora_B\.bias": ("added", "bias"),
    r"lora_magnitude_vector(\.weight)?": ("magnitude", "weight"),
    r"token_adapter\.trainable_tokens_delta": ("rows", "weight"),
    r"(token_adapter\.)?(base_layer|original_module)\.(?P<weight>\w+)": ("base", ""),
    r"modules_to_save\.(?P<weight>\w+)": ("copy", ""),
    r"(?P<weight>\w+)": ("", ""),
}


@dataclass(frozen=True)
class Adapter:
    name: str
    config: AdapterConfig
    file: Path  # of its weights
    tensors: Sequence[Tensor] = field(repr=False)  # those of the text model
    changes: Mapping[str, Change] = field(repr=False)  # by the `bare` name of a weight
    threads: int  # that merge each weight


def bare(name: str) -> str:
    return _PREFIX.sub("", name, count=1)


def read_adapter(name: str, folder: Path, threads: int = 1) -> Adapter:
    config = read_adapter_config(folder)
    file = next((folder / each for each in ADAPTER_WEIGHTS if (folder / each).is_file()), None)
    if file is None:
        raise ForerunError(f"{name} has no {ADAPTER_WEIGHTS[0]}; give the folder that peft saved.")
    try:
        stored = read_pickled(file) if file.suffix == ".bin" else read_header(file)
    except UnsupportedError as error:
        raise ForerunError(f"{error}; save the adapter as safetensors.") from error
    tensors = {key: each for key, each in stored.items() if not OTHER_PARTS.search(key)}
    if not tensors:
        raise ForerunError(f"{name} has no weights for a text model; use another adapter.")
    if not all(is_finite(each.read(), each.dtype, 1) for each in tensors.values() if each.nbytes):
        raise not_finite(name)
    refuse_holes(tensors.values(), lambda token: False, gains_may_be_zero=True)
    return Adapter(name, config, file, list(tensors.values()), _changes(tensors, config, file), threads)


def _changes(tensors: Mapping[str, Tensor], config: AdapterConfig, file: Path) -> dict[str, Change]:
    parts: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        within = key.removeprefix("base_model.model.")
        for ending, (part, weight) in _PARTS.items():
            if len(key) <= _LONGEST_NAME and (found := re.fullmatch(rf"(?P<module>.+?)\.({ending})", within)):
                copied = any(re.search(rf"(^|\.){re.escape(end)}(\.|$)", within) for end in config.copied)
                role = part or ("copy" if copied else "base")
                parts[found["module"], weight or found["weight"]][role] = tensor
                break
        else:
            raise ForerunError(
                f"Forerun has no use for the tensor {key!r:.200} in {file}; use another adapter."
            )
    changes = {}
    for (module, weight), own in parts.items():
        if (name := bare(f"{module}.{weight}")) in changes:
            raise ForerunError(f"{file} changes {name!r} under two names; use another adapter.")
        changes[name] = _change(module, own, parts.get((module, "weight"), {}).get("down"), config, file)
    return changes


def _change(
    module: str, parts: Mapping[str, Tensor], down: Tensor | None, config: AdapterConfig, file: Path
) -> Change:
    def disagree(cause: str) -> ForerunError:
        return ForerunError(
            f"{file} is incomplete, or disagrees with {config.path.name}: {module!r} {cause}; "
            "use the files of one adapter."
        )

    ids = next((ids for table, ids in config.tokens.items() if module.endswith(table)), None)
    if "rows" in parts and ids is None:
        raise disagree("has rows that trainable_token_indices does not list")
    tokens = tuple(ids or ()) if "rows" in parts else ()
    if parts.keys().isdisjoint(("down", "up", "added", "magnitude")):
        return Change(**parts, tokens=tokens, scale=1, transposed=False)
    if down is None or ("added" not in parts and "up" not in parts):
        raise disagree("lacks lora_A or lora_B")
    # A sharded trainer may have saved empty or flat tensors.
    if len(down.shape) != 2 or not down.nbytes or config.rank not in (None, down.shape[0]):
        raise disagree(f"has a lora_A of the shape {down.shape}, with r = {config.rank}")
    if "up" in parts and config.dora != ("magnitude" in parts):
        raise disagree(f"has {'no' if config.dora else 'a'} magnitude vector, against use_dora")
    scale = config.scale(module, down.shape[0])
    return Change(**parts, tokens=tokens, scale=scale, transposed="lora_embedding" in down.name)
