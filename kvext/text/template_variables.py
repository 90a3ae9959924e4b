"""Works out the variables that a request gives its chat template, such as those for reasoning."""

import re
from collections.abc import Mapping
from typing import Any

from kvext.checks import checked_choice, checked_type
from kvext.errors import InputError
from kvext.text.chat_format import ChatFormat

_RESERVED = "messages", "tools", "add_generation_prompt"
# For each effort, the nearest of the three levels that every template with levels has.
_LEVELS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_WITHOUT_REASONING = "none", "minimal"


def checked_variables(chat_format: ChatFormat, given: Any) -> dict[str, Any]:
    """Return a request's `chat_template_kwargs`, if the template has a use for all of them."""
    checked_type("chat_template_kwargs", given, Mapping, "a dict")
    template = chat_format.template
    for name, value in given.items():
        checked_type("each key of chat_template_kwargs", name, str, "a string")
        is_reserved = name in _RESERVED or name in template.named_tokens
        if is_reserved or (value and name not in template.source):
            raise InputError(f"chat_template_kwargs holds {name!r:.60}, which cannot be set here")
        kinds = bool if name == "enable_thinking" else bool | str | int | float
        if not isinstance(value, kinds):
            described = "true or false" if kinds is bool else "true, false, a string or a number"
            raise InputError(
                f"chat_template_kwargs.{name:.60} is {value!r:.60}, but must be {described}"
            )
    return dict(given)


def asks_for_reasoning(effort: Any, given: Mapping[str, Any]) -> bool | None:
    """Return whether the request asks for reasoning or for none, or None if it does not say."""
    if effort is not None:
        checked_choice("reasoning_effort", effort, tuple(_LEVELS))
    by_effort = None if effort is None else effort not in _WITHOUT_REASONING
    asks: bool | None = given.get("enable_thinking", by_effort)
    return asks


def for_effort(chat_format: ChatFormat, effort: str | None, is_a_hint: bool) -> dict[str, Any]:
    """Return the variables that set the reasoning effort.

    An effort that the template cannot set is refused, unless it is only a hint.
    """
    if effort is None:
        return {}
    source = chat_format.template.source
    wants_none = effort in _WITHOUT_REASONING
    variables: dict[str, Any] = {}
    if "enable_thinking" in source:
        variables["enable_thinking"] = not wants_none
    if "reasoning_effort" in source and not (wants_none and variables):
        if re.search(f"[\"']{effort}[\"']", source):
            variables["reasoning_effort"] = effort
        elif effort != "none" or is_a_hint:
            variables["reasoning_effort"] = _LEVELS[effort]
    already_holds = wants_none and not chat_format.has_reasoning
    if not (variables or is_a_hint or already_holds):
        raise InputError(f"reasoning_effort is {effort!r}, but the chat template cannot set that")
    return variables
