"""`/v1/chat/completions`: translates a request for `Chat.prompt`, and its replies into JSON."""

from typing import Any

from kvext.checks import INT32_MAX
from kvext.errors import InputError
from kvext.options import Options
from kvext.scheduling.prompts import chat_prompt
from kvext.scheduling.stepper import Progress, Submission
from kvext.search.scoring import Logprobs
from kvext.server.answers import Json, finite, token_bytes, token_text
from kvext.server.bodies import ChatBody, NamedTool
from kvext.server.refusals import Refusal
from kvext.server.service import Service
from kvext.text.chat import ChatPrompt
from kvext.text.lengths import TextTooLongError
from kvext.text.reply_parser import ReplyParser


class ChatCompletion:
    """Handles one request for a chat completion, from its body to the choices of its answer."""

    id_prefix = "chatcmpl-"

    def __init__(self, service: Service, body: ChatBody) -> None:
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"
        service.check_count(body.n)

        options = service.options(body, INT32_MAX, **_chat_options(body))
        prompt, options = _prompt(service, body, options)
        self.submission = Submission(
            options,
            [prompt.tokens],
            body.n,
            body.stream,
            visible_special_tokens=prompt.visible_special_tokens,
        )
        self._token_bytes = token_bytes(service.core) if body.logprobs else None

        self._is_streamed = body.stream
        self._messages = [_MessageDeltas(prompt.new_parser()) for _ in range(body.n)]

    def choice(self, progress: Progress) -> Json | None:
        """Return a reply's choice, or None if a stream has nothing new to send."""
        message = self._messages[progress.reply]
        has_ended = bool(progress.stop_reason)
        delta = message.add(progress.text, has_ended)
        scores = progress.scores[:-1] if progress.stop_reason == "eos" else progress.scores
        if not (delta or scores or has_ended):
            return None

        choice: Json = {"logprobs": None}
        if self._token_bytes:
            choice["logprobs"] = {"content": list(map(self._logprobs, scores)), "refusal": None}
        if has_ended and message.n_calls and progress.stop_reason != "length":
            choice["finish_reason"] = "tool_calls"
        if self._is_streamed:
            return choice | {"delta": delta}
        return choice | {"message": _as_whole_message(delta)}

    def _logprobs(self, score: Logprobs) -> Json:
        best = [self._logprob(token, logprob) for token, logprob in score.best.items()]
        return self._logprob(score.token, score.logprob) | {"top_logprobs": best}

    def _logprob(self, token: int, logprob: float) -> Json:
        assert self._token_bytes
        spelling = self._token_bytes(token)
        return {"token": token_text(spelling), "logprob": finite(logprob), "bytes": list(spelling)}


class _MessageDeltas:
    """Turns one reply's text into the deltas of OpenAI's streamed message."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._has_started = False
        self.n_calls = 0

    def add(self, text: str, is_last: bool) -> Json:
        delta: Json = {} if self._has_started else {"role": "assistant", "content": ""}
        self._has_started = True
        calls: list[Json] = []
        for part in self._parser.add(text, is_last):
            if part.kind == "call":
                function = {"name": part.text, "arguments": ""}
                call = {"id": part.call_id, "type": "function", "function": function}
                calls.append({"index": self.n_calls, **call})
                self.n_calls += 1
            elif part.kind == "arguments":
                if not calls:  # the call began in an earlier delta
                    calls.append({"index": self.n_calls - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += part.text
            else:
                key = "content" if part.kind == "content" else "reasoning_content"
                delta[key] = delta.get(key, "") + part.text
        if calls:
            delta["tool_calls"] = calls
        return delta


def _as_whole_message(delta: Json) -> Json:
    """Return the message for a reply that is not streamed, and so has come as a single delta."""
    if "tool_calls" in delta:
        delta["content"] = delta["content"] or None
        for call in delta["tool_calls"]:
            del call["index"]
    return delta | {"refusal": None}


def _chat_options(body: ChatBody) -> dict[str, Any]:
    """Return the generation options that only a chat's body has."""
    if body.top_logprobs and not body.logprobs:
        raise InputError(f"top_logprobs is {body.top_logprobs}, which needs logprobs to be true")
    options: dict[str, Any] = {"logprobs": body.top_logprobs if body.logprobs else None}
    limit = body.max_completion_tokens
    if limit is not None:
        if body.max_tokens not in (None, limit):
            raise InputError(
                f"max_tokens is {body.max_tokens}, but max_completion_tokens is {limit}"
            )
        options["max_new_tokens"] = limit
    return options


def _prompt(service: Service, body: ChatBody, options: Options) -> tuple[ChatPrompt, Options]:
    if not service.core.chat.templates:
        raise InputError("this model has no chat template: use /v1/completions")
    messages = [message.model_dump() for message in body.messages]
    # `model_dump` would fail on a deeply nested schema, whereas `dict` copies only the top level.
    tools = [{"type": tool.type, "function": dict(tool.function)} for tool in body.tools]
    choice = body.tool_choice
    try:
        return chat_prompt(
            service.core,
            options,
            messages,
            default_system=service.default_system,
            tools=tools,
            tool_choice=choice.model_dump() if isinstance(choice, NamedTool) else choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
    except TextTooLongError as error:
        raise Refusal(400, str(error), "context_length_exceeded", "messages") from None
