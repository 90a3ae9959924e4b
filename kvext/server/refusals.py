"""Errors, with their HTTP status, in OpenAI's shape and in Anthropic's."""

from typing import Any

from kvext.errors import CacheFullError, InputError
from kvext.text.lengths import TextTooLongError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}
# LangChain and LiteLLM raise their own overflow errors if they find one of these two phrases.
_OVERFLOW = "prompt is too long, or exceeds the available context size"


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
            return cls(400, f"{_OVERFLOW}: {error}", "context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, f"the server failed with {type(error).__name__}: see its log")

    def for_openai(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        error = {"message": self._message(), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": self._message()}}

    def _message(self) -> str:
        # It may quote a lone surrogate, which a client could not print.
        return str(self).encode(errors="backslashreplace").decode()
