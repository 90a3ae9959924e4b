"""A request's tools: as a template takes them, as a grammar, and as a judge of calls."""

import json
from typing import Any

from kvext.errors import InputError
from kvext.server.bodies import ChatBody, Function, NamedTool
from kvext.server.strictness import judge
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
        self._judges = {n: judge(n, self.schemas[n]) for n, own in functions.items() if own.strict}

    def grammar(self) -> str:
        """Of one call. Each schema is a rule of its own, so that its references still hold."""
        heads, rules = [], []
        for index, (name, schema) in enumerate(self.schemas.items()):
            heads.append(json.dumps(f'{{"name": "{name}", "arguments": ') + f" tool{index}")
            # Left free, a small model invents arguments until its limit.
            is_open = _COMBINERS & schema.keys() or (
                "required" in schema and "properties" not in schema
            )
            closed = {} if is_open else {"additionalProperties": False}
            rules.append(
                f"tool{index}: %json {json.dumps(closed | schema | {'x-guidance': _SPACING})}"
            )
        return "\n".join([f"start: {' | '.join(heads)}", *rules])

    def calls(self, form: CallForm, text: str) -> list[Call]:
        calls = form.calls(text, self.schemas)
        return calls if all(map(self._is_valid, calls)) else []

    def _is_valid(self, call: Call) -> bool:
        return call.name not in self._judges or self._judges[call.name](call.arguments)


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
