"""From a prompt, with whatever options it has of its own, to a job."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from kvext.checks import (
    checked_int,
    checked_items,
    checked_row_of_ids,
    checked_text,
    checked_type,
    checked_whole,
)
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.scheduling.scheduler import Job
from kvext.search.options import SearchOptions
from kvext.search.randomness import RandomStream
from kvext.search.request import Request, Setup
from kvext.search.sequence import Sequence
from kvext.setups import grammar_for, speculation_for
from kvext.text.lengths import check_characters
from kvext.text.messages import Message
from kvext.text.reply import Reply
from kvext.text.stop_strings import checked_stop

DEFAULT_BATCH_SIZE = 32
_MOST_LOGPROBS = 1024
OF_THE_WHOLE_BATCH = ("batch_size", "chunk_size")
# What a line of a file or a row of a dataset may set for itself.
OWN_OPTIONS = frozenset(
    {"max_new_tokens", "stop", "guidance", "speculation", "adapter"}
    | {f.name for f in fields(SearchOptions)}
)


def own_options(record: Mapping[str, Any], adapters: Any) -> dict[str, Any]:
    """Null counts as absent, because a dataset's columns are there for every row. A record names
    its adapter among `adapters`."""

    def present(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    own = present({name: record[name] for name in OWN_OPTIONS & record.keys()})
    own |= {name: present(value) for name, value in own.items() if isinstance(value, dict)}
    if "adapter" in own:
        own["adapter"] = adapters, own["adapter"]
    return own


def one_beam_options(
    old: SearchOptions, changes: Mapping[str, Any], context_length: int, vocab_size: int
) -> SearchOptions:
    options = old.updated(changes, context_length, vocab_size)
    for name in "num_beams", "num_return_sequences":
        if (count := getattr(options, name)) > 1:
            raise InputError(f"{name} is {count}, but many prompts are run with only 1 each")
    options.check_together()
    return options


@dataclass(frozen=True)
class Terms:
    """All that decides how a prompt is continued. A prompt's own replace the call's."""

    model: ModelCore
    setup: Setup
    max_new_tokens: int = 64
    stop: tuple[str, ...] = ()
    n_logprobs: int | None = None
    system: tuple[Message, ...] = ()  # goes before messages that have none of their own
    adds_special: bool = False  # whether a text gets the tokenizer's BOS
    spelt: frozenset[str] = frozenset()  # special tokens that a reply's text shows

    @classmethod
    def of_call(cls, model: ModelCore, options: Mapping[str, Any]) -> "Terms":
        return cls(model, model.default_setup()).updated(
            {"batch_size": DEFAULT_BATCH_SIZE, **options}
        )

    def updated(self, changes: Mapping[str, Any]) -> "Terms":
        model, setup, rest = self.model, self.setup, dict(changes)
        limit = checked_whole("max_new_tokens", rest.pop("max_new_tokens", self.max_new_tokens))
        if stop := tuple(checked_stop(rest.pop("stop", self.stop))):
            model.codec  # noqa: B018  (raises now if the model has no tokenizer)
        if (n_logprobs := rest.pop("logprobs", self.n_logprobs)) is not None:
            n_logprobs = checked_int("logprobs", n_logprobs, high=_MOST_LOGPROBS)
        if "guidance" in rest:
            setup = replace(
                setup,
                grammar=grammar_for(
                    model,
                    *_pair("guidance", rest.pop("guidance"), "a type and its data") or ("", ""),
                ),
            )
        if "adapter" in rest:
            named = _pair("adapter", rest.pop("adapter"), "a kvext.Adapters and a name")
            setup = replace(setup, adapter=model.adapter(*named) if named else model.own_adapter)
        if "speculation" in rest:
            checked_type(
                "speculation", asked := rest.pop("speculation"), Mapping | None, "a dict or None"
            )
            asked = {"ngram_size": 0, "draft_model": None} if asked is None else asked
            setup = replace(setup, speculation=speculation_for(model, setup.speculation, asked))
        setup = replace(
            setup,
            options=one_beam_options(setup.options, rest, model.context_length, model.vocab_size),
        )
        return replace(self, setup=setup, max_new_tokens=limit, stop=stop, n_logprobs=n_logprobs)

    def job(self, prompt: Any, index: int) -> Job:
        """From a text, ids, or a dict. `index` chooses among the call's seed's random streams."""
        if not isinstance(prompt, Mapping):
            return self.job_of_ids(
                ids_of(self.model, "the prompt", prompt, self.adds_special), index
            )
        own = dict(prompt)
        for name in own:
            checked_type("each key of a prompt", name, str, "a string")
            if name in OF_THE_WHOLE_BATCH:
                raise InputError(f"{name} is one for the whole batch, so a prompt cannot set it")
        text, messages = own.pop("prompt", None), own.pop("messages", None)
        if (text is None) == (messages is None):
            raise InputError('it must hold either "prompt" or "messages"')
        terms = self.updated(own) if own else self
        tokens = (
            self._chat_ids(messages)
            if text is None
            else ids_of(self.model, "the prompt", text, self.adds_special)
        )
        return terms.job_of_ids(tokens, 0 if "random_seed" in own else index)

    def _chat_ids(self, messages: Any) -> list[int]:
        if not self.model.chat.templates:
            raise InputError('this model has no chat template: give a "prompt"')
        return self.model.chat.prompt(
            messages, max_length=self.setup.options.max_length, default_system=self.system
        ).tokens

    def check_prompt(self, tokens: list[int]) -> None:
        options = self.setup.options
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= options.max_length:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, but must leave room for more "
                f"within max_length, which is {options.max_length}"
            )

    def job_of_ids(self, tokens: list[int], index: int) -> Job:
        self.check_prompt(tokens)
        options = self.setup.options
        with self.setup.runtime.exclusive():
            sequence = Sequence(self.setup.runtime.rows)
        sequence.extend(tokens)
        request = Request(self.setup, RandomStream.of_row(options.random_seed, index), sequence)
        reply = Reply(self.model.codec_if_any(), tokens, self.max_new_tokens, self.stop, self.spelt)
        return Job(request, reply, self.n_logprobs)


def _pair(name: str, value: Any, described: str) -> list[Any]:
    """Empty for None."""
    checked_type(name, value, tuple | list | None, f"a pair of {described}, or None")
    if value is not None and len(value) != 2:
        raise InputError(f"{name} is {shown(value)}, but must be {described}")
    return list(value or ())


def ids_of(model: ModelCore, name: str, given: Any, add_special: bool = False) -> list[int]:
    if isinstance(given, str):
        check_characters(name, len(given), model.context_length)
        given = model.codec.encode(checked_text(name, given), add_special)
    else:
        checked_items(name, given, "text or ids")
    return checked_row_of_ids(name, given, model.vocab_size)
