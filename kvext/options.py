"""The one record of how a prompt is continued, and the limits of its search options."""

import difflib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from typing import Any

import numpy as np

from kvext.checks import (
    INT32_MAX,
    checked_choice,
    checked_flag,
    checked_float,
    checked_int,
    checked_type,
    checked_whole,
)
from kvext.errors import InputError
from kvext.genai import IGNORED_OPTIONS, ignored_options
from kvext.nn.adapter import Adapter
from kvext.runtime.runtime import Runtime
from kvext.sampling.candidates import SamplingParams
from kvext.sampling.processing import LARGEST_BIAS, Additions
from kvext.text.grammar import Grammar

MOST_DRAFT_TOKENS = 16
MOST_NGRAM_SIZE = 16
MOST_ROWS = 1 << 16
# The lowest value of an option and, if it has one, the highest.
_LIMITS: dict[str, tuple[Any, ...]] = {
    "max_length": (1,),
    "batch_size": (1, MOST_ROWS),
    "num_beams": (1, 1024),
    "num_return_sequences": (1,),
    "random_seed": (-1, 2**53),  # so that get_search_options, in floats, reports it exactly
    "temperature": (0,),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
}
_REPETITION_PENALTY_LIMITS = 1e-6, 1e6


@dataclass(frozen=True)
class Options:
    """Says how a prompt is continued. Every front translates its own arguments into this."""

    # The search options, under onnxruntime-genai's names.
    max_length: int
    min_length: int = 0
    batch_size: int = 1
    chunk_size: int = 0
    repetition_penalty: float = 1.0  # Both 0 and 1 turn it off.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    random_seed: int = -1
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = True
    context_overflow: str = "error"
    keep_first: int = 0

    # The fields from here on are no search options: each has a call or an argument of its own.
    grammar: Grammar | None = None
    adapter: Adapter | None = None
    salt: bytes = b""  # Only prompts that have the same salt share pages.
    # Speculation drafts with the draft model if there is one, and otherwise from n-grams.
    draft_runtime: Runtime | None = None
    ngram_size: int = 0
    max_draft_tokens: int = 8

    # These apply where a prompt gets one reply, as it does in a scheduler.
    max_new_tokens: int = INT32_MAX
    stop: tuple[str, ...] = ()
    n_logprobs: int | None = None  # how many of the best ids to report; None reports none
    given_names: frozenset[str] = frozenset()  # the search options that are not just defaults

    @functools.cached_property
    def sampling(self) -> SamplingParams | None:
        """The sampling parameters, or None if the best token is taken."""
        if self.do_sample and self.temperature > 0 and self.top_k != 1:
            return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)
        return None

    @functools.cached_property
    def biases(self) -> Additions:
        """The ids and the values of `logit_bias`."""
        ids = np.array([token for token, _ in self.logit_bias], np.int64)
        values = np.array([value for _, value in self.logit_bias], np.float32)
        return ids, values

    @functools.cached_property
    def slides(self) -> bool:
        return self.context_overflow == "slide"

    @functools.cached_property
    def speculates(self) -> bool:
        return bool(self.ngram_size or self.draft_runtime)

    @property
    def n_samples(self) -> int:
        """How many rows each prompt gets. A sample is a row of its own, but a beam is not."""
        return self.num_return_sequences if self.num_beams == 1 else 1

    @property
    def n_rows(self) -> int:
        return self.batch_size * self.n_samples

    def search_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SEARCH_OPTIONS}

    def with_search_options(
        self,
        changes: Mapping[str, Any],
        context_length: int = INT32_MAX,
        vocab_size: int = INT32_MAX,
    ) -> "Options":
        """Return these options with the changes, each of which is checked on its own."""
        ignored = ignored_options(changes)
        checked = {
            name: _checked(name, value) for name, value in changes.items() if name not in ignored
        }
        options = replace(self, **checked)
        if options.max_length > context_length:
            raise InputError(
                f"max_length is {options.max_length}, "
                f"but the model's context holds {context_length} tokens"
            )
        highest_id = options.logit_bias[-1][0] if options.logit_bias else 0
        if highest_id >= vocab_size:
            raise InputError(
                f"logit_bias holds the id {highest_id}, but ids run from 0 to {vocab_size - 1}"
            )
        return options

    def check_together(self) -> None:
        """Raise if options contradict each other, which can be told only once all are set."""
        has_beams = self.num_beams > 1
        if self.num_return_sequences > self.num_beams and (has_beams or not self.do_sample):
            raise InputError(
                f"num_return_sequences is {self.num_return_sequences}, but can be at most "
                f"num_beams, which is {self.num_beams}, unless one beam has do_sample=True"
            )
        n_rows = self.n_rows * self.num_beams
        if n_rows > MOST_ROWS:
            factor = "num_beams" if has_beams else "num_return_sequences"
            raise InputError(f"batch_size times {factor} is {n_rows}, but the limit is {MOST_ROWS}")
        if has_beams and self.speculates:
            raise InputError(f"num_beams is {self.num_beams}, but speculation needs one beam")
        if self.slides:
            self._check_slide()

    def _check_slide(self) -> None:
        if self.num_beams > 1:
            raise InputError(f"num_beams is {self.num_beams}, but only one beam can slide")
        if self.max_length < 2:
            raise InputError("max_length is 1, but must be at least 2 to slide")
        most = most_keep_first(self.max_length)
        if self.keep_first > most:
            raise InputError(
                f"keep_first is {self.keep_first}, but a slide must leave room: "
                f"with max_length {self.max_length} it can be at most {most}"
            )


# The type of each search option, by its name. They are the fields that come before the grammar.
SEARCH_OPTIONS = {
    each.name: each.type for each in takewhile(lambda each: each.name != "grammar", fields(Options))
}


def most_keep_first(max_length: int) -> int:
    """Return the largest `keep_first` that leaves a slide enough room."""
    return (max_length - 1) // 2


def _checked(name: str, value: Any) -> Any:
    if name not in SEARCH_OPTIONS:
        known = [*SEARCH_OPTIONS, *IGNORED_OPTIONS]
        close = ["random_seed"] if name == "seed" else difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise InputError(f"{name} is not a search option: {hint}")
    if name == "logit_bias":
        return _checked_bias(value)
    if name == "context_overflow":
        return checked_choice(name, value, ("error", "slide"))
    if name == "repetition_penalty":
        return _checked_repetition_penalty(value)
    if SEARCH_OPTIONS[name] is bool:
        return checked_flag(name, value)
    check = checked_float if SEARCH_OPTIONS[name] is float else checked_whole
    return check(name, value, *_LIMITS.get(name, ()))


def _checked_repetition_penalty(value: Any) -> float:
    penalty = checked_float("repetition_penalty", value)
    low, high = _REPETITION_PENALTY_LIMITS
    if penalty == 0:
        return 0.0  # semantic-kernel passes this when it wants no penalty.
    if not low <= penalty <= high:
        raise InputError(
            f"repetition_penalty is {value}, but must be from {low:g} to {high:g}, or 0 for none"
        )
    return penalty


def _checked_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    """Return the ids and their biases, in the order of the ids.

    JSON spells the ids as text, and Arrow gives a map as a list of pairs.
    """
    is_pairs = isinstance(bias, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in bias
    )
    if not is_pairs:
        checked_type("logit_bias", bias, Mapping | None, "a dict of numbers by id")
        bias = (bias or {}).items()
    found = {}
    for key, value in bias:
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 11
        token = checked_int("each id of logit_bias", int(key) if is_digits else key)
        if isinstance(value, float) and value == -math.inf:
            value = -LARGEST_BIAS  # JSON, in which options are saved, has no infinity.
        found[token] = checked_float(f"logit_bias[{token}]", value, -LARGEST_BIAS, LARGEST_BIAS)
    return tuple(sorted(found.items()))
