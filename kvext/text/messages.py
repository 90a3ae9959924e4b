"""Checks OpenAI-style messages, and puts them in the form that chat templates expect."""

import itertools
from collections.abc import Sequence
from typing import Any

from kvext.errors import InputError
from kvext.settings import Settings, parse_object
from kvext.text.chat_images import IMAGE_PARTS, ImageMarks

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
USUAL_ROLES = tuple(dict.fromkeys(_ROLES.values()))


def checked_messages(messages: Any, marks: ImageMarks) -> list[Message]:
    """Return normalised copies of the messages.

    In each copy the content is one string, a tool call's arguments are a dict, and no value is
    None. The usual roles are lower-cased, and "developer" becomes "system". Any other role or key
    is passed on, because some templates have their own. Images go into `marks`, and each leaves its
    mark in the content.
    """
    if not is_list_of_dicts(messages):
        raise InputError(
            f"messages is {messages!r:.60}, but must be a list of objects, "
            f"each with a role and a content"
        )
    return [
        _checked_message(Settings(message, f"messages.{index}"), marks)
        for index, message in enumerate(messages)
    ]


def with_one_system_message(messages: list[Message], default: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start into one, or add `default` if there are none.

    Most templates render only one system message, and silently drop any other.
    """
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if not leading:
        return [*default, *messages]
    content = "\n\n".join(message["content"] for message in leading)
    return [leading[0] | {"content": content}, *messages[len(leading) :]]


def without_nulls(message: Message) -> Message:
    """Leave out the keys that OpenAI's clients fill with null, and an empty list of calls.

    Templates test whether such a key is present. A null content stays, since some test for that.
    """
    return {
        key: value
        for key, value in message.items()
        if key == "content" or not (value is None or (key == "tool_calls" and not value))
    }


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def _checked_message(given: Settings, marks: ImageMarks) -> Message:
    role = given.text("role")
    role = _ROLES.get(role.strip().lower(), role)
    if "content" not in given and role != "assistant":
        raise InputError(f"{given.origin}.content is missing")
    message = given.values | {"role": role, "content": _content_text(given, role, marks)}

    # Clients have two names for a message's reasoning. gpt-oss's template calls it "thinking", and
    # refuses that key in a message that also has content.
    reasoning = given.text("reasoning_content", "") or given.text("reasoning", "")
    if reasoning:
        message["reasoning_content"] = reasoning
    if reasoning and not message["content"]:
        message["thinking"] = reasoning

    # Templates test whether this key is present, so an empty list must not stay.
    if message.pop("tool_calls", []) != []:
        if role != "assistant":
            raise InputError(f"{given.origin} has tool_calls, but only an assistant's message can")
        calls = given.items("tool_calls").sections()
        message["tool_calls"] = [_checked_call(call) for call in calls]
    return message


def _content_text(message: Settings, role: str, marks: ImageMarks) -> str:
    """Return the content, which is a string or a list of parts, as one string."""
    if not isinstance(message.values.get("content"), list):
        return message.text("content", "")
    pieces = []
    follows_text = False
    for part in message.items("content").sections():
        kind = part.text("type")
        if kind == "text":
            pieces.append("\n" + part.text("text") if follows_text else part.text("text"))
        elif kind not in IMAGE_PARTS:
            raise part.error(f"type is {kind!r:.40}, but must be 'text', 'image' or 'image_url'")
        elif role in ("user", "tool"):
            pieces.append(marks.add(part))
        else:
            raise part.error("only a user's or a tool's message can hold an image")
        follows_text = kind == "text"
    return "".join(pieces)


def _checked_call(call: Settings) -> dict[str, Any]:
    """Return a tool call with its arguments as a dict. OpenAI's clients send them as JSON text."""
    function = call.section("function")
    name = function.text("name")
    arguments = function.values.get("arguments")
    if not isinstance(arguments, dict):
        text = function.text("arguments", "").strip() or "{}"
        try:
            arguments = parse_object(text, f"in {call.origin}, the arguments text of {name}")
        except InputError:
            if not text.startswith("{"):
                raise
            # A limit may have cut our own call short. The model should see that, and go on.
            arguments = {"INVALID_JSON": text}
    call_id = {"id": call.text("id")} if "id" in call else {}
    return call_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
