"""The failures of the hub's client, each as one line with the cause and the way out."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from forerun.errors import ForerunError
from forerun.models.hub.cache import cached_names

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

_BUSY = (429, 500, 502, 503, 504)


class UnreachableError(ForerunError):
    """The hub has said nothing about the model, so what the cache holds of it may still serve."""


@contextmanager
def explained(name: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError, httpx.HTTPError, httpx.InvalidURL) as error:
        # The first is a wrapper around whatever stopped a request.
        cause = error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error
        busy = isinstance(cause, errors.HfHubHTTPError) and wanted_wait(cause) is not None
        unreachable = busy or isinstance(cause, errors.OfflineModeIsEnabled | httpx.TransportError)
        raise (UnreachableError if unreachable else ForerunError)(_explain(cause, name, revision)) from error


def wanted_wait(error: "HfHubHTTPError") -> int | None:
    """The seconds after which to ask again, or None if that would not help."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if error.response.status_code not in _BUSY:
        return None
    if (after := error.response.headers.get("Retry-After", "")).isdecimal():
        return int(after)
    limit = parse_ratelimit_headers(error.response.headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 1


def _explain(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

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
            return f"{name} is neither a folder nor a model on Hugging Face; {_whole_names(name)}."
        case errors.OfflineModeIsEnabled() | httpx.TransportError() if (
            "/" not in name and name not in cached_names()
        ):
            return (
                f"{name} is neither a folder nor a cached model, and Hugging Face is out of reach; "
                f"{_whole_names(name)}."
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model on Hugging Face; "
                f"check the spelling or, if it is private, {log_in}."
            )
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"Hugging Face refused access to {name} (HTTP {status}); check the name, then {log_in}."
        case errors.HfHubHTTPError() if error.response.status_code == 429:
            return (
                f"Hugging Face limits the requests for {name} (HTTP 429); "
                f"try again in {wanted_wait(error)} seconds, or {log_in} for a higher limit."
            )
        case ImportError() if "socks" in detail.lower():
            return f"Downloading {name} through a SOCKS proxy needs socksio; run `pip install socksio`."
        case httpx.InvalidURL() | ValueError() if isinstance(error, httpx.InvalidURL) or "proxy" in detail:
            return f"Cannot ask for {name}, since a URL is malformed; check HF_ENDPOINT and the proxy's."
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


def _whole_names(part: str) -> str:
    """The way out for a name that has no owner."""
    if similar := [name for name in cached_names() if part.lower() in name.lower()]:
        return f"give owner/model, as in {' or '.join(similar[:8])}, which the cache has"
    return "give owner/model, as in HuggingFaceTB/SmolLM2-135M-Instruct, or see `forerun models`"
