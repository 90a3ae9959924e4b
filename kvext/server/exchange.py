"""What a route must supply for the server to run a request and answer it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from kvext.scheduling.stepper import Progress, Submission
from kvext.server.refusals import Refusal

Json = dict[str, Any]


class Event(NamedTuple):
    """One server-sent event. Data that is a string is sent as it is, and not as JSON."""

    name: str | None
    data: Json | str


class Usage(NamedTuple):
    """The numbers of a request's tokens."""

    n_prompt: int
    n_cached: int  # of the prompt's
    n_new: int


class Exchange(ABC):
    """Translates one request into a submission, and the submission's progress into the answer.

    A stream is `opening`, and then `events` for each progress. Any other answer is `whole`.
    """

    ping: ClassVar[Event | None] = None  # what keeps a silent stream open; by default a comment

    def __init__(self, model: str, submission: Submission) -> None:
        self.model = model
        self.submission = submission
        self.ended: dict[int, Progress] = {}  # the last progress of each reply that has ended

    @property
    def is_complete(self) -> bool:
        return len(self.ended) == self.submission.n_replies

    def note(self, progress: Progress) -> None:
        """Record a progress. This must be done before `events` gets it."""
        if progress.stop_reason:
            self.ended[progress.reply] = progress

    def usage(self) -> Usage:
        """Count the tokens of the prompts, and of the replies that have ended.

        A prompt counts once, however many replies it has. One of its tokens counts as cached only
        if none of those replies had to compute it.
        """
        n_cached: dict[int, int] = {}  # by prompt
        for index, progress in self.ended.items():
            prompt = index // self.submission.n
            n_cached[prompt] = min(n_cached.get(prompt, progress.n_cached), progress.n_cached)
        n_new = sum(progress.n_tokens for progress in self.ended.values())
        return Usage(sum(map(len, self.submission.prompts)), sum(n_cached.values()), n_new)

    def opening(self) -> list[Event]:
        """Return the events that a stream sends before its first token."""
        return []

    @abstractmethod
    def events(self, progress: Progress) -> list[Event]:
        """Return the events for what is new in a reply."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> list[Event]:
        """Return the events that end a stream with an error."""

    @abstractmethod
    def whole(self) -> Json:
        """Return the answer, once all replies have ended."""
