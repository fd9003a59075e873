"""The arguments of `load`, checked before any file is looked up."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, Protocol, TypeAlias

from forerun.errors import ForerunError, must_be
from forerun.models.graph import Bits
from forerun.models.hub.gguf import names_gguf
from forerun.settings.checks import whole_number
from forerun.settings.declaration import COMMANDS, Setting, declared

Name: TypeAlias = str | os.PathLike[str]
EngineName: TypeAlias = Literal["auto", "cpu", "cuda", "transformers"]

_model = partial(Setting, section="Model")
_disk = partial(_model, commands=COMMANDS - {"bench", "analyze"})  # which time the prefill
# For models that state no context length.
_USUAL_CONTEXT, _LONGEST_CONTEXT = 4096, 2**24


class LoadedModel(Protocol):
    """A model that transformers has loaded."""

    def can_generate(self) -> bool: ...


def is_loaded(model: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(model, torch.nn.Module)


def _checked_folder(name: str, value: object, vocab_size: int) -> str:
    if not isinstance(value, str | os.PathLike) or not isinstance(path := os.fspath(value), str) or not path:
        raise must_be(name, value, "the path of a folder")
    return path


@dataclass(frozen=True)
class LoadOptions:
    model: Name | LoadedModel
    engine: Annotated[EngineName, _model("cuda is experimental.")] = "auto"
    threads: Annotated[int | None, _model("By default, the physical performance cores.", 1, 1024)] = None
    context_length: Annotated[int | None, _model("By default, the model's own.", 2)] = None
    revision: Annotated[str | None, _model("A branch, tag or commit.")] = None
    quantize: Annotated[Literal["int8", "int4"] | None, _model("This changes the model's replies.")] = None
    trust_remote_code: Annotated[bool, _model("Run code that a checkpoint brings.")] = False
    cache_gb: Annotated[float | None, _model("The most memory for KV caches.", 0, 10**6, above=True)] = None
    # The file's text, so that it is read only once, and reaches Ray's nodes.
    chat_template: Annotated[str | None, _model("Jinja, in the place of the model's.", form="FILE")] = None
    kv_cache_dir: Annotated[
        Name | None, _disk("Keep the prefix cache in this folder too.", check=_checked_folder, form="DIR")
    ] = None
    kv_cache_dir_gb: Annotated[float, _disk("The most disk space for that.", 0, 10**6, above=True)] = 20
    adapter: Annotated[
        Name | None,
        _model("A LoRA adapter's name or folder, to merge in.", check=_checked_folder, form="NAME"),
    ] = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and not is_loaded(self.model):
            raise must_be("The model", self.model, "a Hugging Face name, a path or a loaded model")
        for name, setting in declared(LoadOptions).items():
            if (value := getattr(self, name)) is not setting.default:
                setting.checked(name, value)
        for name in ("quantize", "kv_cache_dir"):
            if getattr(self, name) and (self.engine not in ("auto", "cpu") or is_loaded(self.model)):
                raise ForerunError(f"{name} needs a name or a path, on the cpu engine; leave it out.")
        if self.adapter is not None and is_loaded(self.model):
            raise ForerunError(
                "A loaded model runs as it is; merge the adapter with peft's merge_and_unload."
            )
        if isinstance(self.model, str | os.PathLike):
            if self.adapter is not None and names_gguf(self.model):
                raise ForerunError(
                    "An adapter cannot be merged into a GGUF file; give the base's safetensors version, "
                    "and quantize= if it must be small."
                )
            if self.engine == "transformers" and names_gguf(self.model):
                raise ForerunError("A GGUF file needs the cpu or the cuda engine; leave engine out.")
        elif self.engine in ("cpu", "cuda") or self.revision is not None:
            raise ForerunError(
                "A loaded model runs as it is, on transformers; leave engine and revision out."
            )

    @property
    def needs_fingerprint(self) -> bool:
        """Then the weights' checksums are taken as they load, so that no file is read twice."""
        return True

    @property
    def bits(self) -> Bits:
        return None if self.quantize is None else 8 if self.quantize == "int8" else 4

    def context_within(self, longest: int | None) -> int:
        if self.context_length is None:
            return longest or _USUAL_CONTEXT
        return whole_number("context_length", self.context_length, 2, longest or _LONGEST_CONTEXT)
