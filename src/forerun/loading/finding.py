"""Which engine runs a model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from forerun.engines.cpu import _native
from forerun.engines.cpu.machine import start_machine
from forerun.engines.transformers.threads import dismiss_workers
from forerun.errors import ForerunError, UnsupportedError, needs_extra
from forerun.loading.found import Found
from forerun.loading.gpu import Gpu, find_gpu
from forerun.loading.native import find_native
from forerun.loading.progress import Progress
from forerun.models.hub.gguf import names_gguf
from forerun.settings.load import LoadedModel, LoadOptions, Name


@dataclass(frozen=True)
class Finder:
    """One load's. The target and its drafters share the threads, and the GPU if there is one."""

    options: LoadOptions
    progress: Progress
    machine: _native.Machine
    gpu: Gpu | None
    handovers: set[Callable[[], None]] = field(default_factory=set)  # for the runner

    @classmethod
    def open(cls, options: LoadOptions, progress: Progress) -> Self:
        gpu = find_gpu() if options.engine == "cuda" else None
        return cls(options, progress, start_machine(options.threads), gpu)

    def find_target(self) -> Found:
        return self._find(self.options)

    def find(self, drafter: Name | LoadedModel, engine: str = "auto", revision: str | None = None) -> Found:
        own = replace(self.options, context_length=None, quantize=None)
        return self._find(replace(own, model=drafter, engine=engine, revision=revision))

    def _find(self, options: LoadOptions) -> Found:
        if not isinstance(options.model, str | os.PathLike):
            return self._on_transformers(options, "A loaded model")
        if options.engine == "transformers":
            return self._on_transformers(options, "engine='transformers'")
        try:
            return find_native(options.model, options, self.machine, self.gpu, self.progress)
        except UnsupportedError as error:
            cause = str(error)
            if names_gguf(options.model):
                raise ForerunError(f"{cause}; run this GGUF file with engine='cpu'.") from error
            if options.quantize is not None:
                raise ForerunError(f"{cause}; leave quantize out, or use another model.") from error
            if options.engine == "cpu":
                raise ForerunError(f"{cause}; leave the engine to 'auto', or use another model.") from error
        found = self._on_transformers(options, f"{cause}, so this model")
        self.progress.say(f"{cause}; running it on the transformers engine.")
        return found

    def _on_transformers(self, options: LoadOptions, subject: str) -> Found:
        with needs_extra("transformers", subject):
            from forerun.loading.on_transformers import find_loaded, find_named
        self.handovers.add(dismiss_workers)
        if isinstance(options.model, str | os.PathLike):
            return find_named(options.model, options, self.progress)
        return find_loaded(options.model, options)
