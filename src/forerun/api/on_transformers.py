"""A model for the transformers engine. Importing this needs the extra, and takes seconds."""

from functools import partial
from pathlib import Path
from typing import Any

from forerun.api.found import Found, Progress, Started, short_name
from forerun.api.load_options import LoadOptions, Name
from forerun.engines.cpu.host import free_memory
from forerun.engines.transformers import loading
from forerun.engines.transformers.tokenizer import read_tokenizer, tokenizer_of
from forerun.models.checkpoint import end_token_ids, read_config
from forerun.models.graph import Bits
from forerun.models.hub import locate, transformers_files
from forerun.text.tokenizer import Tokenizer


def find_named(name: Name, options: LoadOptions, progress: Progress) -> Found:
    trusted = options.trust_remote_code

    def vet(folder: Path) -> None:
        loading.auto_class(read_config(folder), trusted)

    files = transformers_files(trusted)
    folder = locate(name, revision=options.revision, announce=progress.say, vet=vet, files=files)
    vet(folder)
    config, tokenizer = read_config(folder), read_tokenizer(folder, trusted)

    def start(bits: Bits) -> Started:
        model = loading.read_model(folder, config, trusted)
        return _start(short_name(name), model, tokenizer, options, bits, spare_bytes=free_memory() // 2)

    return Found(config, start)


def find_loaded(model: Any, options: LoadOptions) -> Found:
    loading.require_generator(model)
    name = short_name(model.name_or_path) or type(model).__name__
    tokenizer = tokenizer_of(model, options.trust_remote_code)
    # With no copy of its weights, since their owner may change them.
    return Found(model.config.to_dict(), partial(_start, name, model, tokenizer, options, spare_bytes=0))


def _start(
    name: str, model: Any, tokenizer: Tokenizer, options: LoadOptions, bits: Bits, spare_bytes: int
) -> Started:
    context_length = options.context_within(loading.longest_context(model))
    low_precision = loading.is_low_precision(model)
    plain = low_precision and bits is None  # a drafter's rounding changes only its guesses
    engine = loading.start_engine(model, context_length, options.threads, spare_bytes, plain=plain)
    generation = loading.generation_config(model)
    ends = end_token_ids(generation, "the generation config") | tokenizer.end_token_ids
    ends |= end_token_ids(model.config.get_text_config(decoder=True).to_dict(), "the config")
    return Started(name, engine, tokenizer, generation, ends, loading.describe(model), low_precision)
