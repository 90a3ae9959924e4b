"""What the answers to chats and completions share: their envelope, usage and tokens' spellings."""

import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol

from kvext.core import ModelCore
from kvext.server.service import Work
from kvext.server.stepper import Progress

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Endpoint(Protocol):
    """One request to one route."""

    work: Work
    id_prefix: str
    kind: str  # the answer's "object"

    def choice(self, progress: Progress) -> Json | None:
        """None if a stream has nothing to show yet. A reply that is not streamed comes whole."""


class Answer:
    def __init__(self, endpoint: Endpoint, model: str, includes_usage: bool) -> None:
        self._endpoint, self._includes_usage = endpoint, includes_usage
        self._head = {
            "id": endpoint.id_prefix + secrets.token_hex(12),
            "object": endpoint.kind,
            "created": int(time.time()),
            "model": model,
        }
        self._ended: dict[int, Progress] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._ended) == self._endpoint.work.n_replies

    def note(self, progress: Progress) -> None:
        if progress.stop_reason:
            self._ended[progress.reply] = progress

    def whole(self) -> Json:
        choices = [self._choice(self._ended[index]) for index in sorted(self._ended)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, progress: Progress) -> list[Json]:
        self.note(progress)
        head = self._head | ({"usage": None} if self._includes_usage else {})
        chunks = [head | {"choices": [choice]}] if (choice := self._choice(progress)) else []
        if self.is_complete and self._includes_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def _choice(self, progress: Progress) -> Json | None:
        reason = "stop" if progress.stop_reason == "eos" else progress.stop_reason
        own = self._endpoint.choice(progress)
        return own and {"index": progress.reply, "finish_reason": reason} | own

    def _usage(self) -> Json:
        """A prompt counts once, and is cached as far as none of its replies had to compute it."""
        work, ended = self._endpoint.work, self._ended
        n_prompt, n_new = sum(map(len, work.prompts)), sum(p.n_tokens for p in ended.values())
        n_cached = sum(
            min(ended[first + sample].n_cached for sample in range(work.n))
            for first in range(0, work.n_replies, work.n)
        )
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_new,
            "total_tokens": n_prompt + n_new,
            "prompt_tokens_details": {"cached_tokens": n_cached},
        }


def token_bytes(model: ModelCore) -> Callable[[int], bytes]:
    """A token may be a part of a character, which only llguidance's vocabulary gives as it is."""
    vocabulary = model.guidance_vocabulary
    return lambda token: bytes(vocabulary.decode_bytes([token]))


def token_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
