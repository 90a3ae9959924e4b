"""The state of `kvext chat`: its messages, and a generator that is kept in step with them."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvext.adapters import Adapters
from kvext.cache.row import common_prefix
from kvext.checks import INT32_MAX
from kvext.cli import progress, replies
from kvext.cli.flags import new_generator
from kvext.errors import InputError
from kvext.generator import (
    image_reader,
    images_in,
    load_with_notes,
    save_with_notes,
    set_speculation,
)
from kvext.model import Model, core_of
from kvext.options import most_keep_first
from kvext.saving import state_file
from kvext.text.chat import ChatPrompt
from kvext.text.chat_images import GivenImage, ImageMarks
from kvext.text.messages import Message, checked_messages
from kvext.text.reply import Reply
from kvext.vision.pictures import Picture

# To find where the context last slid to, this many cached tokens are searched for in the prompt.
_N_TOKENS_TO_MATCH = 32
# The messages are saved in a safetensors header, which cannot be read if it is over 100 MB.
_MOST_SAVED_BYTES = 90_000_000


class Conversation:
    """A chat's history, and a generator that computes only what has changed in it."""

    def __init__(self, model: Model, system: list[Message], options: dict[str, Any]) -> None:
        self._model = model
        self._core = core_of(model)
        if not self._core.chat.templates:
            raise InputError("this model has no chat template: use `kvext generate`")
        self._system = system
        self.history: list[Message] = []
        self.next_images: list[dict[str, Any]] = []  # as parts of the user's next message
        self._adapters: Adapters | None = None
        self._speculation: dict[str, Any] = {}

        max_length = self._core.with_search_options(self._core.defaults, options).max_length
        n_system = len(self._opening(system))
        if n_system > most_keep_first(max_length):
            raise InputError(
                f"the system prompt has {n_system} tokens, but must take less than half of the "
                f"context of {max_length}, so that a long chat can keep it: give a shorter "
                f"--system, or a --max-length of at least {2 * n_system + 1}"
            )
        options = options | {"context_overflow": "slide", "keep_first": n_system}
        self._generator = new_generator(model, **options)
        self._options = self._core.defaults.with_search_options(options)

    @property
    def max_length(self) -> int:
        return self._options.max_length

    def set_adapter(self, adapters: Adapters, name: str) -> None:
        self._generator.set_active_adapter(adapters, name)
        self._adapters = adapters  # `load` finds a saved chat's adapter only while these are alive

    def set_speculation(self, options: dict[str, Any]) -> None:
        set_speculation(self._generator, options)
        self._speculation = options

    def add_image(self, path: str) -> None:
        """Keep a copy of a file for the next message, so that a saved chat needs no other file."""
        self._core.vision.syntax  # noqa: B018  (This raises now if the model takes no images.)
        picture = Picture(GivenImage(f"{path:.200}", Path(path)))
        # Encoding it now reports a bad image here. Otherwise every later message would fail.
        image_reader(self._generator).read(
            [GivenImage(picture.name, picture.content)], self.max_length
        )
        self.next_images.append({"type": "image_url", "image_url": {"url": picture.data_url()}})

    def next_message(self, text: str) -> Message:
        parts = [*self.next_images, {"type": "text", "text": text}]
        return {"role": "user", "content": parts if self.next_images else text}

    def prompt(self, messages: list[Message], max_new_tokens: int) -> ChatPrompt:
        """Return the prompt for the messages, without its oldest tokens if it is too long."""
        # The conversation may outgrow the context, but its last message must fit.
        n_last = len(self._whole_prompt(self._system, messages[-1:], self.max_length).tokens)
        prompt = self._whole_prompt(self._system, messages)
        if len(prompt.tokens) + max_new_tokens >= self.max_length:
            prompt = self._with_system_first(prompt, messages)
        if len(prompt.tokens) < self.max_length:
            return prompt
        if n_last >= self.max_length:
            raise InputError(
                f"the prompt has {n_last} tokens, but the context holds {self.max_length}"
            )
        # `keep_first` may reach into the first message, and must not keep a part of an image.
        first_image = prompt.images[0][0] if prompt.images else INT32_MAX
        first = prompt.tokens[: min(self._options.keep_first, first_image)]
        return _joined(first, prompt, self._start_of_tail(prompt.tokens, n_last))

    def new_reply(self, prompt: ChatPrompt, max_new_tokens: int) -> Reply:
        return Reply(self._core.codec, prompt.tokens, max_new_tokens, (), prompt)

    def print_reply(self, prompt: ChatPrompt, reply: Reply) -> None:
        """Rewind to where the generator and the prompt differ, append the rest, and answer."""
        n_kept = common_prefix(self._generator.get_sequence(0).tolist(), prompt.tokens)
        # Two images of one size have the same ids, so their contents are compared too.
        held = [(span.start, span.size, span.image.digest) for span in images_in(self._generator)]
        wanted = [(start, len(image.vectors), image.digest) for start, image in prompt.images]
        for one, other in itertools.zip_longest(held, wanted, fillvalue=(INT32_MAX, 0, b"")):
            if one != other:
                n_kept = min(n_kept, one[0], other[0])
        self._generator.rewind_to(n_kept)
        if n_kept < len(prompt.tokens):
            rest = _joined([], prompt, n_kept)
            progress.prefill(self._generator, rest.tokens, rest.images)
        replies.print_reply(self._generator, reply)

    def save(self, path: str) -> None:
        if state_file.is_another_file(path):
            raise InputError(f"{path} exists and is no saved chat: choose another name")
        notes = {"system": self._system, "history": self.history}
        n_bytes = len(json.dumps(notes))
        if n_bytes > _MOST_SAVED_BYTES:
            raise InputError(
                f"the messages and their images take {n_bytes} bytes, "
                f"but a saved chat may have {_MOST_SAVED_BYTES}"
            )
        save_with_notes(self._generator, path, notes)

    def load(self, path: str) -> None:
        generator, notes = load_with_notes(self._model, path)
        assert generator.search
        options = generator.search.options
        if "history" not in notes or options.n_rows > 1:
            raise InputError(f"{path} holds a generator, but no chat")
        system = checked_messages(notes.values.get("system"), ImageMarks())
        history = notes.values["history"]
        checked_messages(history, ImageMarks())
        # The file may keep fewer tokens in a slide than its system prompt has.
        keep_first = min(len(self._opening(system)), most_keep_first(options.max_length))
        generator.set_search_options(keep_first=keep_first)
        # Speculation changes no text, so this run's applies in place of the file's.
        set_speculation(generator, {"ngram_size": 0} | self._speculation)
        self._system = system
        self.history = history
        self._generator = generator
        self._options = generator.search.options

    def _whole_prompt(
        self, system: list[Message], messages: list[Message], max_length: int = INT32_MAX
    ) -> ChatPrompt:
        reader = image_reader(self._generator)
        return self._core.chat.prompt(
            messages, max_length=max_length, default_system=system, image_reader=reader
        )

    def _tokens(self, system: list[Message], messages: list[Message]) -> list[int]:
        return self._core.chat.prompt(messages, max_length=INT32_MAX, default_system=system).tokens

    def _opening(self, system: list[Message]) -> list[int]:
        """Return the tokens that come before the text of the first message."""
        one = self._tokens(system, [{"role": "user", "content": "a"}])
        other = self._tokens(system, [{"role": "user", "content": "1"}])
        return one[: common_prefix(one, other)]

    def _with_system_first(self, prompt: ChatPrompt, messages: list[Message]) -> ChatPrompt:
        """Return the prompt with its system prompt at the start, which is what a slide keeps.

        Some of Mistral's templates move it into the last message.
        """
        opening = self._opening(self._system)
        # The first message may merge with the opening's last token.
        if common_prefix(opening, prompt.tokens) >= len(opening) - 1:
            return prompt
        bare = self._whole_prompt([], messages)
        return _joined(opening, bare, common_prefix(self._opening([]), bare.tokens))

    def _start_of_tail(self, tokens: list[int], n_last: int) -> int:
        """Return where a tail starts that fits in the context after the first `keep_first` tokens.

        If it can, the tail starts where the generator's own tail does, so that its K/V is reused.
        `n_last` is the length of a prompt with only the last message, which the tail must hold.
        """
        max_length = self.max_length
        keep_first = self._options.keep_first
        earliest_start = len(tokens) - (max_length - 1 - keep_first)
        latest_start = len(tokens) - max(max_length // 2, n_last - keep_first)

        start = latest_start
        n_to_match = min(_N_TOKENS_TO_MATCH, max_length // 2)
        cached = self._generator.get_sequence(0)[keep_first : keep_first + n_to_match]
        if cached.size:
            searched = tokens[earliest_start : latest_start + cached.size]
            matches = np.flatnonzero((sliding_window_view(searched, cached.size) == cached).all(1))
            if matches.size:
                start = earliest_start + int(matches[0])
        return start


def _joined(first: list[int], prompt: ChatPrompt, start: int) -> ChatPrompt:
    """Return `first`, and then the prompt from `start` on, without any image that `start` cuts."""
    for index, image in prompt.images:
        if index < start:
            start = max(start, index + len(image.vectors))
    shift = len(first) - start
    images = tuple((index + shift, image) for index, image in prompt.images if index >= start)
    return replace(prompt, tokens=first + prompt.tokens[start:], images=images)
