"""`/v1/responses`: translates a request for `Chat.prompt`, and its reply into items and events."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from kvext.errors import InputError
from kvext.scheduling.stepper import Progress, Submission
from kvext.server.blocks import Block, add_parts
from kvext.server.exchange import Event, Exchange, Json
from kvext.server.refusals import Refusal
from kvext.server.responses_body import NamedTool, ResponsesBody, as_messages
from kvext.server.service import Client, Service
from kvext.server.turns import Turns, text_part

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


class ResponseExchange(Exchange):
    """Handles one request for a response."""

    def __init__(self, service: Service, client: Client, text: bytes) -> None:
        body = ResponsesBody.parse(text)
        self._store = client.responses if body.store else None
        self._history = as_messages(body.input)
        if body.previous_response_id is not None:
            self._history[:0] = client.responses.messages(body.previous_response_id)
        if not (self._history or body.instructions):
            raise InputError("input is empty")
        # As at OpenAI, instructions hold for one response, so they are not stored with it.
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []

        schema = body.text.format.enforced(body.text.format.type)
        options = service.options(client, body, body.max_output_tokens, schema)
        prompt, options = service.chat_prompt(
            options,
            system + self._history,
            tools=[tool.as_tool() for tool in body.tools],
            tool_choice=_tool_choice(body),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        submission = Submission.of_chat(prompt, options, 1, body.stream)
        super().__init__(service.name(body.model), submission)

        self._token = secrets.token_hex(24)  # This makes the ids of the response and its items.
        self._blocks: list[Block] = []
        self._n_events = 0
        self._head: Json = _echoed(body) | {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }

    def opening(self) -> list[Event]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def events(self, progress: Progress) -> list[Event]:
        events: list[Event] = []
        for change, block, text in add_parts(self._blocks, progress.parts, self.is_complete):
            if change == "start":
                events += self._start(block)
            elif change == "delta":
                events.append(self._text_event(block, "delta", delta=text))
            else:
                events += self._stop(block)
        if self.is_complete:
            response = self._finished()
            events.append(self._event(response["status"], response=response))
        return events

    def whole(self) -> Json:
        list(add_parts(self._blocks, self.ended[0].parts, is_last=True))
        return self._finished()

    def failure(self, refusal: Refusal) -> list[Event]:
        error = refusal.for_openai()["error"]
        # Not every client raises on a failed response, but they all do on an `error` event.
        event = error | {"type": "error", "error": error, "sequence_number": self._n_events}
        self._n_events += 1
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": error["message"]}}
        return [Event("error", event), self._event("failed", response=response)]

    def _response(self, status: str) -> Json:
        empty: Json = {"error": None, "incomplete_details": None, "output": [], "usage": None}
        return self._head | empty | {"status": status}

    def _finished(self) -> Json:
        """Return the whole response, and store its conversation."""
        if self._store:
            self._store.add(self._head["id"], self._history + self._reply_messages())
        is_cut = self.ended[0].stop_reason == "length"
        usage = self.usage()
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._finished_item, self._blocks)),
            "usage": {
                "input_tokens": usage.n_prompt,
                "input_tokens_details": {"cached_tokens": usage.n_cached, "cache_write_tokens": 0},
                "output_tokens": usage.n_new,
                "output_tokens_details": {"reasoning_tokens": self.ended[0].n_reasoning_tokens},
                "total_tokens": usage.n_prompt + usage.n_new,
            },
        }

    def _reply_messages(self) -> list[dict[str, Any]]:
        turns = Turns()
        turns.add_content("assistant", [])
        for block in self._blocks:
            if block.kind == "call":
                turns.add_call(block.first.call_id, block.first.text, block.text)
            elif block.kind == "reasoning":
                turns.add_reasoning(block.text)
            else:
                turns.add_content("assistant", [text_part(block.text)])
        return turns.messages

    def _start(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "in_progress", content=[])
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_text_part(block))

    def _stop(self, block: Block) -> Iterator[Event]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.first.text, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_text_part(block))
        item = self._finished_item(block)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Event:
        if block.kind == "content":
            fields["logprobs"] = []
        kind = _TEXT_TYPES.get(block.kind, "function_call_arguments")
        return self._event(f"{kind}.{stage}", **self._place(block), **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        name = f"response.{kind}"
        self._n_events += 1
        return Event(name, {"type": name, "sequence_number": self._n_events - 1, **fields})

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        # This has only half of the token, because the whole one unlocks the stored conversation.
        return f"{_ID_PREFIXES[block.kind]}_{self._token[:24]}{block.index}"

    def _finished_item(self, block: Block) -> Json:
        is_last = self.is_complete and block is self._blocks[-1]
        is_cut = is_last and self.ended[0].stop_reason == "length"
        content = [] if block.kind == "call" else [_text_part(block)]
        return self._item(block, "incomplete" if is_cut else "completed", content)

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = {"call_id": block.first.call_id, "name": block.first.text, "arguments": block.text}
        return item | {"type": "function_call"} | call


def _text_part(block: Block) -> Json:
    part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


def _tool_choice(body: ResponsesBody) -> Any:
    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        return {"type": "function", "function": {"name": choice.name}}
    return choice


def _echoed(body: ResponsesBody) -> Json:
    """Return the request's fields that a response repeats."""
    names = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"
    form = body.text.format
    echoed_form: Json = {"type": form.type}
    if form.type == "json_schema":
        echoed_form |= {"name": form.name or "", "schema": form.definition, "strict": form.strict}
    choice = body.tool_choice
    return {name: getattr(body, name) for name in names} | {
        "previous_response_id": body.previous_response_id,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": body.store,
        "text": {"format": echoed_form},
        "tool_choice": dict(choice) if isinstance(choice, NamedTool) else choice,
        "tools": list(map(dict, body.tools)),
        "truncation": body.truncation,
    }
