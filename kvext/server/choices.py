"""What completions and chat completions share: a list of choices, and the text of tokens."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable

from kvext.core import ModelCore
from kvext.scheduling.stepper import Progress, Submission
from kvext.server.bodies import ChoicesBody
from kvext.server.exchange import Event, Exchange, Json
from kvext.server.refusals import Refusal

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_DONE = Event(None, "[DONE]")


class Choices(Exchange):
    """Wraps a choice for each reply in OpenAI's JSON, whole or as a stream of chunks."""

    def __init__(
        self, model: str, submission: Submission, body: ChoicesBody, id_prefix: str, kind: str
    ) -> None:
        super().__init__(model, submission)
        self._includes_usage = body.stream_options.include_usage
        self._head = {
            "id": id_prefix + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def choice(self, progress: Progress) -> Json | None:
        """Return a reply's choice, or None if a stream has nothing new to send.

        A reply that is not streamed comes whole, in one call.
        """

    def whole(self) -> Json:
        choices = [self._choice(self.ended[index]) for index in sorted(self.ended)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, progress: Progress) -> list[Event]:
        head = self._head | ({"usage": None} if self._includes_usage else {})
        choice = self._choice(progress)
        events = [Event(None, head | {"choices": [choice]})] if choice else []
        if not self.is_complete:
            return events
        if self._includes_usage:
            events.append(Event(None, head | {"choices": [], "usage": self._usage()}))
        return [*events, _DONE]

    def failure(self, refusal: Refusal) -> list[Event]:
        return [Event(None, refusal.for_openai()), _DONE]

    def _choice(self, progress: Progress) -> Json | None:
        reason = "stop" if progress.stop_reason == "eos" else progress.stop_reason
        own = self.choice(progress)
        return own and {"index": progress.reply, "finish_reason": reason} | own

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.n_prompt,
            "completion_tokens": usage.n_new,
            "total_tokens": usage.n_prompt + usage.n_new,
            "prompt_tokens_details": {"cached_tokens": usage.n_cached},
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
