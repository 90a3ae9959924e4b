"""Puts tools, their calls and their results where a model's chat template will show them."""

import json
from typing import Any

from kvext.text.call_forms import PHI, TAGGED, Call, CallForm, call_form
from kvext.text.tools import as_template_takes

Objects = list[dict[str, Any]]

_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    "To call one, write its name and arguments as JSON, in this form:\n"
    '<tool_call>\n{{"name": "the_name", "arguments": {{"an_argument": "its value"}}}}\n</tool_call>'
)


def fitted(template: str, messages: Objects, tools: Objects, shows_tools: bool) -> Objects:
    """The messages, with whatever the template would leave out written into their content."""
    form = call_form(template)
    if "tool_calls" not in template or not form:
        messages = [_with_calls_as_text(message, form or TAGGED) for message in messages]
    if not form:
        messages = _with_results_from_the_user(messages)
    if shows_tools or not tools:
        return messages
    if form is PHI:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        added = {"tools": json.dumps(as_template_takes(template, tools), ensure_ascii=False)}
    else:
        # Into the first message, whatever its role: some templates take no system message.
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        added = {"content": f"{_INSTRUCTIONS.format(tools=listed)}\n\n{messages[0]['content']}"}
    return [messages[0] | added, *messages[1:]]


def _with_calls_as_text(message: dict[str, Any], form: CallForm) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [Call(**call["function"]) for call in message["tool_calls"]]
    written = form.opening + form.write(calls) + form.closing
    return {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip()}


def _with_results_from_the_user(messages: Objects) -> Objects:
    """Results, and a user's message behind them, become one: some templates insist on turns."""
    kept: Objects = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": content}
        if follows_result and message["role"] == "user":
            message = message | {"content": f"{kept.pop()['content']}\n{message['content']}"}
        kept.append(message)
        follows_result = is_result
    return kept
