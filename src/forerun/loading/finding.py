"""Finding a model for the first engine that can run it."""

import os

from forerun.errors import ForerunError, UnsupportedError, needs_extra
from forerun.loading.found import Found
from forerun.loading.graph_model import find_graph_model
from forerun.loading.progress import Progress
from forerun.models.hub.gguf import names_gguf
from forerun.settings.load import LoadOptions


def find_model(options: LoadOptions, progress: Progress) -> Found:
    """Downloads the files that are missing and checks them all, but reads no weight."""
    if not isinstance(options.model, str | os.PathLike):
        return _on_transformers(options, progress, "A loaded model")
    if options.engine == "transformers":
        return _on_transformers(options, progress, "engine='transformers'")
    try:
        return find_graph_model(options.model, options, progress)
    except UnsupportedError as error:
        cause = str(error)
        if names_gguf(options.model):
            raise ForerunError(f"{cause}; run this GGUF file with engine='cpu'.") from error
        if options.quantize is not None:
            raise ForerunError(f"{cause}; leave quantize out, or use another model.") from error
        if options.engine == "cpu":
            raise ForerunError(f"{cause}; leave the engine to 'auto', or use another model.") from error
    found = _on_transformers(options, progress, f"{cause}, so this model")
    progress.say(f"{cause}; running it on the transformers engine.")
    return found


def _on_transformers(options: LoadOptions, progress: Progress, subject: str) -> Found:
    with needs_extra("transformers", subject):
        from forerun.loading.transformers_model import find_loaded, find_saved
    if isinstance(options.model, str | os.PathLike):
        return find_saved(options.model, options, progress)
    return find_loaded(options.model, options)
