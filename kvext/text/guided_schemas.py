"""Prepares a JSON schema that a client has sent, for a grammar that holds a reply to it."""

from collections.abc import Callable
from typing import Any

from kvext.errors import InputError

MOST_OBJECTS = 2048
MOST_PATTERNS = 64

_ONE_SCHEMA = "items", "additionalProperties"
_LISTS_OF_SCHEMAS = "prefixItems", "allOf", "anyOf", "oneOf"
_SCHEMAS_BY_NAME = "properties", "$defs", "definitions"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
# An object with one of these has said something about other keys itself.
_ON_OTHER_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
}
# pydantic writes these formats, which llguidance does not know. The first few allow any string.
_FREE_FORMATS = "binary", "directory-path", "file-path", "password", "path"
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
_LENIENT = {"lenient": True, "coerce_one_of": True}

Schema = dict[str, Any]


class _CombinesObjectsError(Exception):
    """An object's keys are listed in several places, each of which would forbid the others'."""


def for_guidance(name: str, schema: Schema, is_strict: bool) -> Schema:
    """Return the schema that the grammar enforces.

    JSON Schema lets an object have keys that it does not list, and a small model then invents keys
    until its limit. So the result forbids those. An object that lists no key stays free.

    Unless the schema is strict, a keyword that no grammar can enforce, such as `uniqueItems`, is
    passed over and not refused.
    """
    check_size(name, schema)
    try:
        schema = _mapped(schema, _with_known_format)
        schema = _mapped(schema, _closed)
    except _CombinesObjectsError:
        pass
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    return schema if is_strict else with_compiler_options(schema, _LENIENT)


def with_compiler_options(schema: Schema, options: dict[str, Any]) -> Schema:
    """Return the schema with those options for llguidance, unless it sets them itself."""
    own = schema.get("x-guidance", {})
    return schema | {"x-guidance": options | own if isinstance(own, dict) else own}


def check_size(name: str, schemas: Any) -> None:
    """Refuse a schema, or a list of them, that would take seconds to compile."""
    n_objects = 0
    patterns = set()
    unread = [schemas]
    while unread:
        value = unread.pop()
        if isinstance(value, dict):
            n_objects += 1
            if isinstance(value.get("pattern"), str):
                patterns.add(value["pattern"])
            unread += value.values()
        elif isinstance(value, list):
            unread += value
        if len(patterns) > MOST_PATTERNS:
            raise InputError(f"{name} is over the limit of {MOST_PATTERNS} different patterns")
        if n_objects > MOST_OBJECTS:
            raise InputError(f"{name} is over the limit of {MOST_OBJECTS} JSON objects")


def _mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Return a copy in which the schema, and each one inside it, has been changed."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            result[keyword] = _mapped(value, change)
        elif keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
            result[keyword] = [_mapped(each, change) for each in value]
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {name: _mapped(each, change) for name, each in value.items()}
    return change(result)


def _with_known_format(schema: Schema) -> Schema:
    form = schema.get("format")
    rest = {keyword: value for keyword, value in schema.items() if keyword != "format"}
    if form in _UUID_FORMATS:
        digit = "[0-9a-f]"
        groups = (
            f"{digit}{{8}}-{digit}{{4}}-{form[-1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}"
        )
        return {"pattern": f"^{groups}$"} | rest
    return rest if form in _FREE_FORMATS else schema


def _closed(schema: Schema) -> Schema:
    listed = schema.get("properties")
    required = schema.get("required")
    n_parts = len(_COMBINING & schema.keys()) + bool(listed or required)
    all_of = schema.get("allOf")
    if n_parts > 1 or (isinstance(all_of, list) and len(all_of) > 1):
        raise _CombinesObjectsError
    if listed and isinstance(listed, dict) and not _ON_OTHER_KEYS & schema.keys():
        names = required if isinstance(required, list) else []
        if all(isinstance(name, str) and name in listed for name in names):
            return schema | {"additionalProperties": False}
    return schema
