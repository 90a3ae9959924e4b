"""Translates the arguments that the fronts share into the options record, and checks them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvext.checks import checked_flag, checked_int, checked_text, checked_type, checked_whole
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.options import MOST_DRAFT_TOKENS, MOST_NGRAM_SIZE, Options
from kvext.text.stop_strings import checked_stop

DEFAULT_BATCH_SIZE = 32
# A scheduler has one value of these, so a single prompt or turn cannot set them.
BATCH_OPTIONS = ("batch_size", "chunk_size")
# A front that gives one reply to a prompt starts from these, whatever the model's defaults are.
ONE_REPLY = {"num_beams": 1, "num_return_sequences": 1}
_MOST_LOGPROBS = 1024
_SPECULATION_LIMITS = {
    "ngram_size": (0, MOST_NGRAM_SIZE),
    "max_draft_tokens": (1, MOST_DRAFT_TOKENS),
}
# For each sampling parameter, the values that turn it off or that ask for the best token.
_NEUTRAL_VALUES = {"temperature": (0,), "top_k": (0, 1), "top_p": (0, 1), "min_p": (0,)}


def with_guidance(
    core: ModelCore, options: Options, kind: Any, data: Any, skips_forced: Any = False
) -> Options:
    """Return the options with that grammar. Two empty strings stand for no grammar."""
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
    return replace(options, grammar=core.grammar(kind, data, skips_forced) if kind else None)


def with_speculation(core: ModelCore, options: Options, changes: Mapping[str, Any]) -> Options:
    checked: dict[str, Any] = {}
    for name, value in changes.items():
        if name in _SPECULATION_LIMITS:
            checked[name] = checked_whole(name, value, *_SPECULATION_LIMITS[name])
        elif name == "draft_model":
            checked["draft_runtime"] = None if value is None else _draft_core(core, value).runtime
        else:
            known = ", ".join([*_SPECULATION_LIMITS, "draft_model"])
            raise InputError(f"{shown(name)} is not a speculative option: there are {known}")
    return replace(options, **checked)


def _draft_core(core: ModelCore, model: Any) -> ModelCore:
    draft = getattr(model, "core", None)
    # Generators and their like have a core too, but only a model has a vocabulary's size.
    if not (isinstance(draft, ModelCore) and hasattr(model, "vocab_size")):
        raise TypeError(f"draft_model must be a kvext.Model or None, not {type(model).__name__}")
    if draft.vocab_size != core.vocab_size:
        raise InputError(
            f"draft_model has a vocabulary of {draft.vocab_size} ids, "
            f"but must have the model's {core.vocab_size}"
        )
    return draft


def batch_options(core: ModelCore, arguments: Mapping[str, Any]) -> Options:
    """Return the options for all the prompts of one scheduler."""
    defaults = core.defaults.with_search_options(ONE_REPLY)
    return with_arguments(core, defaults, {"batch_size": DEFAULT_BATCH_SIZE, **arguments})


def with_arguments(core: ModelCore, options: Options, arguments: Mapping[str, Any]) -> Options:
    """Return the options with any of `generate_many`'s keyword arguments applied."""
    check_limit_name(arguments)
    search = {}
    for name, value in arguments.items():
        if name == "max_new_tokens":
            options = replace(options, max_new_tokens=checked_whole(name, value))
        elif name == "stop":
            options = replace(options, stop=tuple(checked_stop(value)))
        elif name == "logprobs":
            count = None if value is None else checked_int(name, value, high=_MOST_LOGPROBS)
            options = replace(options, n_logprobs=count)
        elif name == "guidance":
            kind, data = _pair(name, value, "a type and its data") or ("", "")
            options = with_guidance(core, options, kind, data)
        elif name == "adapter":
            named = _pair(name, value, "a kvext.Adapters and a name")
            adapter = core.adapter(*named) if named else core.defaults.adapter
            options = replace(options, adapter=adapter)
        elif name == "speculation":
            checked_type(name, value, Mapping | None, "a dict or None")
            turned_off = {"ngram_size": 0, "draft_model": None}
            options = with_speculation(core, options, turned_off if value is None else value)
        else:
            search[name] = value
    options = with_given_options(core, options, search)
    if "do_sample" not in options.given_names and sampling_parameters_given(options):
        options = replace(options, do_sample=True)
    if options.stop:
        core.codec  # noqa: B018  (This raises now if the model has no tokenizer.)
    check_one_beam(options)
    return options


def with_given_options(core: ModelCore, options: Options, given: Mapping[str, Any]) -> Options:
    """Return the options with those search options applied, and noted as the caller's own."""
    options = core.with_search_options(options, given)
    return replace(options, given_names=options.given_names.union(given))


def sampling_parameters_given(options: Options) -> dict[str, float]:
    """Return the parameters that the caller gave, and that have an effect only with sampling."""
    return {
        name: getattr(options, name)
        for name, neutral in _NEUTRAL_VALUES.items()
        if name in options.given_names and getattr(options, name) not in neutral
    }


def check_limit_name(arguments: Mapping[str, Any]) -> None:
    """Refuse OpenAI's names for `max_new_tokens`, and say which name to use."""
    for name in "max_tokens", "max_completion_tokens":
        if name in arguments:
            raise InputError(f"{name} is not an option: did you mean max_new_tokens?")


def check_one_beam(options: Options) -> None:
    """Raise unless a scheduler can run prompts with these options."""
    for name in ONE_REPLY:
        count = getattr(options, name)
        if count > 1:
            raise InputError(f"{name} is {count}, but many prompts are run with only 1 each")
    options.check_together()


def _pair(name: str, value: Any, described: str) -> list[Any]:
    """Return the two items of a pair, or no items for None."""
    checked_type(name, value, tuple | list | None, f"a pair of {described}, or None")
    if value is not None and len(value) != 2:
        raise InputError(f"{name} is {shown(value)}, but must be {described}")
    return list(value or ())
