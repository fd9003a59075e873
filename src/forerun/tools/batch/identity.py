"""What decides a job's tokens, apart from its input. It is stored in the job file, and must not change."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.loading.finding import find_model
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import open_hardware
from forerun.loading.load import find_checked
from forerun.loading.progress import Progress
from forerun.models.checkpoint import CONFIG_FILE
from forerun.models.hub import locate, transformers_files
from forerun.models.hub.files import first_weights, weight_files
from forerun.models.hub.gguf import locate_gguf, names_gguf
from forerun.settings.load import EngineName, LoadOptions
from forerun.text.tokenizer.classes import tokenizer_class
from forerun.tools.batch.asking import Defaults

_SPECULATION = ("speculate", "draft_tokens", "prediction")
# Part of the stored format, so this list must not follow the download's.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
)
_ADAPTER_FILES = ("adapter_config.json", *_SMALL_FILES[2:])
# Hashing all the weights would take longer than loading them.
_SAMPLES, _SAMPLE_BYTES = 256, 4096
# What every engine's download holds.
_WEIGHTS = replace(transformers_files(with_code=False), small=(CONFIG_FILE,))


@dataclass(frozen=True)
class Target:
    model: str  # a digest of its files, so that a folder may move
    engine: EngineName
    instruction_set: str | None  # the GPU's name. An older job may name a CPU's set, which decides nothing


@dataclass(frozen=True)
class Identity:
    target: Target
    settings: Mapping[str, Any]
    drafting: Mapping[str, Any] | None  # None under the coupled rule, where it changes only the speed

    def difference(self, stored: "Identity") -> str | None:
        """How the stored job was made, in words that follow "was made"."""
        ours, theirs = self.target, stored.target
        # The digest of one folder may differ between the transformers engine and the others.
        if ours.model != theirs.model and (ours.engine == theirs.engine or theirs.engine != "transformers"):
            return "by another model; give the same --model and --adapter"
        if ours.engine != theirs.engine:
            return f"on the {theirs.engine} engine; pass --engine {theirs.engine}"
        if ours.engine == "cuda" and ours.instruction_set != theirs.instruction_set:
            return f"on the {theirs.instruction_set}; use a card of that kind"
        for now, then in ((self.settings, stored.settings), (self.drafting, stored.drafting)):
            if now is None or then is None:
                continue
            for name in {**then, **now}:
                # As text, since JSON makes strings of token ids, and the order of a schema's keys matters.
                if json.dumps(now.get(name)) != (was := json.dumps(then.get(name))):
                    flag = "--" + name.replace("_", "-")
                    how = f"with {flag} {was:.60}" if name in then else f"without {flag}"
                    return f"{how}; give the same settings"
        return None


def identify(target: Target, loading: Mapping[str, Any], defaults: Defaults, *, rejection: bool) -> Identity:
    """Only what was given is stored, so that a later release may add settings."""
    given = {**defaults.settings, "system": defaults.system}
    given["prompt_template"] = defaults.template and defaults.template.text
    given |= {name: loading[name] for name in ("context_length", "quantize")}
    if (template := loading.get("chat_template")) is not None:
        given["chat_template"] = f"sha256:{_digest(template.encode(), [])}"
    if given.get("speculate"):  # Only --no-speculate is stored.
        del given["speculate"]
    given["logit_bias"] = dict(sorted((given.get("logit_bias") or {}).items())) or None
    settings = {name: value for name, value in given.items() if value is not None}
    drafting = {name: settings.pop(name) for name in _SPECULATION if name in settings}
    return Identity(target, settings, {"draft": loading["draft"], **drafting} if rejection else None)


def load_options(loading: Mapping[str, Any]) -> LoadOptions:
    return LoadOptions(**{name: value for name, value in loading.items() if name != "draft"})


def find_target(loading: Mapping[str, Any], progress: Progress, *, runs_here: bool = True) -> Target:
    """Checks the model's files, and fetches those that are missing, but loads nothing.

    A model that runs on other machines need not fit in the memory of this one.
    """
    name, revision = loading["model"], loading["revision"]
    options = replace(load_options(loading), threads=1)
    hardware = open_hardware(options)
    found = find_checked(options, hardware, progress) if runs_here else find_model(options, progress)
    has_graph, gpu = isinstance(found, GraphModel), hardware.gpu
    if found.adapter is not None and options.adapter is None:
        name, revision = found.name, found.adapter.config.revision
    if names_gguf(name):
        model = digest_gguf(locate_gguf(name, revision=revision))
    else:
        folder = locate(name, revision=revision, files=_WEIGHTS)
        model = digest_model(folder, _vocabulary_files(folder) if has_graph else ())
    if found.adapter is not None:
        model = _with_adapter(model, found.adapter.file)
    if has_graph and gpu is not None:
        return Target(model, "cuda", gpu.name)
    return Target(model, "cpu" if has_graph else "transformers", None)


def _vocabulary_files(folder: Path) -> tuple[str, ...]:
    """Those that the cpu engine reads in place of tokenizer.json."""
    known = None if (folder / "tokenizer.json").exists() else tokenizer_class(folder)
    return (*known.files, "added_tokens.json") if known else ()


def digest_model(folder: Path, vocabulary: tuple[str, ...] = ()) -> str:
    present = {file.name for file in folder.iterdir()}
    weights = weight_files(folder, first_weights(present) or "")
    return _digest(_contents(folder, _SMALL_FILES + vocabulary), [folder / name for name in weights])


def _with_adapter(model: str, weights: Path) -> str:
    """Every byte counts, since two adapters may differ in only a few rows."""
    with weights.open("rb") as file:
        own = hashlib.file_digest(file, "sha256").digest()
    return _digest(model.encode() + own + _contents(weights.parent, _ADAPTER_FILES), [])


def _contents(folder: Path, patterns: tuple[str, ...]) -> bytes:
    return b"".join(file.read_bytes() for pattern in patterns for file in sorted(folder.glob(pattern)))


def digest_gguf(path: Path) -> str:
    from forerun.models.gguf.parts import read_parts

    parts = read_parts(path)
    with parts[0].path.open("rb") as file:
        return _digest(file.read(parts[0].size), [part.path for part in parts])


def _digest(whole: bytes, sampled: list[Path]) -> str:
    found = hashlib.sha256(whole)
    for path in sampled:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()[:16]
