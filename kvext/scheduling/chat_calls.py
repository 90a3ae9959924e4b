"""Translates one call of `Model.chat` into a submission, and its progress into a reply."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kvext.arguments import BATCH_OPTIONS, batch_options
from kvext.checks import INT32_MAX, checked_type
from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.scheduling.prompts import CHAT_ARGUMENTS, chat_prompt
from kvext.scheduling.stepper import Progress, Submission
from kvext.text.guided_schemas import for_guidance
from kvext.text.messages import Message
from kvext.text.reply_parser import ParsedReply, ToolCall


class ChatRequest(NamedTuple):
    """Holds the arguments of `Model.chat`, which have not been checked yet."""

    messages: Any
    tools: Any
    tool_choice: Any
    schema: Any
    max_new_tokens: Any
    stop: Any
    adapter: Any
    options: dict[str, Any]

    def copied(self) -> "ChatRequest":
        """Return a request that later changes to the caller's lists and dicts do not reach."""
        try:
            return ChatRequest(*map(_with_new_containers, self))
        except RecursionError:
            raise InputError("messages, tools or options are nested too deeply") from None


def _with_new_containers(value: Any) -> Any:
    """Copy lists, tuples and dicts at any depth. Share other objects, such as a draft model."""
    if isinstance(value, dict):
        return {key: _with_new_containers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_with_new_containers(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


@dataclass(frozen=True)
class ChatReply:
    """Holds the model's reply to a conversation."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]
    stop_reason: str | None  # "eos", "length" or "stop"; None if a stream has not come to its end
    cached_tokens: int  # how many of the prompt's tokens did not have to be computed

    @property
    def message(self) -> Message:
        """The reply in OpenAI's form, to append to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_json() for call in self.tool_calls]
        return message


class ChatCall:
    """Checks and encodes one call, and then collects its reply."""

    def __init__(self, core: ModelCore, request: ChatRequest, streams: bool) -> None:
        options = batch_options(core, _generation_arguments(request))
        messages = as_messages(request.messages)
        prompt, options = chat_prompt(core, options, messages, **_prompt_arguments(request))
        self.submission = Submission.of_chat(prompt, options, 1, streams)
        self._parsed = ParsedReply([])
        self._tokens: list[int] = []
        self._n_cached = 0
        self.stop_reason: str | None = None

    def add(self, event: Progress | Exception) -> str:
        """Return the content that the progress adds, or raise the error."""
        if isinstance(event, Exception):
            raise event
        self._tokens += event.tokens
        self._n_cached = event.n_cached
        self.stop_reason = event.stop_reason
        self._parsed.parts.extend(event.parts)
        return ParsedReply(event.parts).content

    def reply(self) -> ChatReply:
        """Return the reply as far as it has come."""
        return ChatReply(
            self._parsed.content,
            self._parsed.reasoning,
            self._parsed.tool_calls,
            list(self._tokens),
            self.stop_reason,
            self._n_cached,
        )


def as_messages(given: Any) -> Any:
    """Return the messages that were given. A string stands for one message from the user."""
    checked_type("messages", given, str | list | tuple, "a string or a list of messages")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _prompt_arguments(request: ChatRequest) -> dict[str, Any]:
    """Return the arguments for `Chat.prompt`."""
    given = {name: value for name, value in request.options.items() if name in CHAT_ARGUMENTS}
    return given | {"tools": request.tools, "tool_choice": request.tool_choice}


def _generation_arguments(request: ChatRequest) -> dict[str, Any]:
    """Return the same request in the keyword arguments of `generate_many`."""
    given = {name: value for name, value in request.options.items() if name not in CHAT_ARGUMENTS}
    for name in *BATCH_OPTIONS, "logprobs":
        if name in given:
            raise InputError(f"a chat cannot set {name}: use generate_many for that")
    if request.schema is not None:
        if given.get("guidance") is not None:
            raise InputError("give either schema or guidance")
        schema = for_guidance("schema", _json_schema(request.schema), is_strict=False)
        given["guidance"] = "json_schema", schema
    limit = INT32_MAX if request.max_new_tokens is None else request.max_new_tokens
    return given | {"max_new_tokens": limit, "stop": request.stop, "adapter": request.adapter}


def _json_schema(given: Any) -> dict[str, Any]:
    is_pydantic = isinstance(given, type) and hasattr(given, "model_json_schema")
    schema: dict[str, Any] = given.model_json_schema() if is_pydantic else given
    checked_type("schema", schema, dict, "a dict or a pydantic class")
    return schema
