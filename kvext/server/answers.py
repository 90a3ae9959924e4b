"""The parts that all routes' answers share: the envelope, the usage, and the text of tokens."""

import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol

from kvext.core import ModelCore
from kvext.scheduling.stepper import Progress, Submission

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Endpoint(Protocol):
    """Handles one request to one route."""

    submission: Submission
    id_prefix: str
    kind: str  # the answer's "object"

    def choice(self, progress: Progress) -> Json | None:
        """Return a reply's choice, or None if a stream has nothing new to send.

        A reply that is not streamed comes whole, in one call.
        """


class Answer:
    """Wraps the choices of one request in OpenAI's JSON, whole or as a stream of chunks."""

    def __init__(self, endpoint: Endpoint, model: str, includes_usage: bool) -> None:
        self._endpoint = endpoint
        self._includes_usage = includes_usage
        self._head = {
            "id": endpoint.id_prefix + secrets.token_hex(12),
            "object": endpoint.kind,
            "created": int(time.time()),
            "model": model,
        }
        self._ended: dict[int, Progress] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._ended) == self._endpoint.submission.n_replies

    def note(self, progress: Progress) -> None:
        if progress.stop_reason:
            self._ended[progress.reply] = progress

    def whole(self) -> Json:
        choices = [self._choice(self._ended[index]) for index in sorted(self._ended)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, progress: Progress) -> list[Json]:
        self.note(progress)
        head = self._head | ({"usage": None} if self._includes_usage else {})
        choice = self._choice(progress)
        chunks = [head | {"choices": [choice]}] if choice else []
        if self.is_complete and self._includes_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def _choice(self, progress: Progress) -> Json | None:
        reason = "stop" if progress.stop_reason == "eos" else progress.stop_reason
        own = self._endpoint.choice(progress)
        return own and {"index": progress.reply, "finish_reason": reason} | own

    def _usage(self) -> Json:
        """Count the tokens.

        A prompt counts once, however many replies it has. One of its tokens counts as cached only
        if none of those replies had to compute it.
        """
        submission = self._endpoint.submission
        n_prompt = sum(map(len, submission.prompts))
        n_new = sum(progress.n_tokens for progress in self._ended.values())
        n_cached = sum(
            min(self._ended[first + sample].n_cached for sample in range(submission.n))
            for first in range(0, submission.n_replies, submission.n)
        )
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_new,
            "total_tokens": n_prompt + n_new,
            "prompt_tokens_details": {"cached_tokens": n_cached},
        }


def token_bytes(core: ModelCore) -> Callable[[int], bytes]:
    """Return a function from a token to its bytes.

    A token may hold only a part of a character. A codec would decode that to U+FFFD, so this
    uses llguidance's vocabulary, which gives the raw bytes.
    """
    vocabulary = core.guidance_vocabulary
    return lambda token: bytes(vocabulary.decode_bytes([token]))


def token_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
