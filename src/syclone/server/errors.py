"""Protocol-neutral errors with an HTTP status. Each protocol serializes them in its own format."""

import logging

from syclone.errors import ContextLengthError, DeviceError, Error

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger(__name__)


class APIError(Error):
    """`code` is a machine-readable cause, and `param` names the offending request field."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(status, message, code, param)  # Pickling restores it from `args`.
        self.status, self.message, self.code, self.param = status, message, code, param

    def __str__(self) -> str:
        return self.message

    @property
    def headers(self) -> dict[str, str] | None:
        return _HEADERS_BY_STATUS.get(self.status)

    @staticmethod
    def from_exception(error: Exception) -> "APIError":
        """Classify `error`. An unexpected one is logged, and its details are not disclosed."""
        if isinstance(error, APIError):
            return error
        if isinstance(error, DeviceError):
            return APIError(503, str(error), "device_error")
        if isinstance(error, ContextLengthError):
            # Agents detect this code and then shorten their conversation.
            return APIError(400, str(error), "context_length_exceeded")
        if isinstance(error, Error):
            return APIError(400, str(error))
        _log.error("a request failed", exc_info=error)
        return APIError(500, "internal server error; see the server log")


def create_not_loaded_error() -> APIError:
    return APIError(409, "no model is loaded", "model_not_loaded")


def create_already_loaded_error() -> APIError:
    return APIError(409, "a model is already loaded", "model_loaded")
