"""Finds the type of an argument that a model writes without quotes, from its tool's JSON schema.

The schema may come from an untrusted client, so no pattern in it is run and no reference fetched.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

# Whether a schema allows a value. It is None if the schema says nothing about the value's type.
Verdict = bool | None

_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def text_or_value(schema: Mapping[str, Any], key: str, text: str, value: Any) -> Any:
    """Return the argument `key` as its `text`, or as the `value` that this text spells.

    `schema` describes all of the tool's arguments. Where it allows both readings, a number or a
    boolean is returned as text, because the text keeps every digit. Where it allows neither, the
    check is repeated with each `enum` and `const` standing for the types of its values.
    """
    for compares_constants in True, False:
        allows_text = _Judge(schema, compares_constants).verdict(schema, {key: text})
        allows_value = _Judge(schema, compares_constants).verdict(schema, {key: value})
        if allows_value and (not allows_text or isinstance(value, list | dict | None)):
            return value
        if allows_text:
            return text
    return value


def may_be_text(schema: Mapping[str, Any], key: str, text: str) -> bool:
    """Return whether the schema leaves it possible that the argument `key` is that string."""
    return _Judge(schema, compares_constants=True).verdict(schema, {key: text}) is not False


def forbids_key(schema: Mapping[str, Any], key: str) -> bool:
    """Return whether it is certain that the schema allows no argument of that name."""
    return _Judge(schema, compares_constants=True).forbids(schema, key)


class _Judge:
    """Checks a value against the keywords of a schema that decide types."""

    def __init__(self, root: Mapping[str, Any], compares_constants: bool) -> None:
        self._root = root
        self._compares_constants = compares_constants
        # References may be circular, or reach one schema in exponentially many ways.
        self._verdicts: dict[tuple[int, bool], Verdict] = {}
        self._forbidding: dict[int, bool] = {}

    def verdict(self, schema: Any, value: Any, is_arguments: bool = True) -> Verdict:
        """Judge an object that holds one argument, or else the value of that argument."""
        if not isinstance(schema, Mapping):
            return None
        visit = id(schema), is_arguments
        if visit in self._verdicts:
            return self._verdicts[visit]
        self._verdicts[visit] = None

        parts = [self._referred_to(schema.get("$ref")), *_list_in(schema, "allOf")]
        verdicts = [self.verdict(part, value, is_arguments) for part in parts]
        for keyword in "anyOf", "oneOf":
            options = _list_in(schema, keyword)
            verdicts.append(_any_of(self.verdict(each, value, is_arguments) for each in options))
        if is_arguments:
            [(key, argument)] = value.items()
            verdicts.append(self._argument_verdict(schema, key, argument))
        else:
            verdicts += [_type_verdict(schema, value), self._constants_verdict(schema, value)]
        self._verdicts[visit] = _all_of(verdicts)
        return self._verdicts[visit]

    def forbids(self, schema: Any, key: str) -> bool:
        """Return whether an object that fits the schema cannot have that key."""
        if not isinstance(schema, Mapping):
            return False
        if id(schema) in self._forbidding:
            return self._forbidding[id(schema)]
        self._forbidding[id(schema)] = False

        is_closed = schema.get("additionalProperties") is False
        may_list = key in _mapping_in(schema, "properties") or schema.get("patternProperties")
        parts = [self._referred_to(schema.get("$ref")), *_list_in(schema, "allOf")]
        reasons = [is_closed and not may_list, *(self.forbids(part, key) for part in parts)]
        for keyword in "anyOf", "oneOf":
            if options := _list_in(schema, keyword):
                reasons.append(all(self.forbids(each, key) for each in options))
        self._forbidding[id(schema)] = any(reasons)
        return self._forbidding[id(schema)]

    def _argument_verdict(self, schema: Mapping[str, Any], key: str, argument: Any) -> Verdict:
        """Judge one argument. No pattern is run, so any of `patternProperties` may apply to it."""
        properties = _mapping_in(schema, "properties")
        possible = list(_mapping_in(schema, "patternProperties").values())
        if key not in properties:
            possible.append(schema.get("additionalProperties"))
        elif (listed := self.verdict(properties[key], argument, is_arguments=False)) is not None:
            return listed
        return _any_of(self.verdict(each, argument, is_arguments=False) for each in possible)

    def _constants_verdict(self, schema: Mapping[str, Any], value: Any) -> Verdict:
        constants = [schema["const"]] if "const" in schema else _list_in(schema, "enum")
        return _any_of(
            bool(_type_names(constant) & _type_names(value))
            and (constant == value or not self._compares_constants)
            for constant in constants
        )

    def _referred_to(self, reference: Any) -> Any:
        """Return the part of the root schema that a JSON pointer names, or None."""
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            if not isinstance(found, Mapping):
                return None
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found


def _mapping_in(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    items = schema.get(keyword)
    return items if isinstance(items, Mapping) else {}


def _type_verdict(schema: Mapping[str, Any], value: Any) -> Verdict:
    names = [schema["type"]] if isinstance(schema.get("type"), str) else _list_in(schema, "type")
    if names and schema.get("nullable"):  # OpenAPI's way to allow null
        names = [*names, "null"]
    return _any_of(str(name) in _type_names(value) for name in names)


def _type_names(value: Any) -> set[str]:
    return _TYPE_NAMES.get(type(value), set())


def _list_in(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    items = schema.get(keyword)
    return list(items) if isinstance(items, list | tuple) else []


def _any_of(verdicts: Iterable[Verdict]) -> Verdict:
    known = [verdict for verdict in verdicts if verdict is not None]
    return any(known) if known else None


def _all_of(verdicts: Iterable[Verdict]) -> Verdict:
    known = [verdict for verdict in verdicts if verdict is not None]
    return all(known) if known else None
