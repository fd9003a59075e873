"""A model for the transformers engine. Importing this needs the extra, and takes seconds."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from forerun.engines.cpu.host import free_memory
from forerun.engines.transformers import loading, weights
from forerun.engines.transformers.tokenizer import read_tokenizer, tokenizer_of
from forerun.loaded import Started
from forerun.loading.found import Found, ordinary_tokens, short_name
from forerun.loading.progress import Progress
from forerun.models.checkpoint import end_token_ids, generation_fields, read_config, read_generation_config
from forerun.models.graph import Bits
from forerun.models.hub import locate, transformers_files
from forerun.models.hub.files import weight_files
from forerun.models.weights import PICKLED_FILES, files_in, no_weights_error, read_tensors
from forerun.models.zeros import refuse_holes
from forerun.settings.load import LoadOptions, Name
from forerun.text.tokenizer.tokenizer import Tokenizer


def find_named(name: Name, options: LoadOptions, progress: Progress) -> Found:
    trusted = options.trust_remote_code

    def vet(folder: Path) -> None:
        loading.auto_class(read_config(folder), trusted)

    files = transformers_files(trusted)
    folder = locate(name, revision=options.revision, announce=progress.say, vet=vet, files=files)
    vet(folder)
    config, tokenizer = read_config(folder), read_tokenizer(folder, trusted)
    generation = read_generation_config(folder, config)
    if (first := files.first_weights(present := files_in(folder))) is None:
        raise no_weights_error(str(folder), present)
    pickled = weight_files(folder, first) if first in PICKLED_FILES else []
    tensors = [] if pickled else read_tensors(folder).values()

    def start(bits: Bits) -> Started:
        model = loading.read_model(folder, config, trusted)
        weights.require_finite_parameters(model, os.fspath(name))
        # The files are in the page cache by now.
        for file in pickled:
            weights.refuse_pickled_holes(folder / file)
        # We do not know every family's norms, but the probe finds a last one that is zero.
        refuse_holes(tensors, ordinary_tokens(tokenizer), gains_may_be_zero=True)
        return _start(short_name(name), model, tokenizer, generation, options, bits, free_memory() // 2)

    return Found(config, start)


def find_loaded(model: Any, options: LoadOptions) -> Found:
    loading.require_generator(model)
    name, config = short_name(model.name_or_path) or type(model).__name__, model.config.to_dict()
    if not getattr(model, "is_quantized", False):
        weights.require_known_quantization(config)
    weights.require_finite_parameters(model, name)
    tokenizer = tokenizer_of(model, options.trust_remote_code)
    generation = model.generation_config.to_dict()
    if not end_token_ids(generation, "the generation config"):
        generation["eos_token_id"] = generation_fields(config).get("eos_token_id")
    # With no copy of its weights, since their owner may change them.
    return Found(config, partial(_start, name, model, tokenizer, generation, options, spare_bytes=0))


def _start(
    name: str,
    model: Any,
    tokenizer: Tokenizer,
    generation: Mapping[str, Any],
    options: LoadOptions,
    bits: Bits,
    spare_bytes: int,
) -> Started:
    context_length = options.context_within(loading.longest_context(model))
    low_precision = loading.is_low_precision(model)
    plain = low_precision and bits is None  # a drafter's rounding changes only its guesses
    engine = loading.start_engine(model, context_length, options.threads, spare_bytes, plain=plain)
    ends = end_token_ids(generation, "the config") | tokenizer.end_token_ids
    generation = loading.generation_config(generation)
    return Started(name, engine, tokenizer, generation, ends, loading.describe(model), low_precision)
