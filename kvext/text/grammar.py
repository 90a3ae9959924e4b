"""Compiles a JSON schema, a regular expression or a Lark grammar with llguidance."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kvext.checks import ceil_div, checked_choice
from kvext.errors import InputError, import_extra
from kvext.text.guided_schemas import with_compiler_options

# Without this bound, a model that would rather not write JSON writes whitespace until its limit.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_ASKS_FOR_NO_WHITESPACE = re.compile(r"""(?<!\\)"whitespace_flexible"\s*:\s*false""")

_COMPILERS = {
    "json_schema": "grammar_from_json_schema",
    "regex": "grammar_from_regex",
    "lark_grammar": "grammar_from_lark",
}


@dataclass(frozen=True)
class Grammar:
    """Holds a grammar that has been compiled for one model's vocabulary."""

    kind: str
    text: str
    skips_forced: bool  # whether a token that the grammar forces is taken without logits
    start: Any  # a matcher that has consumed nothing
    n_mask_words: int  # The matcher's vocabulary may be larger than the model's.
    special_ids: frozenset[int]  # Appending one of these ends a turn, so the grammar starts again.
    call_starts: tuple[int, ...] = ()  # the ids that open a tool call, if a call is optional


def with_bounded_whitespace(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON schema that has our defaults, for use inside a Lark grammar."""
    if _ASKS_FOR_NO_WHITESPACE.search(json.dumps(schema)):
        return schema
    return with_compiler_options(schema, _JSON_DEFAULTS)


def compile_grammar(
    kind: str, text: str, skips_forced: bool, vocabulary: Any, special_ids: frozenset[int]
) -> Grammar:
    checked_choice("the guidance type", kind, tuple(_COMPILERS))
    matcher_class = import_extra("llguidance", "guidance").LLMatcher
    arguments: list[Any] = [text]
    # Our default would override a schema's own wish for no whitespace.
    if kind == "json_schema" and not _ASKS_FOR_NO_WHITESPACE.search(text):
        arguments.append(_JSON_DEFAULTS)
    try:
        compiled = getattr(matcher_class, _COMPILERS[kind])(*arguments)
        matcher = matcher_class(vocabulary, compiled, log_level=0)
    except ValueError as error:
        raise InputError(f"the {kind} is not valid: {error}") from error
    if matcher.is_error():
        raise InputError(f"the {kind} is not valid: {matcher.get_error()}")
    n_mask_words = ceil_div(vocabulary.vocab_size, 32)
    return Grammar(kind, text, skips_forced, matcher, n_mask_words, special_ids)
