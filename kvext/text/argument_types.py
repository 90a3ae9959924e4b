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

    `schema` is that of all the tool's arguments. If it allows both, a number or a boolean stays
    text, which loses nothing. If it allows neither, only the types of its constants are compared.
    """
    for compares_constants in True, False:
        allows_text = _Judge(schema, compares_constants).verdict(schema, {key: text})
        allows_value = _Judge(schema, compares_constants).verdict(schema, {key: value})
        if allows_value and (not allows_text or isinstance(value, list | dict | None)):
            return value
        if allows_text:
            return text
    return value


class _Judge:
    """Checks a value against the keywords of a schema that decide types."""

    def __init__(self, root: Mapping[str, Any], compares_constants: bool) -> None:
        self._root = root
        self._compares_constants = compares_constants
        # References may be circular, or reach one schema in exponentially many ways.
        self._verdicts: dict[tuple[int, bool], Verdict] = {}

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
            verdicts.append(self.verdict(_property_in(schema, key), argument, is_arguments=False))
        else:
            verdicts += [_type_verdict(schema, value), self._constants_verdict(schema, value)]
        self._verdicts[visit] = _all_of(verdicts)
        return self._verdicts[visit]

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


def _property_in(schema: Mapping[str, Any], key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and key in properties:
        return properties[key]
    return schema.get("additionalProperties")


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
