"""Renders a checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import copy
import functools
import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvext.errors import InputError

_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")
# Undefined, as in onnxruntime-genai; but it also passes `is none`, as in transformers.
NO_TOOLS = jinja2.Undefined(name="tools")


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(variables)
    except Exception as error:  # a template can raise whatever Python can
        raise InputError(f"the chat template failed: {error}") from error


def render_unfinished(template: str, variables: dict[str, Any], field: str) -> str:
    """Up to the end of that field of the last message, so that the model goes on with it."""
    *earlier, last = copy.deepcopy(variables["messages"]) or [{}]
    holder, key = last, field
    if isinstance(parts := last.get(field), list | tuple):
        texts = [part for part in parts if isinstance(part, dict) and "text" in part]
        holder, key = (texts or [{}])[-1], "text"
    if not isinstance(holder.get(key), str):
        raise InputError(
            f"continue_final_message needs a last message with text in its {field:.40}"
        )
    # The space shows whether the template trims the text.
    holder[key] += (mark := secrets.token_hex(16)) + " "
    before, found, after = render(template, variables | {"messages": [*earlier, last]}).rpartition(
        mark
    )
    if not found:
        raise InputError(
            f"cannot continue: the chat template leaves out the last message's {field:.40}"
        )
    return before if after.startswith(" ") else before.rstrip()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """With the settings and names that templates written for transformers count on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.tests["none"] = lambda value: value is None or value is NO_TOOLS
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # This pair of tags marks the assistant's text for training, and changes no output.
    return environment.from_string(
        _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template)
    )
