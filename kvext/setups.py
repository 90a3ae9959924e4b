"""From a caller's guidance and speculation arguments to a request's setup."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvext.checks import checked_flag, checked_text, checked_type, checked_whole
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.search.guidance import Grammar
from kvext.search.speculation import MOST_DRAFT_TOKENS, MOST_NGRAM_SIZE, Speculation


def grammar_for(
    model: ModelCore, kind: Any, data: Any, skips_forced: Any = False
) -> Grammar | None:
    """Two empty strings are no grammar."""
    checked_type("type", kind, str, "a string")
    if kind == "json_schema" and isinstance(data, dict):
        try:
            data = json.dumps(data)
        except (TypeError, ValueError) as error:
            raise InputError(f"the json_schema is not valid: {error}") from error
    checked_text("data", data)
    skips_forced = checked_flag("enable_ff_tokens", skips_forced)
    if bool(kind) != bool(data):
        raise InputError("set_guidance needs both type and data, or neither")
    return model.grammar(kind, data, skips_forced) if kind else None


def speculation_for(model: ModelCore, old: Speculation, changes: Mapping[str, Any]) -> Speculation:
    """`draft_model` is a ModelCore or None here."""
    limits = {"ngram_size": (0, MOST_NGRAM_SIZE), "max_draft_tokens": (1, MOST_DRAFT_TOKENS)}
    for name in changes.keys() - {*limits, "draft_model"}:
        raise InputError(
            f"{shown(name)} is not a speculative option: there are {', '.join(limits)}, draft_model"
        )
    sizes: dict[str, Any] = {
        n: checked_whole(n, changes[n], *limits[n]) for n in limits if n in changes
    }
    new = replace(old, **sizes)
    if "draft_model" not in changes:
        return new
    checked_type(
        "draft_model", small := changes["draft_model"], ModelCore | None, "a kvext.Model or None"
    )
    if small is not None and small.vocab_size != model.vocab_size:
        raise InputError(
            f"draft_model has a vocabulary of {small.vocab_size} ids, "
            f"but must have the model's {model.vocab_size}"
        )
    return replace(new, draft_runtime=small and small.runtime)
