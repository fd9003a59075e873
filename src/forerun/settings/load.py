"""The arguments of `load`, checked before any file is sought."""

import os
import sys
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from forerun.errors import ForerunError, must_be
from forerun.models.graph import Bits
from forerun.models.hub.gguf import names_gguf
from forerun.settings.call import real_number, whole_number

Name: TypeAlias = str | os.PathLike[str]

_MAX_THREADS = 1024
# For models whose positions have no end.
_USUAL_CONTEXT, _LONGEST_CONTEXT = 4096, 2**24


class LoadedModel(Protocol):
    """A model that transformers has loaded."""

    def can_generate(self) -> bool: ...


def is_loaded(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class LoadOptions:
    model: Name | LoadedModel
    engine: str = "auto"
    threads: int | None = None
    context_length: int | None = None
    revision: str | None = None
    quantize: str | None = None
    trust_remote_code: bool = False
    cache_gb: float | None = None

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()

    @property
    def bits(self) -> Bits:
        return None if self.quantize is None else 8 if self.quantize == "int8" else 4

    def context_within(self, longest: int | None) -> int:
        if self.context_length is None:
            return longest or _USUAL_CONTEXT
        return whole_number("context_length", self.context_length, 2, longest or _LONGEST_CONTEXT)

    def _check_each(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and not is_loaded(self.model):
            raise must_be("The model", self.model, "a Hugging Face name, a path or a loaded model")
        if self.engine not in ("auto", "cpu", "cuda", "transformers"):
            raise must_be("engine", self.engine, "'auto', 'cpu', 'cuda' or 'transformers'")
        if self.quantize not in (None, "int8", "int4"):
            raise must_be("quantize", self.quantize, "'int8' or 'int4'")
        if not isinstance(self.revision, str | None):
            raise must_be("revision", self.revision, "the name of a branch, tag or commit")
        if not isinstance(self.trust_remote_code, bool):
            raise must_be("trust_remote_code", self.trust_remote_code, "True or False")
        if self.threads is not None:
            whole_number("threads", self.threads, 1, _MAX_THREADS)
        if self.context_length is not None:
            whole_number("context_length", self.context_length, 2)
        if self.cache_gb is not None:
            real_number("cache_gb", self.cache_gb, 0, 10**6, above=True)

    def _check_together(self) -> None:
        if self.quantize is not None and (self.engine not in ("auto", "cpu") or is_loaded(self.model)):
            raise ForerunError("quantize needs a name or a path, on the cpu engine; leave it out.")
        if isinstance(self.model, str | os.PathLike):
            if self.engine == "transformers" and names_gguf(self.model):
                raise ForerunError("A GGUF file needs the cpu or the cuda engine; leave engine out.")
        elif self.engine in ("cpu", "cuda") or self.revision is not None:
            raise ForerunError(
                "A loaded model runs as it is, on transformers; leave engine and revision out."
            )
