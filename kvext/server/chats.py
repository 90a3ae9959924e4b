"""`/v1/chat/completions`: translates a request for `Chat.prompt`, and its replies into JSON."""

from kvext.errors import InputError
from kvext.scheduling.stepper import Progress, Submission
from kvext.search.scoring import Logprobs
from kvext.server.bodies import ChatBody, NamedTool
from kvext.server.choices import Choices, finite, token_bytes, token_text
from kvext.server.exchange import Json
from kvext.server.service import Client, Service
from kvext.text.reply_scanner import Part


class ChatCompletion(Choices):
    """Handles one request for a chat completion, from its body to the choices of its answer."""

    def __init__(self, service: Service, client: Client, text: bytes) -> None:
        body = ChatBody.parse(text)
        _check_together(body)
        service.check_count(body.n)
        options = service.options(
            client,
            body,
            body.max_completion_tokens or body.max_tokens,
            body.response_format.enforced(),
            stop=body.stop,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        choice = body.tool_choice
        prompt, options = service.chat_prompt(
            options,
            [message.model_dump() for message in body.messages],
            tools=[tool.function.as_tool() for tool in body.tools],
            tool_choice=choice.model_dump() if isinstance(choice, NamedTool) else choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
        )
        submission = Submission.of_chat(prompt, options, body.n, body.stream)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(service.name(body.model), submission, body, "chatcmpl-", kind)

        self._token_bytes = token_bytes(service.core) if body.logprobs else None
        self._messages = [_MessageDeltas() for _ in range(body.n)]

    def choice(self, progress: Progress) -> Json | None:
        """Return a reply's choice, or None if a stream has nothing new to send."""
        message = self._messages[progress.reply]
        has_ended = bool(progress.stop_reason)
        delta = message.add(progress.parts)
        scores = progress.scores[:-1] if progress.stop_reason == "eos" else progress.scores
        if not (delta or scores or has_ended):
            return None

        choice: Json = {"logprobs": None}
        if self._token_bytes:
            choice["logprobs"] = {"content": list(map(self._logprobs, scores)), "refusal": None}
        if has_ended and message.n_calls and progress.stop_reason != "length":
            choice["finish_reason"] = "tool_calls"
        if self.submission.streams:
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
    """Turns one reply's parts into the deltas of OpenAI's streamed message."""

    def __init__(self) -> None:
        self._has_started = False
        self.n_calls = 0

    def add(self, parts: list[Part]) -> Json:
        delta: Json = {} if self._has_started else {"role": "assistant", "content": ""}
        self._has_started = True
        calls: list[Json] = []
        for part in parts:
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


def _check_together(body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise InputError(f"top_logprobs is {body.top_logprobs}, which needs logprobs to be true")
    limit = body.max_completion_tokens
    if limit is not None and body.max_tokens not in (None, limit):
        raise InputError(f"max_tokens is {body.max_tokens}, but max_completion_tokens is {limit}")
    if not (body.add_generation_prompt or body.continue_final_message):
        raise InputError("add_generation_prompt is false, which needs continue_final_message")
