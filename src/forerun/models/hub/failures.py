"""The failures of the hub's client, each as one line with the cause and the way out."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.errors import ForerunError


@contextmanager
def explained(name: str, revision: str) -> Iterator[None]:
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise ForerunError(_explain(error, name, revision)) from error


def _explain(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if isinstance(error, errors.LocalEntryNotFoundError):  # A wrapper around whatever stopped a request.
        error = error.__cause__ or error
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.HFValidationError():
            return f"{name!r} is neither a folder nor a well-formed name; give a path or owner/model."
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}; give one of its branches, tags or commits."
        case errors.GatedRepoError():
            return f"{name} is gated; ask for access at https://huggingface.co/{name}, then {log_in}."
        case errors.HfHubHTTPError() if "/" not in name and error.response.status_code in (401, 403, 404):
            return (
                f"{name} is neither a folder nor a model on Hugging Face, whose names have the form "
                "owner/model, as in HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model on Hugging Face; "
                f"check the spelling or, if it is private, {log_in}."
            )
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"Hugging Face refused access to {name} (HTTP {status}); check the name, then {log_in}."
        case errors.OfflineModeIsEnabled():
            return f"{name} is not fully cached and offline mode is on; unset HF_HUB_OFFLINE to download it."
        case httpx.TransportError():
            return (
                f"{name} is not fully cached and Hugging Face cannot be reached ({detail}); "
                "check the network, or give a folder."
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk is too full for {name}; make room, or set HF_HOME to a folder on another disk."
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"Cannot write to {constants.HF_HUB_CACHE}; set HF_HOME to a folder that you can write to."
        case _:
            return f"Could not download {name} ({detail}); try again later, or give a folder."
