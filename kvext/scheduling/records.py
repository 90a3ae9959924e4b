"""The fields of a record, which is a line of a batch file or a row of a dataset.

A record may use kvext's names or those of OpenAI's API. Each field of that API which changes an
answer is either applied or refused. Any other field is the user's own, and has no effect.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kvext.checks import checked_choice, checked_whole
from kvext.errors import InputError, shown
from kvext.genai import IGNORED_OPTIONS
from kvext.options import SEARCH_OPTIONS
from kvext.scheduling.in_order import Result
from kvext.scheduling.prompts import CHAT_ARGUMENTS
from kvext.settings import Settings
from kvext.text.guided_schemas import for_guidance


def _random_seed(name: str, value: Any) -> int:
    """Fold any 64-bit seed into the range of `random_seed`, as the server does."""
    return checked_whole(name, value, -(2**63), 2**64 - 1) % 2**53


def _guidance(name: str, value: Any) -> tuple[str, Any] | None:
    if not isinstance(value, dict):
        raise InputError(f"{name} is {shown(value)}, but must be an object")
    form = Settings(value, name)
    kinds = "text", "json_object", "json_schema"
    kind = checked_choice(f"{name}.type", form.text("type"), kinds)
    if (kind == "json_schema") != ("json_schema" in form):
        raise InputError(f"{name} must have a json_schema if, and only if, that is its type")
    if kind == "json_schema":
        section = form.section("json_schema")
        schema = section.values.get("schema")
        if not isinstance(schema, dict):
            raise InputError(f"{name}.json_schema.schema is {shown(schema)}, but must be an object")
        is_strict = section.flag("strict", False)
        return "json_schema", for_guidance(f"the schema in {name}", schema, is_strict)
    return ("json_schema", {"type": "object"}) if kind == "json_object" else None


# For each of OpenAI's fields that kvext names otherwise: our name, and how to get our value.
_TRANSLATED: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
    "max_tokens": ("max_new_tokens", checked_whole),
    "max_completion_tokens": ("max_new_tokens", checked_whole),
    "seed": ("random_seed", _random_seed),
    "response_format": ("guidance", _guidance),
}
# OpenAI's fields that a record cannot have applied, each with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_OUR_NAMES = frozenset(
    {"max_new_tokens", "stop", "guidance", "speculation", "adapter"}
    | {*SEARCH_OPTIONS, *IGNORED_OPTIONS, *CHAT_ARGUMENTS}
)
OWN_OPTIONS = _OUR_NAMES | {*_TRANSLATED, *_REFUSED}  # all the fields that `own_options` reads


def own_options(record: Mapping[str, Any], adapters: Any) -> dict[str, Any]:
    """Return the options that a record sets. It names its adapter among `adapters`.

    Null counts as absent, because a dataset's columns are there for every row.
    """
    given = _without_nulls({name: value for name, value in record.items() if name in OWN_OPTIONS})
    given |= {name: _without_nulls(each) for name, each in given.items() if isinstance(each, dict)}
    _check_none_is_refused(given)
    own = {name: value for name, value in given.items() if name in _OUR_NAMES}
    set_by = {name: name for name in own}
    for theirs, (ours, translate) in _TRANSLATED.items():
        if theirs not in given:
            continue
        try:
            value = translate(theirs, given[theirs])
        except TypeError as error:
            raise InputError(*error.args) from None
        first = set_by.setdefault(ours, theirs)
        if own.setdefault(ours, value) != value:
            raise InputError(
                f"{first} is {shown(given[first])}, but {theirs} is {shown(given[theirs])}: "
                f"give only one"
            )
    if "adapter" in own:
        own["adapter"] = adapters, own["adapter"]
    return own


def result_fields(result: Result | Exception) -> dict[str, Any]:
    """Return the fields that a result, or an error, adds to its record."""
    if isinstance(result, Exception):
        return {"error": str(result)}
    fields: dict[str, Any] = {
        "tokens": result.tokens,
        "text": result.text,
        "stop_reason": result.stop_reason,
    }
    if result.reasoning:
        fields["reasoning_content"] = result.reasoning
    if result.tool_calls:
        fields["tool_calls"] = [call.as_json() for call in result.tool_calls]
    return fields


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_none_is_refused(given: Mapping[str, Any]) -> None:
    for name, neutral_values in _REFUSED.items():
        if name in given and given[name] not in neutral_values:
            raise InputError(
                f"{name} is {shown(given[name])}, but kvext cannot apply that field of OpenAI's "
                f"here: remove it, or rename it if it is your own"
            )
