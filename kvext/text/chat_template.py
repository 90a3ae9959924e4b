"""Renders a checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvext.errors import InputError
from kvext.nn.settings import Settings
from kvext.nn.source import Source

_FILE = "chat_template.jinja"
_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")
# Undefined, as in onnxruntime-genai; but it also passes `is none`, as in transformers.
NO_TOOLS = jinja2.Undefined(name="tools")


def read_templates(source: Source, settings: Settings) -> dict[str, str]:
    """By name. Most models have only a "default"; some add a "tool_use"."""
    if source.has(_FILE):
        return {"default": source.text(_FILE)}
    if isinstance(settings.values.get("chat_template"), list):
        items = settings.items("chat_template")
        entries = map(items.section, items.values)
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(variables)
    except Exception as error:  # a template can raise whatever Python can
        raise InputError(f"the chat template failed: {error}") from error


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
