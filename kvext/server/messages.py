"""`/v1/messages`: translates Anthropic's request for `Chat.prompt`, and its reply into blocks."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from kvext.options import Options
from kvext.scheduling.stepper import Progress, Submission
from kvext.server.blocks import Block, Change, add_parts
from kvext.server.exchange import Event, Exchange, Json
from kvext.server.messages_body import CountBody, MessagesBody
from kvext.server.refusals import Refusal
from kvext.server.service import Client, Service
from kvext.text.chat import ChatPrompt
from kvext.text.guided_schemas import for_guidance

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Anthropic signs its reasoning, and clients drop a block with no signature. Ours is never checked.
_SIGNATURE = "kvext"


class MessageExchange(Exchange):
    """Handles one request for a message."""

    ping = Event("ping", {"type": "ping"})

    def __init__(self, service: Service, client: Client, text: bytes) -> None:
        body = MessagesBody.parse(text)
        prompt, options = _prompt(service, client, body, body.max_tokens, body.stop_sequences)
        submission = Submission.of_chat(prompt, options, 1, body.stream)
        super().__init__(service.name(body.model), submission)

        self._id = f"msg_{secrets.token_hex(12)}"
        # Some models always reason. A client that did not ask for that expects the text first.
        self._shows_reasoning = body.thinking.type != "disabled"
        self._shows_reasoning &= body.thinking.display != "omitted"
        self._blocks: list[Block] = []

    def opening(self) -> list[Event]:
        return [_event("message_start", message=self._message([]))]

    def events(self, progress: Progress) -> list[Event]:
        events = []
        for change, block, text in self._add(progress):
            if change == "start":
                content = _content(block, "")
                events.append(
                    _event("content_block_start", index=block.index, content_block=content)
                )
            elif change == "delta":
                kind, key = _DELTAS[block.kind]
                events.append(_delta(block, {"type": kind, key: text}))
            else:
                if block.kind == "reasoning":
                    events.append(
                        _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
                    )
                events.append(_event("content_block_stop", index=block.index))
        if self.is_complete:
            events.append(_event("message_delta", delta=self._ending(), usage=self._usage()))
            events.append(_event("message_stop"))
        return events

    def whole(self) -> Json:
        list(self._add(self.ended[0]))
        content = [_content(block, block.text) for block in self._blocks]
        return self._message(content) | self._ending()

    def failure(self, refusal: Refusal) -> list[Event]:
        return [Event("error", refusal.for_anthropic())]

    def _add(self, progress: Progress) -> Iterator[Change]:
        parts = [
            part for part in progress.parts if self._shows_reasoning or part.kind != "reasoning"
        ]
        return add_parts(self._blocks, parts, self.is_complete)

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        last = self.ended[0]
        if last.stop_reason == "length":
            is_at_limit = last.n_tokens >= self.submission.options.max_new_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason == "stop" else "end_turn"
        stop_string = last.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        """Count the tokens. Unlike OpenAI, Anthropic leaves the cached ones out of the input."""
        usage = self.usage()
        return {
            "input_tokens": usage.n_prompt - usage.n_cached,
            "cache_read_input_tokens": usage.n_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.n_new,
        }


def count_tokens(service: Service, client: Client, text: bytes) -> Json:
    prompt, _ = _prompt(service, client, CountBody.parse(text), None, [])
    return {"input_tokens": len(prompt.tokens)}


def _prompt(
    service: Service, client: Client, body: CountBody, limit: int | None, stop: list[str]
) -> tuple[ChatPrompt, Options]:
    form = body.output_config.format
    schema = for_guidance("the format's schema", form.definition, is_strict=False) if form else None
    messages = body.as_messages()
    last = messages[-1]
    return service.chat_prompt(
        service.options(client, body, limit, schema, stop=stop),
        messages,
        tools=[tool.as_tool() for tool in body.tools],
        tool_choice=body.tool_choice.for_openai(),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body),
        is_effort_a_hint=True,
        chat_template_kwargs=body.chat_template_kwargs,
        continue_final_message=last["role"] == "assistant",
    )


def _effort(body: CountBody) -> str:
    """Return the reasoning effort. A template has no budget, so that only picks a level."""
    budget = body.thinking.budget_tokens
    if body.thinking.type == "disabled":
        return "none"
    if body.output_config.effort or budget is None:
        return body.output_config.effort or "medium"
    if budget < 4096:
        return "low"
    return "medium" if budget < 16384 else "high"


def _content(block: Block, text: str) -> Json:
    """Return the block as Anthropic writes it, with that much of its text."""
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    try:
        arguments = json.loads(text)
    except ValueError:  # The call has only begun, or max_tokens has cut it short.
        arguments = {}
    call = block.first
    return {"type": "tool_use", "id": call.call_id, "name": call.text, "input": arguments}


def _delta(block: Block, delta: Json) -> Event:
    return _event("content_block_delta", index=block.index, delta=delta)


def _event(kind: str, **fields: Any) -> Event:
    return Event(kind, {"type": kind, **fields})
