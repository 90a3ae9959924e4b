"""Renders a model's chat template. A template is untrusted code, so it runs in Jinja's sandbox."""

import copy
import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvext.errors import InputError
from kvext.text.messages import Message

_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")
# Without tools, onnxruntime-genai leaves the variable undefined and transformers sets it to None.
# Templates are written for either, so this value is undefined and also passes the test `is none`.
_NO_TOOLS = jinja2.Undefined(name="tools")


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template that turns messages into the text of a prompt."""

    source: str
    named_tokens: Mapping[str, Any]  # the variables that spell special tokens, such as `bos_token`
    bos: str = ""  # it goes before a prompt that the template does not start with it
    needs_parts: bool = False  # whether each message's text must be given as a list of one part

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] = {},
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the prompt's text. `variables` are any further variables for the template."""
        if self.needs_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if isinstance(message["content"], str)
                else message
                for message in messages
            ]
        context = {
            **_firefunction_variables(self.source, tools),
            **self.named_tokens,
            **variables,
            "messages": messages,
            "tools": _NO_TOOLS if tools is None else tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            text = _compiled(self.source).render(context)
        except Exception as error:  # a template can raise whatever Python can
            raise InputError(f"the chat template failed: {error}") from error
        return text if text.lstrip().startswith(self.bos) else self.bos + text

    def render_unfinished(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
        field: str,
    ) -> str:
        """Return the prompt cut off after `field` of the last message, for the model to go on."""
        messages = copy.deepcopy(messages)
        container, key = _last_text(messages, field)
        sentinel = secrets.token_hex(16)
        container[key] += sentinel + " "  # the space shows whether the template trims the text
        text = self.render(messages, tools, variables, add_generation_prompt=False)
        before, found, after = text.rpartition(sentinel)
        if not found:
            raise InputError(
                f"cannot continue: the chat template leaves out the last message's {field:.40}"
            )
        return before if after.startswith(" ") else before.rstrip()


def _last_text(messages: list[Message], field: str) -> tuple[dict[str, Any], str]:
    """Return the dict and the key that hold the last text in that field of the last message."""
    message = messages[-1] if messages else {}
    value = message.get(field)
    if isinstance(value, str):
        return message, field
    if isinstance(value, list | tuple):
        parts = [part for part in value if isinstance(part, dict) and "text" in part]
        if parts and isinstance(parts[-1]["text"], str):
            return parts[-1], "text"
    raise InputError(f"continue_final_message needs a last message with text in its {field:.40}")


def _firefunction_variables(source: str, tools: list[dict[str, Any]] | None) -> dict[str, str]:
    """Return the tools and the date under the names that FireFunction's template has for them."""
    if "functools[" not in source:
        return {}
    functions = [tool.get("function", tool) for tool in tools or []]
    return {
        "functions": json.dumps(functions, indent=4, ensure_ascii=False),
        "datetime": datetime.now().strftime("%b %d %Y"),
    }


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Return JSON text. A template that was written for llama.cpp may pass the result of `map`."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Compile a template, with the settings and the names that transformers gives to templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.tests["none"] = lambda value: value is None or value is _NO_TOOLS
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_GENERATION_TAG.sub(_as_if_tag, source))


def _as_if_tag(tag: re.Match[str]) -> str:
    """Replace a `generation` tag, which only labels text for training, with an `if` that holds."""
    start, is_end, end = tag.groups()
    return f"{start}{'endif' if is_end else 'if true'}{end}"
