"""The tools of one request: their definitions, their schemas, and the check of a call."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvext.checks import checked_choice
from kvext.errors import InputError, import_extra, shown
from kvext.settings import Settings
from kvext.text.call_forms import CallForm
from kvext.text.call_syntax import Call
from kvext.text.guided_schemas import COMBINING_KEYWORDS, Schema, check_size, for_guidance
from kvext.text.messages import is_list_of_dicts

TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"  # No form of call needs to escape these characters.


class Toolbox:
    """Says which tools a prompt shows, and which calls its reply may make."""

    def __init__(self, tools: Any, tool_choice: Any) -> None:
        """Take OpenAI's `tools` and `tool_choice`, and check that they agree with each other."""
        functions = _functions_by_name(tools)
        if not isinstance(tool_choice, dict):
            checked_choice("tool_choice", tool_choice, ("auto", "none", "required"))
        if tool_choice == "none":  # a model that saw the tools would call them all the same
            functions = {}
        callable_names = _callable_names(tool_choice, list(functions))

        self.forces_call = tool_choice not in ("none", "auto")
        # The prompt shows every tool, even if tool_choice names one.
        self.definitions = [_definition(function) for function in functions.values()]
        # These are the schemas of the arguments, for each tool that the reply may call.
        self.schemas = {name: _schema(functions[name]) for name in callable_names}
        strict = {
            name: schema
            for name, schema in self.schemas.items()
            if functions[name].flag("strict", False)
        }
        check_size("the list of strict tools", list(strict.values()))
        self._strict_checks = {name: _strict_check(name, schema) for name, schema in strict.items()}

    def guided_schemas(self) -> dict[str, Schema]:
        """Return the schemas that a grammar holds the calls' arguments to."""
        check_size("the list of tools", list(self.schemas.values()))
        return {
            name: for_guidance(
                name, _without_unlisted_properties(schema), name in self._strict_checks
            )
            for name, schema in self.schemas.items()
        }

    def parse_calls(self, form: CallForm, text: str) -> list[Call]:
        """Return the calls in `text`, or an empty list unless all of it is valid calls."""
        calls = form.parse(text, self.schemas)
        return calls if all(map(self._is_valid, calls)) else []

    def _is_valid(self, call: Call) -> bool:
        check = self._strict_checks.get(call.name)
        return check is None or check(call.arguments)


def _functions_by_name(tools: Any) -> dict[str, Settings]:
    if not is_list_of_dicts(tools):
        raise InputError(f"tools is {shown(tools)}, but must be a list of objects in OpenAI's form")
    try:
        json.dumps(tools, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"tools must hold only what JSON can: {error}") from None
    functions = {}
    for index, values in enumerate(tools):
        tool = Settings(values, f"tools.{index}")
        if tool.text("type") != "function":
            raise tool.error(f"type is {shown(values['type'])}, but must be 'function'")
        function = tool.section("function")
        name = function.text("name")
        if not re.fullmatch(TOOL_NAME, name):
            raise function.error(f"name is {shown(name)}, but must match {TOOL_NAME}")
        if name in functions:
            raise InputError(f"tools holds two functions named {name}")
        functions[name] = function
    return functions


def _callable_names(tool_choice: Any, names: list[str]) -> list[str]:
    """Return the names of the tools that `tool_choice` lets the reply call."""
    if isinstance(tool_choice, dict):
        name = Settings(tool_choice, "tool_choice").section("function").text("name")
        if name not in names:
            raise InputError(f"tool_choice names {name:.128}, which is not in tools")
        return [name]
    if tool_choice == "required" and not names:
        raise InputError("tool_choice is 'required', but there are no tools")
    return names


def _definition(function: Settings) -> dict[str, Any]:
    """Return a tool's definition, with every key that templates rely on."""
    parameters = {"type": "object", "properties": {}} | function.section("parameters").values
    complete = {
        "name": function.text("name"),
        "description": function.text("description", ""),
        "parameters": parameters,
    }
    return {"type": "function", "function": complete}


def _schema(function: Settings) -> dict[str, Any]:
    parameters = function.section("parameters").values
    kind = parameters.get("type", "object")
    if kind != "object":
        raise InputError(
            f"the parameters of {function.text('name')} are a {kind!r:.40}, but must be an object"
        )
    return parameters | {"type": "object"}


def _without_unlisted_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """Let a tool that lists no parameters take no arguments. Other such objects stay free."""
    if schema.get("required") or COMBINING_KEYWORDS & schema.keys():
        return schema
    return {"additionalProperties": False} | schema


def _strict_check(name: str, schema: dict[str, Any]) -> Callable[[Any], bool]:
    """Return the check of a strict tool's arguments. Only such a tool needs these packages."""
    import_extra("jsonschema", "serve")
    import_extra("pydantic", "serve")
    from kvext.text.strict_schemas import compile_check

    return compile_check(name, schema)
