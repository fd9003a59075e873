"""A model for the transformers engine. Importing this needs the extra, and takes seconds."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.engines.cpu.host import free_memory
from forerun.engines.cpu.machine import start_machine
from forerun.engines.transformers import loading, modules, preflight, weights
from forerun.engines.transformers.adapter import merge_adapter, require_fit
from forerun.engines.transformers.fingerprint import model_digest
from forerun.engines.transformers.threads import dismiss_workers, lend_workers, set_threads
from forerun.engines.transformers.tokenizer import read_tokenizer, tokenizer_of
from forerun.errors import ForerunError
from forerun.files import read_object
from forerun.loaded import Started
from forerun.loading.adapters import tokenizer_folder
from forerun.loading.fingerprints import release_digest
from forerun.loading.found import DownloadTerms, Found, ordinary_tokens, short_name
from forerun.loading.hardware import Hardware
from forerun.loading.progress import Progress
from forerun.models.adapter.files import Adapter
from forerun.models.adapter.merge import require_plain
from forerun.models.checkpoint import end_token_ids, generation_fields, read_config, read_generation_config
from forerun.models.digest import digest
from forerun.models.graph import Bits
from forerun.models.heads import head_kind, refuse_as_model
from forerun.models.hub import locate, transformers_files
from forerun.models.hub.files import first_weights, weight_files
from forerun.models.hub.preview import Offer
from forerun.models.quantization import quantization_of, refuse_mlx, refuse_undeclared
from forerun.models.weights import (
    OTHER_PARTS,
    PICKLED_FILES,
    Tensor,
    files_in,
    no_weights_error,
    read_tensors,
)
from forerun.models.zeros import refuse_holes
from forerun.settings.load import LoadOptions, Name
from forerun.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class TransformersModel:
    name: str
    config: Mapping[str, Any]
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    options: LoadOptions
    folder: Path | None = None  # None if `options.model` is a model that the user has loaded
    tensors: Sequence[Tensor] = ()  # of the folder's safetensors files
    pickles: Sequence[str] = ()  # or else its .bin files
    pickled_bytes: int = 0
    adapter: Adapter | None = None

    def weight_bytes(self, hardware: Hardware, draft_bits: Bits = None) -> int:
        """On a CPU, transformers widens FP8 to bf16."""
        own = [each for each in self.tensors if not OTHER_PARTS.search(each.name)]
        return self.pickled_bytes + sum(each.nbytes * (1 + each.dtype.startswith("F8")) for each in own)

    def start(self, hardware: Hardware, progress: Progress, draft_bits: Bits = None) -> Started:
        model = self._read(self.folder) if self.folder else modules.own_copy(self.options.model)
        context_length = self.options.context_within(loading.longest_context(model))
        set_threads(self.options.threads)
        # The user's own weights stay in memory beside the packed ones.
        fits = self.folder is not None or 2 * model.get_memory_footprint() <= free_memory()
        on_kernels = fits and modules.suits_kernels(model)
        run_by = loading.describe(model, on_kernels)
        packed_digest = model_digest(model) if on_kernels else None
        if on_kernels:
            # A target shares torch's threads with its drafters, but a drafter does not impose them.
            machine = hardware.machine if draft_bits is None else start_machine(self.options.threads)
            lend_workers(machine)
            modules.use_kernels(model, machine)
        low_precision = loading.is_low_precision(model)
        plain = low_precision and draft_bits is None  # a drafter's rounding changes only its draft tokens
        engine = loading.start_engine(model, context_length, plain=plain)
        ends = end_token_ids(self.generation_config, "the config") | self.tokenizer.end_token_ids
        generation = loading.generation_config(self.generation_config)
        title, handovers = short_name(self.name), (dismiss_workers,)
        fixed = release_digest(), context_length, on_kernels, plain, self._own_code()

        def identify() -> str:
            return digest(fixed, packed_digest or model_digest(model))

        return Started(
            title, engine, self.tokenizer, generation, ends, run_by, identify, low_precision, handovers
        )

    def _own_code(self) -> list[str]:
        files = self.folder.glob("*.py") if self.folder and self.options.trust_remote_code else ()
        return [file.read_text("latin-1") for file in sorted(files)]

    def _read(self, folder: Path) -> Any:
        model = loading.read_model(folder, self.config, self.options.trust_remote_code)
        if self.adapter is not None:
            merge_adapter(model, self.adapter)
        weights.require_finite_parameters(model, self.name)
        # These checks come second because transformers has left the files in the page cache.
        for file in self.pickles:
            weights.refuse_pickled_holes(folder / file)
        # We do not know every family's norms, but the probe finds a last one that is zero.
        refuse_holes(self.tensors, ordinary_tokens(self.tokenizer), gains_may_be_zero=True)
        return model


def find_saved(
    name: Name, options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None
) -> TransformersModel:
    trusted = options.trust_remote_code

    def vet(folder: Path) -> None:
        refuse_as_model(name, head_kind(config := read_config(folder)))
        require_plain(config, adapter)
        refuse_mlx(config)
        loading.auto_class(config, trusted)

    def read(
        folder: Path, offer: Offer, admit: Callable[[Found], object] = lambda model: None
    ) -> TransformersModel:
        config, tensors = read_config(folder), list((offer.tensors or {}).values())
        with tokenizer_folder(folder, adapter) as place:
            tokenizer = _read_tokenizer(place, options)
        generation = read_generation_config(folder, config)
        model = TransformersModel(os.fspath(name), config, tokenizer, generation, options, folder, tensors)
        model = replace(model, pickled_bytes=offer.nbytes if offer.tensors is None else 0, adapter=adapter)
        admit(model)  # first, so that nobody installs a package for a model that will not fit
        if not (trusted and config.get("auto_map")):
            refuse_undeclared(config, tensors)
            preflight.require_quantizer(config)
        return model

    def preview(folder: Path, offer: Offer) -> None:
        model = read(folder, offer, terms.admit)
        skeleton = preflight.skeleton(loading.auto_class(model.config, trusted), folder, trusted)
        options.context_within(loading.longest_context(skeleton))
        # A quantizer, or the checkpoint's own code, may store a weight in any shape.
        if not (quantization_of(model.config) or (trusted and model.config.get("auto_map"))):
            preflight.require_sizes(skeleton, model.tensors)
        if adapter is not None:
            require_fit(skeleton, adapter)

    files = transformers_files(trusted)
    folder = locate(
        name,
        revision=options.revision,
        announce=progress.say,
        vet=vet,
        preview=preview,
        files=files,
        most_bytes=terms.most_bytes,
    )
    vet(folder)
    if (first := first_weights(present := files_in(folder))) is None:
        raise no_weights_error(str(folder), present)
    if first not in PICKLED_FILES:
        return read(folder, Offer(0, read_tensors(folder)))
    pickles = weight_files(folder, first)
    nbytes = sum((folder / file).stat().st_size for file in pickles if (folder / file).is_file())
    return replace(read(folder, Offer(nbytes, None)), pickles=pickles)


def _read_tokenizer(folder: Path, options: LoadOptions) -> Tokenizer:
    try:
        return read_tokenizer(folder, options.trust_remote_code, options.chat_template)
    except ForerunError:
        for file in folder.glob("tokenizer*.json"):  # transformers does not say which file is damaged
            read_object(file)
        raise


def find_loaded(model: Any, options: LoadOptions) -> TransformersModel:
    loading.require_generator(model)
    name, config = short_name(model.name_or_path) or type(model).__name__, model.config.to_dict()
    if not getattr(model, "is_quantized", False):
        weights.require_known_quantization(config)
    weights.require_finite_parameters(model, name)
    tokenizer = tokenizer_of(model, options.trust_remote_code, options.chat_template)
    generation = model.generation_config.to_dict()
    if not end_token_ids(generation, "the generation config"):
        generation["eos_token_id"] = generation_fields(config).get("eos_token_id")
    return TransformersModel(name, config, tokenizer, generation, options)
