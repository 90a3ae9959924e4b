"""`/v1/chat/completions`"""

import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from kvext.checks import INT32_MAX
from kvext.errors import InputError
from kvext.scheduling.logprobs import Scored
from kvext.scheduling.prompts import Terms
from kvext.server.answers import Json, finite, token_bytes, token_text
from kvext.server.bodies import ChatBody, Message
from kvext.server.refusals import Refusal
from kvext.server.service import Service, Work, checked_prompt
from kvext.server.stepper import Progress
from kvext.server.toolbox import Toolbox
from kvext.settings import parse_object
from kvext.text import reply_parts
from kvext.text.call_forms import HARMONY, TAGGED, call_form, thought_marks
from kvext.text.lengths import check_characters
from kvext.text.reply_parts import Part, Splitter, Waiting

_FINAL_CHANNEL = "<|channel|>final<|message|>"


class ChatCompletion:
    id_prefix = "chatcmpl-"

    def __init__(self, service: Service, body: ChatBody) -> None:
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"
        service.check_count(body.n)
        toolbox = Toolbox(body)
        terms = service.terms(body, INT32_MAX, **_own_options(body, toolbox))
        terms = _held_to_a_call(terms, toolbox) if toolbox.is_forced else terms
        prompt, spelt, reader = _prompt(terms, body, toolbox)
        self.work = Work(
            replace(terms, spelt=spelt), [checked_prompt(terms, prompt)], body.n, body.stream
        )
        self._bytes = token_bytes(terms.model) if body.logprobs else None
        most_calls = INT32_MAX if body.parallel_tool_calls else 1
        self._messages = [_Message(Splitter(reader), most_calls) for _ in range(body.n)]

    def choice(self, progress: Progress) -> Json | None:
        message, has_ended = self._messages[progress.reply], bool(progress.stop_reason)
        delta = message.delta(progress.text, has_ended)
        scores = progress.scores[:-1] if progress.stop_reason == "eos" else progress.scores
        if not (delta or scores or has_ended):
            return None
        choice: Json = {"logprobs": None}
        if self._bytes:
            choice["logprobs"] = {"content": list(map(self._logprob, scores)), "refusal": None}
        if has_ended and message.n_calls and progress.stop_reason != "length":
            choice["finish_reason"] = "tool_calls"
        if self.work.streams:
            return choice | {"delta": delta}
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = delta.get("content") or (None if message.n_calls else "")
        return choice | {"message": delta | {"content": content, "refusal": None}}

    def _logprob(self, score: Scored) -> Json:
        def entry(token: int, logprob: float) -> Json:
            assert self._bytes
            spelling = self._bytes(token)
            return {"token": token_text(spelling), "logprob": finite(logprob), "bytes": [*spelling]}

        best = [entry(*pair) for pair in score.best.items()]
        return entry(score.token, score.logprob) | {"top_logprobs": best}


class _Message:
    """One reply's text, as the fields of a message."""

    def __init__(self, splitter: Splitter, most_calls: int) -> None:
        self._splitter, self._most_calls = splitter, most_calls
        self._opening: Json = {"role": "assistant", "content": ""}
        self.n_calls = 0

    def delta(self, text: str, is_last: bool) -> Json:
        delta, self._opening = self._opening, {}
        for part in self._splitter.add(text, is_last):
            self.n_calls += part.kind == "call"
            if part.kind in ("content", "reasoning"):
                key = "content" if part.kind == "content" else "reasoning_content"
                delta[key] = delta.get(key, "") + part.text
            elif self.n_calls <= self._most_calls:
                self._add_to_calls(delta.setdefault("tool_calls", []), part)
        return delta

    def _add_to_calls(self, calls: list[Json], part: Part) -> None:
        if part.kind == "call":
            # Mistral's templates take back only ids of nine letters and digits.
            own = {"id": secrets.token_hex(5)[:9], "type": "function"}
            function = {"name": part.text, "arguments": ""}
            calls.append({"index": self.n_calls - 1, **own, "function": function})
        elif calls:
            calls[-1]["function"]["arguments"] += part.text
        else:
            calls.append({"index": self.n_calls - 1, "function": {"arguments": part.text}})


def _own_options(body: ChatBody, toolbox: Toolbox) -> dict[str, Any]:
    if body.top_logprobs and not body.logprobs:
        raise InputError(f"top_logprobs is {body.top_logprobs}, which needs logprobs to be true")
    options: dict[str, Any] = {"logprobs": body.top_logprobs if body.logprobs else None}
    if limit := body.max_completion_tokens:
        if body.max_tokens not in (None, limit):
            raise InputError(
                f"max_tokens is {body.max_tokens}, but max_completion_tokens is {limit}"
            )
        options["max_new_tokens"] = limit
    if not toolbox.is_forced and toolbox.schemas and body.response_format.type != "text":
        raise InputError(
            "response_format would rule out every tool call: set tool_choice, or leave out one"
        )
    return options


def _held_to_a_call(terms: Terms, toolbox: Toolbox) -> Terms:
    """There is then no content, for a format or a stop string to apply to."""
    try:
        return terms.updated({"guidance": ("lark_grammar", toolbox.grammar()), "stop": ()})
    except InputError as error:
        cause = str(error).partition("\n")[0].removeprefix("the lark_grammar is not valid: ")
        raise InputError(f"the parameters in tools are not valid: {cause}") from None


def _conversation(terms: Terms, body: ChatBody) -> list[dict[str, Any]]:
    """Most templates take one system message, at the start, and drop any other without a word."""
    messages = [_for_template(index, message) for index, message in enumerate(body.messages)]
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(first) :]
    if any(m["role"] == "system" for m in rest) and not terms.model.chat.shows_later_system:
        raise InputError("this model's chat template takes system messages only at the start")
    if not first:
        return [*terms.system, *rest]
    return [first[0] | {"content": "\n\n".join(message["content"] for message in first)}, *rest]


def _prompt(
    terms: Terms, body: ChatBody, toolbox: Toolbox
) -> tuple[list[int], frozenset[str], Callable[[Splitter], Waiting[None]]]:
    """Its ids; the special tokens that the reply's reader must see; and that reader."""
    chat, codec = terms.model.chat, terms.model.codec
    if not chat.templates:
        raise InputError("this model has no chat template: use /v1/completions")
    template, is_guided = chat.template(bool(toolbox.definitions)), bool(terms.setup.grammar)
    form, thought = call_form(template) or TAGGED, thought_marks(template)
    messages = _conversation(terms, body)
    try:
        size = len(json.dumps([messages, toolbox.definitions], ensure_ascii=False))
        check_characters("the conversation", size, terms.setup.options.max_length)
    except InputError as error:
        raise Refusal(400, str(error), "context_length_exceeded", "messages") from None
    encode = partial(
        chat.encode, messages, toolbox.definitions, _variables(body, template, is_guided)
    )
    prompt = encode()
    is_thinking = codec.decode(prompt[-16:], skip_special=False).rstrip().endswith(thought[0])
    if is_guided:  # a grammar holds from the first token, so the prompt must lead up to it
        lead = f"{thought[1]}\n\n" * is_thinking + form.lead * toolbox.is_forced
        lead = _FINAL_CHANNEL if form is HARMONY else lead
        reader = reply_parts.forced_call if toolbox.is_forced else reply_parts.plain
        return encode(lead=lead) if lead else prompt, frozenset(), reader
    reads_calls, find_calls = bool(toolbox.schemas), partial(toolbox.calls, form)
    marks = [
        *thought,
        *(form.opening, form.closing, *form.inner_marks) * (reads_calls or form is HARMONY),
    ]
    spelt = frozenset(name for name in codec.special if any(m.startswith(name) for m in marks))
    if form is HARMONY:
        return prompt, spelt, partial(reply_parts.harmony, find_calls=find_calls)
    own = form if reads_calls else None
    space = " " * codec.decode(codec.encode("a"), True).startswith(" ")  # SentencePiece adds one
    return (
        prompt,
        spelt,
        lambda text: reply_parts.marked(text, thought, is_thinking, space, own, find_calls),
    )


def _variables(body: ChatBody, template: str, is_guided: bool) -> dict[str, Any]:
    variables: dict[str, Any] = {"enable_thinking": False} if is_guided else {}
    for name, is_on in body.chat_template_kwargs.items():
        if name in ("messages", "tools", "add_generation_prompt") or (
            is_on and name not in template
        ):
            raise InputError(f"chat_template_kwargs holds {name!r:.60}, which cannot be set here")
    wants_reasoning = body.reasoning_effort not in (None, "none")
    if is_guided and (wants_reasoning or body.chat_template_kwargs.get("enable_thinking")):
        raise InputError("a reply that response_format or tool_choice holds can have no reasoning")
    if effort := body.reasoning_effort:
        if "reasoning_effort" in template and effort != "none":
            variables["reasoning_effort"] = effort
        elif "enable_thinking" in template:
            variables["enable_thinking"] = effort != "none"
        else:
            raise InputError(
                f"reasoning_effort is {effort!r}, but the chat template cannot set that"
            )
    return variables | body.chat_template_kwargs


def _for_template(index: int, message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise InputError(f"messages.{index}.content is missing")
    if message.tool_calls and message.role != "assistant":
        raise InputError(f"messages.{index} has tool_calls, but only an assistant's message can")
    own = message.model_dump(
        include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
    )
    own["role"] = "system" if message.role == "developer" else message.role
    own["content"] = "".join(part.text for part in message.content or ())
    if message.reasoning_content and not own["content"]:
        own["thinking"] = message.reasoning_content  # gpt-oss's name, and it refuses to have both
    for call in message.tool_calls:
        name, text = call.function.name, call.function.arguments.strip() or "{}"
        arguments = parse_object(text, f"in messages.{index}, the arguments text of {name}")
        function = {"name": name, "arguments": arguments}
        own.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return own
