"""Errors, with OpenAI's shape and status."""

from typing import Any

from kvext.errors import CacheFullError, InputError
from kvext.text.lengths import TextTooLongError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """Carries an error to the client, with its HTTP status and OpenAI's `code` and `param`."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, CacheFullError | TextTooLongError):
            return cls(400, str(error), "context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, f"the server failed with {type(error).__name__}: see its log")

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        # The message may quote a lone surrogate, which UTF-8 cannot hold.
        message = str(self).encode(errors="backslashreplace").decode()
        kind = _TYPES.get(self.status, usual)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
