"""Checks a call's arguments against the JSON schema of a strict tool.

The schema may come from an untrusted client. So its patterns never run on Python's `re`, which can
take exponential time and stall every request, and its references are never fetched.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jsonschema
import pydantic
import pydantic_core
import referencing

from kvext.errors import InputError

# With references, a small schema can take exponential time. A call that needs more is not valid.
_MOST_KEYWORDS = 20_000


@functools.lru_cache(maxsize=256)
def _compiled_pattern(pattern: str) -> pydantic.TypeAdapter[str]:
    """Compile a pattern with pydantic, whose engine matches in linear time."""
    return pydantic.TypeAdapter(Annotated[str, pydantic.Field(pattern=pattern)])


def _pattern_errors(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str):
        try:
            _compiled_pattern(pattern).validate_python(value)
        except pydantic.ValidationError:
            yield jsonschema.ValidationError("it does not match")


class _Budget(threading.local):
    """Counts the keywords that this thread's check may still apply."""

    n_keywords = 0


_budget = _Budget()


def _counted(apply: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any) -> Any:
        _budget.n_keywords -= 1
        if _budget.n_keywords < 0:
            raise RecursionError
        return apply(*arguments)

    return counted


_KEYWORDS = {**jsonschema.Draft202012Validator.VALIDATORS, "pattern": _pattern_errors}
_Validator: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator, {name: _counted(apply) for name, apply in _KEYWORDS.items()}
)


def _safe_schema(value: Any) -> Any:
    """Check the schema's patterns, and return a copy of it without any `$schema` key.

    That key would make jsonschema switch back to its own validator, which uses `re`.
    """
    if isinstance(value, list):
        return [_safe_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "patternProperties" in value:  # jsonschema would run these patterns on `re`.
        raise InputError("a strict tool cannot have patternProperties")
    if isinstance(value.get("pattern"), str):
        _compiled_pattern(value["pattern"])
    return {key: _safe_schema(item) for key, item in value.items() if key != "$schema"}


def compile_check(name: str, schema: dict[str, Any]) -> Callable[[Any], bool]:
    """Return a function that tells whether arguments match the schema of the tool `name`."""
    try:
        # The usual format checker would compile the patterns with `re`.
        jsonschema.Draft202012Validator.check_schema(schema, jsonschema.FormatChecker(formats=()))
        # With an empty registry, jsonschema fetches no schema that a reference names.
        validator = _Validator(_safe_schema(schema), registry=referencing.Registry())
    except (jsonschema.SchemaError, pydantic_core.SchemaError) as error:
        raise InputError(f"the parameters of {name} are not valid: {error!s:.200}") from None

    def is_valid(arguments: Any) -> bool:
        _budget.n_keywords = _MOST_KEYWORDS
        try:
            return bool(validator.is_valid(arguments))
        except Exception:  # a reference may be dangling or circular, or point at a non-schema
            return False

    return is_valid
