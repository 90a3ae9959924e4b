"""A request's tools: as a template takes them, as a grammar, and as a judge of calls."""

import json
from typing import Any

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from kvext.errors import InputError
from kvext.server.bodies import ChatBody, Function, NamedTool
from kvext.text.call_forms import Call, CallForm

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


class Toolbox:
    def __init__(self, body: ChatBody) -> None:
        functions = {tool.function.name: tool.function for tool in body.tools}
        if len(functions) < len(body.tools):
            raise InputError("tools holds two functions of one name")
        choice = body.tool_choice
        self.is_forced = choice not in ("none", "auto")
        self.definitions = list(map(_definition, functions.values()))
        if isinstance(choice, NamedTool):
            if (name := choice.function.name) not in functions:
                raise InputError(f"tool_choice names {name}, which is not in tools")
            functions = {name: functions[name]}
        elif self.is_forced and not functions:
            raise InputError("tool_choice is 'required', but there are no tools")
        elif choice == "none":  # a model that saw them would call them all the same
            functions, self.definitions = {}, []
        self.schemas = {name: _schema(function) for name, function in functions.items()}
        self._judges = {name: _judge(own) for name, own in functions.items() if own.strict}

    def grammar(self) -> str:
        """Of one call. Each schema is a rule of its own, so that its references still hold."""
        heads, rules = [], []
        for index, (name, schema) in enumerate(self.schemas.items()):
            heads.append(json.dumps(f'{{"name": "{name}", "arguments": ') + f" tool{index}")
            # Left free, a small model invents arguments until its limit.
            closed = {} if _COMBINERS & schema.keys() else {"additionalProperties": False}
            rules.append(
                f"tool{index}: %json {json.dumps(closed | schema | {'x-guidance': _SPACING})}"
            )
        return "\n".join([f"start: {' | '.join(heads)}", *rules])

    def calls(self, form: CallForm, text: str) -> list[Call]:
        calls = form.calls(text, self.schemas)
        return calls if all(map(self._is_valid, calls)) else []

    def _is_valid(self, call: Call) -> bool:
        try:
            return call.name not in self._judges or self._judges[call.name].is_valid(call.arguments)
        except (Unresolvable, RecursionError):
            return False


def _schema(function: Function) -> dict[str, Any]:
    if (kind := function.parameters.get("type", "object")) != "object":
        raise InputError(
            f"the parameters of {function.name} are a {kind!r:.40}, but must be an object"
        )
    return function.parameters | {"type": "object"}


def _definition(function: Function) -> dict[str, Any]:
    """Templates count on each of these keys."""
    parameters = {"type": "object", "properties": {}} | function.parameters
    own = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": own}


def _judge(function: Function) -> Any:
    validator = jsonschema.Draft202012Validator
    try:
        validator.check_schema(function.parameters)
    except jsonschema.SchemaError as error:
        raise InputError(
            f"the parameters of {function.name} are not valid: {error.message:.200}"
        ) from None
    # With a registry of its own, it fetches no schema that a reference names.
    return validator(function.parameters, registry=referencing.Registry())
