"""Whether a call's arguments keep to the schema of a strict tool."""

import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jsonschema
import pydantic
import pydantic_core
import referencing

from kvext.errors import InputError


@functools.lru_cache(maxsize=256)
def _matcher(pattern: str) -> pydantic.TypeAdapter[str]:
    """pydantic matches in linear time. Python's own engine could hold up every request."""
    return pydantic.TypeAdapter(Annotated[str, pydantic.Field(pattern=pattern)])


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str):
        try:
            _matcher(pattern).validate_python(value)
        except pydantic.ValidationError:
            yield jsonschema.ValidationError("it does not match")


_Validator: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator, {"pattern": _pattern}
)


def _checked(value: Any) -> Any:
    """Without any `$schema`, which would bring back the library's own validator."""
    if isinstance(value, list):
        return list(map(_checked, value))
    if not isinstance(value, dict):
        return value
    if "patternProperties" in value:
        raise InputError("a strict tool cannot have patternProperties")
    if isinstance(pattern := value.get("pattern"), str):
        _matcher(pattern)
    return {key: _checked(own) for key, own in value.items() if key != "$schema"}


def judge(name: str, schema: dict[str, Any]) -> Callable[[Any], bool]:
    try:
        _Validator.check_schema(schema, format_checker=None)  # or Python would compile patterns
        # With a registry of its own, it fetches no schema that a reference names.
        validator = _Validator(_checked(schema), registry=referencing.Registry())
    except (jsonschema.SchemaError, pydantic_core.SchemaError) as error:
        raise InputError(f"the parameters of {name} are not valid: {error!s:.200}") from None

    def is_valid(arguments: Any) -> bool:
        try:
            return bool(validator.is_valid(arguments))
        except Exception:  # a reference may lead nowhere, in a circle, or to what is no schema
            return False

    return is_valid
