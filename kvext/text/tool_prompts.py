"""Puts tools, their calls and their results where a model's chat template will render them."""

import json
from typing import Any

from kvext.text.call_forms import PHI, Call, CallForm
from kvext.text.chat_format import ChatFormat
from kvext.text.flat_tools import flattened_for
from kvext.text.messages import Message

_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    "To call one, write its name and arguments as JSON, in this form:\n"
    '<tool_call>\n{{"name": "the_name", "arguments": {{"an_argument": "its value"}}}}\n</tool_call>'
)


def fit_to_template(
    chat_format: ChatFormat, messages: list[Message], tools: list[dict[str, Any]]
) -> list[Message]:
    """Return the messages, with whatever the template would leave out written into them."""
    if not chat_format.renders_calls:
        messages = [_with_calls_as_text(message, chat_format.call_form) for message in messages]
    if not chat_format.has_own_call_form:
        messages = _with_results_as_user_messages(messages)
    if not tools or chat_format.renders_tools:
        return messages
    if chat_format.call_form is PHI:
        return _with_tools_in_system_message(
            messages, flattened_for(chat_format.template.source, tools)
        )
    return _with_instructions(messages, tools)


def _with_calls_as_text(message: Message, form: CallForm) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [Call(**call["function"]) for call in message["tool_calls"]]
    written = form.opening + form.write(calls) + form.closing
    return {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip()}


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
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": content}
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
    content = f"{_INSTRUCTIONS.format(tools=listed)}\n\n{first['content']}"
    return [first | {"content": content}, *rest]
