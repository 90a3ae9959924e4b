"""The search options, under onnxruntime-genai's names, and their limits."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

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
from kvext.sampling.candidates import SamplingParams

_MOST_ROWS = 1 << 16
_LIMITS: dict[str, tuple[Any, ...]] = {
    "max_length": (1,),
    "batch_size": (1, _MOST_ROWS),
    "num_beams": (1, 1024),
    "num_return_sequences": (1,),
    "random_seed": (-1, 2**53),  # so that get_search_options, in floats, reports it exactly
    "temperature": (0,),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "repetition_penalty": (1e-6, 1e6),
}


@dataclass(frozen=True)
class SearchOptions:
    max_length: int
    min_length: int = 0
    batch_size: int = 1
    chunk_size: int = 0
    repetition_penalty: float = 1.0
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
    # Scripts set these two. Neither changes a result, here or in onnxruntime-genai.
    diversity_penalty: float = 0.0
    past_present_share_buffer: bool = True

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0 and self.top_k != 1

    @property
    def sampling(self) -> SamplingParams | None:
        limits = SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)
        return limits if self.samples else None

    @property
    def slides(self) -> bool:
        return self.context_overflow == "slide"

    @property
    def n_samples(self) -> int:
        """Of each prompt. A sample is a row of its own, and a beam is not."""
        return self.num_return_sequences if self.num_beams == 1 else 1

    @property
    def n_rows(self) -> int:
        return self.batch_size * self.n_samples

    def check_together(self) -> None:
        """What can be checked only once all the options have been set."""
        if self.num_return_sequences > self.num_beams and (
            self.num_beams > 1 or not self.do_sample
        ):
            raise InputError(
                f"num_return_sequences is {self.num_return_sequences}, but can be at most "
                f"num_beams, which is {self.num_beams}, unless one beam has do_sample=True"
            )
        if (n_rows := self.n_rows * self.num_beams) > _MOST_ROWS:
            factor = "num_beams" if self.num_beams > 1 else "num_return_sequences"
            raise InputError(
                f"batch_size times {factor} is {n_rows}, but the limit is {_MOST_ROWS}"
            )
        if self.slides and self.num_beams > 1:
            raise InputError(f"num_beams is {self.num_beams}, but only one beam can slide")
        if self.slides and self.max_length < 2:
            raise InputError("max_length is 1, but must be at least 2 to slide")
        if self.slides and self.keep_first > (most := (self.max_length - 1) // 2):
            raise InputError(
                f"keep_first is {self.keep_first}, but a slide must leave room: "
                f"with max_length {self.max_length} it can be at most {most}"
            )

    def updated(
        self,
        changes: Mapping[str, Any],
        context_length: int = INT32_MAX,
        vocab_size: int = INT32_MAX,
    ) -> "SearchOptions":
        kinds = {field.name: field.type for field in fields(self)}
        for name in changes.keys() - kinds.keys():
            close = difflib.get_close_matches(name, kinds, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(kinds)}"
            raise InputError(f"{name} is not a search option: {hint}")
        options = replace(
            self, **{name: _checked(name, value, kinds[name]) for name, value in changes.items()}
        )
        if options.max_length > context_length:
            raise InputError(
                f"max_length is {options.max_length}, "
                f"but the model's context holds {context_length} tokens"
            )
        if (last := max(options.logit_bias, default=(0,))[0]) >= vocab_size:
            raise InputError(
                f"logit_bias holds the id {last}, but ids run from 0 to {vocab_size - 1}"
            )
        return options


def _checked_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    """JSON spells the ids as text, and Arrow gives a map as pairs."""
    if isinstance(bias, list | tuple) and all(
        isinstance(p, list | tuple) and len(p) == 2 for p in bias
    ):
        pairs = list(bias)
    else:
        checked_type("logit_bias", bias, Mapping | None, "a dict of numbers by id")
        pairs = list((bias or {}).items())
    found = {}
    for key, value in pairs:
        is_spelt = isinstance(key, str) and key.isdecimal() and len(key) < 11
        token = checked_int("each id of logit_bias", int(key) if is_spelt else key)
        is_ban = isinstance(value, float) and value == -math.inf  # which JSON could not store
        found[token] = checked_float(
            f"logit_bias[{token}]", -1e30 if is_ban else value, -1e30, 1e30
        )
    return tuple(sorted(found.items()))


def _checked(name: str, value: Any, kind: object) -> Any:
    if name == "logit_bias":
        return _checked_bias(value)
    if kind is bool:
        return checked_flag(name, value)
    if kind is str:
        return checked_choice(name, value, ("error", "slide"))
    if name == "repetition_penalty" and checked_float(name, value) == 0:
        return 0.0  # semantic-kernel passes it
    if kind is float:
        return checked_float(name, value, *_LIMITS.get(name, ()))
    return checked_whole(name, value, *_LIMITS.get(name, ()))
