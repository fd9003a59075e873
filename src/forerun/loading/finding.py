"""Finding a model for the first engine that can run it."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

from forerun.errors import AdapterError, ForerunError, UnsupportedError, needs_extra
from forerun.loading.adapters import find_adapter
from forerun.loading.found import DownloadTerms, Found
from forerun.loading.graph_model import find_graph_model
from forerun.loading.progress import Progress
from forerun.models.adapter.files import Adapter
from forerun.models.hub.gguf import names_gguf
from forerun.models.hub.mending import with_cut_files_fetched
from forerun.settings.load import LoadOptions, Name

_ANY = DownloadTerms()


def find_model(options: LoadOptions, progress: Progress, terms: DownloadTerms = _ANY) -> Found:
    """Downloads the files that are missing and checks them all, but reads no weight."""
    if not isinstance(options.model, str | os.PathLike):
        return _on_transformers(options, progress, terms, None, "A loaded model")
    if options.adapter is not None:
        adapter = find_adapter(options.adapter, None, options.threads, progress)
        return _find_whole(options.model, options, progress, terms, adapter)
    with suppress(AdapterError):
        return _find_whole(options.model, options, progress, terms, None)
    adapter = find_adapter(options.model, options.revision, options.threads, progress)
    return _find_base(adapter, options, progress, terms)


def _find_base(adapter: Adapter, options: LoadOptions, progress: Progress, terms: DownloadTerms) -> Found:
    way_out = "give the base as the model, and the adapter as adapter= (--adapter)"
    if (base := adapter.config.base) is None:
        raise ForerunError(f"{adapter.name} is an adapter that names no base; {way_out}.")
    progress.say(said := f"{adapter.name} is an adapter for {base!r:.200}.")
    try:
        own = replace(options, model=base, revision=adapter.config.revision, adapter=adapter.name)
        return _find_whole(base, own, progress, terms, adapter)
    except ForerunError as error:
        raise ForerunError(f"{said} {error} To use another base, {way_out}.") from error


def _find_whole(
    name: Name, options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None
) -> Found:
    find = partial(_find_named, name, options, progress, terms, adapter)
    return with_cut_files_fetched(name, progress.say, find)


def _find_named(
    name: Name, options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None
) -> Found:
    if options.engine == "transformers":
        return _on_transformers(options, progress, terms, adapter, "engine='transformers'")
    try:
        return find_graph_model(name, options, progress, terms, adapter)
    except UnsupportedError as error:
        cause = str(error)
        if names_gguf(name):
            raise ForerunError(f"{cause}; run this GGUF file with engine='cpu'.") from error
        if options.quantize is not None:
            raise ForerunError(f"{cause}; leave quantize out, or use another model.") from error
        if options.engine == "cpu":
            raise ForerunError(f"{cause}; leave the engine to 'auto', or use another model.") from error
    found = _on_transformers(options, progress, terms, adapter, f"{cause}, so this model")
    progress.say(f"{cause}; running it on the transformers engine.")
    return found


def _on_transformers(
    options: LoadOptions, progress: Progress, terms: DownloadTerms, adapter: Adapter | None, subject: str
) -> Found:
    with needs_extra("transformers", subject):
        from forerun.loading.transformers_model import find_loaded, find_saved
    if isinstance(options.model, str | os.PathLike):
        return find_saved(options.model, options, progress, terms, adapter)
    return find_loaded(options.model, options)
