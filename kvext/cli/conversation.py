"""A generator that follows a list of messages, computing only what has changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvext.cache.planner import common_prefix
from kvext.cli.flags import new_generator
from kvext.errors import InputError
from kvext.generator import load_with_notes, save_with_notes
from kvext.model import Model, core_of
from kvext.saving import state_file
from kvext.text.chat import Message, checked_messages
from kvext.text.lengths import check_characters

_LANDMARK = 32  # tokens by which the place of the last slide is found again


class Conversation:
    def __init__(self, model: Model, system: list[Message], options: dict[str, Any]) -> None:
        self._model, self._system = model, system
        self._chat, defaults = core_of(model).chat, core_of(model).search_defaults
        if not self._chat.templates:
            raise InputError("this model has no chat template: use `kvext generate`")
        self.history: list[Message] = []
        opening = common_prefix(*(self._encode([{"role": "user", "content": c}]) for c in "a1"))
        limit = options.get("max_length", defaults.max_length)
        slide = {"context_overflow": "slide", "keep_first": min(opening, max(limit, 0) // 4)}
        self._generator = new_generator(model, **options, **slide)
        self._options = defaults.updated(options | slide)

    @property
    def max_length(self) -> int:
        return self._options.max_length

    def reply(self, messages: list[Message], max_new_tokens: int) -> Iterator[str]:
        """Rewind to where the sequence and the prompt part, append the rest, and stream."""
        check_characters("the message", len(messages[-1]["content"]), self.max_length)
        held = self._generator.get_sequence(0).tolist()
        prompt = self._window(messages, held)
        self._generator.rewind_to(n_kept := common_prefix(held, prompt))
        if n_kept < len(prompt):
            self._generator.append_tokens(prompt[n_kept:])
        return self._generator.stream(max_new_tokens)

    def save(self, path: str) -> None:
        if state_file.is_another_file(path):
            raise InputError(f"{path} exists and is no saved chat: choose another name")
        save_with_notes(self._generator, path, {"system": self._system, "history": self.history})

    def load(self, path: str) -> None:
        generator, options, notes = load_with_notes(self._model, path)
        if "history" not in notes or options.n_rows > 1:
            raise InputError(f"{path} holds a generator, but no chat")
        system, history = (checked_messages(notes.values.get(k)) for k in ("system", "history"))
        self._system, self.history = system, history
        self._generator, self._options = generator, options

    def _encode(self, messages: list[Message]) -> list[int]:
        return self._chat.encode(self._system + messages)

    def _window(self, messages: list[Message], held: list[int]) -> list[int]:
        """The prompt, without what slides have dropped from it."""
        options, prompt = self._options, self._encode(messages)
        limit, first = options.max_length, options.keep_first
        if len(prompt) < limit:
            return prompt
        if (n_alone := len(self._encode(messages[-1:]))) >= limit:
            raise InputError(f"the prompt has {n_alone} tokens, but the context holds {limit}")
        latest = len(prompt) - max(limit // 2, n_alone - first)
        earliest = len(prompt) + first - limit + 1
        landmark = held[first:][: min(_LANDMARK, limit // 2)] or [-1]
        places = sliding_window_view(prompt[earliest : latest + len(landmark)], len(landmark))
        found = np.flatnonzero((places == landmark).all(1))
        return prompt[:first] + prompt[earliest + found[0] if found.size else latest :]
