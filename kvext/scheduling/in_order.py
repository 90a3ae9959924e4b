"""The one loop behind `generate_many`, batch files and Ray: prompts in, results out in order."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvext.arguments import BATCH_OPTIONS, with_arguments
from kvext.checks import checked_type
from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.options import Options
from kvext.scheduling.prompts import (
    CHAT_ARGUMENTS,
    chat_prompt,
    ids_of,
    new_job,
)
from kvext.scheduling.scheduler import Scheduler
from kvext.search.job import Job
from kvext.text.messages import Message
from kvext.text.reply_parser import ParsedReply, ToolCall

_BACKLOG = 16  # results that may wait behind a slow one, for each place in the batch


@dataclass(frozen=True)
class Result:
    """Holds what was generated for one prompt."""

    tokens: list[int]  # the new ones
    text: str | None  # None if the model has no tokenizer
    stop_reason: str  # "eos", "length" or "stop"
    logprobs: list[float] | None = None  # of each new token, from the raw logits
    top_logprobs: list[dict[int, float]] | None = None  # of the best ids in its place, best first
    reasoning: str = ""  # what a reply to messages thought before its text
    tool_calls: list[ToolCall] = field(default_factory=list)


def renamed_apart(fields: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """Return a record's fields, with a prefix on each name that one of `ours` would clash with."""
    renamed: dict[str, Any] = {}
    for name, value in fields.items():
        if name in ours:
            while name in ours or name in fields or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def results_in_order(
    core: ModelCore,
    options: Options,
    prompts: Iterable[tuple[int, Any]],
    default_system: Sequence[Message] = (),
    on_step: Callable[[int], None] = lambda n_jobs: None,
    stops_at_error: bool = False,
) -> Generator[Result | Exception, None, None]:
    """Yield a result for each index and prompt, in order.

    A bad prompt yields its error instead, and so does an InputError that stands for a prompt.
    An error that reading the prompts raises is raised after the results before it.
    """
    read_errors: list[Exception] = []

    def read() -> Iterator[Job | Exception]:
        try:
            for index, prompt in prompts:
                entry = _job_or_error(core, options, prompt, index, default_system)
                yield entry
                if stops_at_error and isinstance(entry, Exception):
                    return
        except Exception as error:
            read_errors.append(error)

    scheduler = Scheduler(core.runtime, options.batch_size, options.chunk_size, streams=False)
    unread = read()
    due: deque[Job | Exception] = deque()
    unfinished: set[Job] = set()
    try:
        while True:
            while scheduler.has_room and len(due) < _BACKLOG * options.batch_size:
                entry = next(unread, None)
                if entry is None:
                    break
                due.append(entry)
                if isinstance(entry, Job):
                    unfinished.add(entry)
                    scheduler.add([entry])
            if not due:
                break
            if unfinished:
                outcomes = scheduler.step()
                ended = [job for job, _, has_ended in outcomes if has_ended]
                scheduler.release(ended)
                unfinished.difference_update(ended)
                on_step(len(outcomes))
            while due and (isinstance(due[0], Exception) or due[0] not in unfinished):
                entry = due.popleft()
                yield entry if isinstance(entry, Exception) else _result(entry)
    finally:
        scheduler.release(list(unfinished))
    if read_errors:
        raise read_errors[0]


def _job_or_error(
    core: ModelCore, options: Options, prompt: Any, index: int, system: Sequence[Message]
) -> Job | Exception:
    if isinstance(prompt, InputError):
        return prompt
    try:
        return _job(core, options, prompt, index, system)
    except (InputError, TypeError) as error:
        return type(error)(*error.args)  # The traceback is left behind: it would hold the model.


def _job(
    core: ModelCore, options: Options, prompt: Any, index: int, system: Sequence[Message]
) -> Job:
    """Make the job for a text, for ids, or for a dict of a prompt and its own options."""
    own = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    for name in own:
        checked_type("each key of a prompt", name, str, "a string")
        if name in BATCH_OPTIONS:
            raise InputError(f"{name} is one for the whole batch, so a prompt cannot set it")
    text = own.pop("prompt", None)
    messages = own.pop("messages", None)
    if isinstance(prompt, Mapping) and (text is None) == (messages is None):
        raise InputError('it must hold either "prompt" or "messages"')
    chat_arguments = {name: own.pop(name) for name in CHAT_ARGUMENTS if name in own}
    chat_arguments = {name: value for name, value in chat_arguments.items() if value is not None}
    if chat_arguments and messages is None:
        raise InputError(f'{min(chat_arguments)} applies only to "messages", not to a "prompt"')
    if own:
        options = with_arguments(core, options, own)
    if "random_seed" in own:
        index = 0  # Its own seed gives the tokens of a generator with that seed.
    if messages is None:
        return new_job(core, options, ids_of(core, "the prompt", text), index)
    if not core.chat.templates:
        raise InputError('this model has no chat template: give a "prompt"')
    chat, options = chat_prompt(core, options, messages, default_system=system, **chat_arguments)
    return new_job(core, options, chat.tokens, index, chat, images=chat.images)


def _result(job: Job) -> Result | Exception:
    if job.error:
        return job.error
    assert job.reply
    parsed = ParsedReply(job.reply.parts)
    logprobs = top_logprobs = None
    if job.options.n_logprobs is not None:
        found = job.logprobs[: len(job.reply.tokens)]
        logprobs = [each.logprob for each in found]
        top_logprobs = [each.best for each in found]
    return Result(
        job.reply.tokens,
        parsed.content if job.core.texts.has_codec else None,
        job.stop_reason or "",
        logprobs,
        top_logprobs,
        parsed.reasoning,
        parsed.tool_calls,
    )
