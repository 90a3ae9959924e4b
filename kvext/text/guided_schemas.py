"""Prepares a JSON schema that a client has sent, for a grammar that holds a reply to it."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvext.errors import InputError

# Within these limits, a schema compiles in a few seconds at the worst.
MOST_OBJECTS = 2048
MOST_VALUES = 10_000
MOST_ITEMS = 512  # in an object, or in a list that is no enum
MOST_PATTERNS = 64
MOST_PATTERN_LENGTH = 1024

_ONE_SCHEMA = "items", "additionalProperties"
_LISTS_OF_SCHEMAS = "prefixItems", "allOf", "anyOf", "oneOf"
_SCHEMAS_BY_NAME = "properties", "$defs", "definitions"
COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
# A schema with one of these keywords already has a rule for the keys that it does not list.
_ON_OTHER_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
}
# pydantic writes these formats, which llguidance does not know. The free ones allow any string.
_FREE_FORMATS = "binary", "directory-path", "file-path", "password", "path"
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_LENIENT = {"lenient": True, "coerce_one_of": True}

Schema = dict[str, Any]


def for_guidance(name: str, schema: Schema, is_strict: bool) -> Schema:
    """Return the schema that the grammar enforces.

    JSON Schema lets an object have keys that it does not list, and a small model then invents keys
    until its limit. So the result forbids those. An object that lists no key stays free.

    Unless the schema is strict, a keyword that no grammar can enforce, such as `uniqueItems`, is
    ignored and not refused.
    """
    check_size(name, schema)
    try:
        schema = _mapped(schema, _with_known_format)
        if not is_strict:
            schema = _mapped(schema, _without_look_around)
        schema = _with_closed_objects(schema)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    return schema if is_strict else with_compiler_options(schema, _LENIENT)


def with_compiler_options(schema: Schema, options: dict[str, Any]) -> Schema:
    """Return the schema with those options for llguidance, unless it sets them itself."""
    own = schema.get("x-guidance", {})
    return schema | {"x-guidance": options | own if isinstance(own, dict) else own}


def check_size(name: str, schemas: Any) -> None:
    """Refuse a schema, or a list of them, that would take long to compile."""

    def check(count: int, limit: int, counted: str) -> None:
        if count > limit:
            raise InputError(f"{name} is over the limit of {limit} {counted}")

    n_objects = n_values = 0
    patterns: set[str] = set()
    unread: list[tuple[Any, Any]] = [(None, schemas)]  # each value, after its key
    while unread:
        key, value = unread.pop()
        if isinstance(value, dict | list):
            n_values += len(value)
            check(n_values, MOST_VALUES, "JSON values")
            if key != "enum":
                check(len(value), MOST_ITEMS, "items in one object, or in a list that is no enum")
        if isinstance(value, dict):
            n_objects += 1
            check(n_objects, MOST_OBJECTS, "JSON objects")
            unread += value.items()
            if key == "patternProperties":
                unread += [("pattern", pattern) for pattern in value]
        elif isinstance(value, list):
            unread += [(None, item) for item in value]
        elif key == "pattern" and isinstance(value, str):
            patterns.add(value)
            check(len(patterns), MOST_PATTERNS, "different patterns")
            check(len(value), MOST_PATTERN_LENGTH, "characters in a pattern")


def _mapped(
    schema: Any,
    change: Callable[[Schema], Schema],
    is_skipped: Callable[[Schema], bool] = lambda schema: False,
) -> Any:
    """Return a copy in which the schema, and each one inside it, has been changed.

    A schema for which `is_skipped` holds stays as it is, with all that is inside it.
    """
    if not isinstance(schema, dict) or is_skipped(schema):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            result[keyword] = _mapped(value, change, is_skipped)
        elif keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
            result[keyword] = [_mapped(each, change, is_skipped) for each in value]
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {
                name: _mapped(each, change, is_skipped) for name, each in value.items()
            }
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


def _without_look_around(schema: Schema) -> Schema:
    """Drop a pattern that looks ahead or behind, as the one for pydantic's `Decimal` does."""
    if _LOOK_AROUND.search(str(schema.get("pattern"))):
        return {keyword: value for keyword, value in schema.items() if keyword != "pattern"}
    return schema


def _with_closed_objects(schema: Schema) -> Schema:
    """Forbid unlisted keys, except where an object's keys are listed in several places.

    In such an object, as under `allOf`, each place would forbid the keys that the others list.
    """
    combined = []

    def is_combined(part: Schema) -> bool:
        lists_own_keys = bool(part.get("properties") or part.get("required"))
        n_places = len(COMBINING_KEYWORDS & part.keys()) + lists_own_keys
        all_of = part.get("allOf")
        if n_places > 1 or (isinstance(all_of, list) and len(all_of) > 1):
            combined.append(part)
            return True
        return False

    closed: Schema = _mapped(schema, _closed, is_combined)
    # Through a reference, one of those places can be anywhere in the schema.
    return schema if '"$ref"' in json.dumps(combined, default=str) else closed


def _closed(schema: Schema) -> Schema:
    listed = schema.get("properties")
    required = schema.get("required")
    if listed and isinstance(listed, dict) and not _ON_OTHER_KEYS & schema.keys():
        names = required if isinstance(required, list) else []
        if all(isinstance(name, str) and name in listed for name in names):
            return schema | {"additionalProperties": False}
    return schema
