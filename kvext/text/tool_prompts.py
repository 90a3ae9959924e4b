"""Puts tools, their calls and their results where a model's chat template will render them."""

import collections
import json
from typing import Any

from kvext.errors import InputError
from kvext.text.call_forms import PHI
from kvext.text.call_syntax import Call
from kvext.text.chat_format import RESULT_TAGS, ChatFormat
from kvext.text.flat_tools import flattened_for
from kvext.text.messages import Message

# This has no example of a call, because a small model copies an example's values into its own.
_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    "To call one, write <tool_call>, then a JSON object with the tool's "
    '"name" and its "arguments", then </tool_call>. '
    "Take the arguments' values from the conversation."
)


def fit_to_template(
    chat_format: ChatFormat, messages: list[Message], tools: list[dict[str, Any]]
) -> list[Message]:
    """Return the messages, with whatever the template would leave out written into them."""
    if chat_format.renders_calls and not chat_format.renders_parallel_calls:
        messages = _with_one_call_each(messages)
    messages = [_with_fitted_calls(chat_format, message) for message in messages]
    if not chat_format.renders_results:
        messages = _with_results_as_user_messages(messages)
    if not tools or chat_format.renders_tools:
        return messages
    if chat_format.call_form is PHI:
        return _with_tools_in_system_message(
            messages, flattened_for(chat_format.template.source, tools)
        )
    return _with_instructions(messages, tools)


def _with_one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, and put its result right after it.

    Llama 3's template refuses a second call in a message, and gpt-oss's drops it.
    """
    converted = []
    rest = collections.deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.get("tool_calls", ())) < 2:
            converted.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        calls = message["tool_calls"]
        for call, own_results in zip(calls, _results_of_each(calls, results), strict=True):
            converted += [message | {"tool_calls": [call]}, *own_results]
            message = {"role": "assistant", "content": ""}
    return converted


def _results_of_each(calls: list[dict[str, Any]], results: list[Message]) -> list[list[Message]]:
    """Return each call's results. They are matched by id, or by order if the ids do not tell."""
    places = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
    if len(places) < len(calls):
        places = {}
    matched: list[list[Message]] = [[] for _ in calls]
    for index, result in enumerate(results):
        by_order = min(index, len(calls) - 1)
        matched[places.get(str(result.get("tool_call_id")), by_order)].append(result)
    return matched


def _with_fitted_calls(chat_format: ChatFormat, message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    if chat_format.renders_calls_after_text if message["content"] else chat_format.renders_calls:
        if not chat_format.probes.takes_arguments_as_text:
            return message
        return message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}

    form = chat_format.call_form
    if form.read is None:
        raise InputError(
            "this model's chat template drops tool_calls that have content beside them"
        )
    calls = [Call(**call["function"]) for call in message["tool_calls"]]
    written = form.opening + form.write(calls) + form.closing
    return {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip()}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_results_as_user_messages(messages: list[Message]) -> list[Message]:
    """Give tools' results as a user's messages, for a template that has no role for them.

    Some templates insist that the user and the assistant alternate. So consecutive results, and a
    user's message that follows them, become one message.
    """
    converted: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            opening, closing = RESULT_TAGS
            message = {"role": "user", "content": f"{opening}\n{message['content']}\n{closing}"}
        if follows_result and message["role"] == "user":
            previous = converted.pop()
            message = message | {"content": f"{previous['content']}\n{message['content']}"}
        converted.append(message)
        follows_result = is_result
    return converted


def _with_tools_in_system_message(
    messages: list[Message], tools: list[dict[str, Any]]
) -> list[Message]:
    """Put the tools where Phi-4-mini's template reads them: as JSON text in a system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    system, *rest = messages
    return [system | {"tools": json.dumps(tools, ensure_ascii=False)}, *rest]


def _with_instructions(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Describe the tools in the first message, since some templates take no system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    first, *rest = messages
    # Without this line, a small model overlooks the question behind the instructions.
    label = "The user's message:\n" if first["role"] == "user" else ""
    content = f"{_INSTRUCTIONS.format(tools=listed)}\n\n{label}{first['content']}"
    return [first | {"content": content}, *rest]
