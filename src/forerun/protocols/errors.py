"""Errors in OpenAI's form."""

import logging

from forerun.errors import ContextError, EngineError, ForerunError
from forerun.protocols.bodies import Json


class HttpError(ForerunError):
    """One whose status is not 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_response(error: BaseException) -> tuple[int, Json]:
    status, code, message = 400, None, str(error)
    if isinstance(error, HttpError):
        status, code = error.status, error.code
    elif isinstance(error, ContextError):
        code = "context_length_exceeded"
    elif isinstance(error, EngineError):
        status = 500
    elif not isinstance(error, ForerunError):
        logging.getLogger("forerun").error("A request failed.", exc_info=error)
        status, message = 500, f"Forerun failed with a {type(error).__name__}; its log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
