"""The model that is served, and how any route's request becomes options and a prompt."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvext.arguments import with_arguments
from kvext.checks import INT32_MAX
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.options import Options
from kvext.scheduling.prompts import chat_prompt
from kvext.server.fields import Body
from kvext.server.refusals import Refusal
from kvext.server.request_images import ImageProgress, ServedImages
from kvext.server.response_store import ResponseStore
from kvext.text.chat import ChatPrompt
from kvext.text.guided_schemas import Schema
from kvext.text.messages import Message

# The fields of a body that are search options of the same name.
_SEARCH_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
}


@dataclass(frozen=True)
class Client:
    """Holds the state of one API key. Nothing is shared between keys."""

    key: str = field(repr=False)  # It is empty if the server has no key.
    responses: ResponseStore = field(default_factory=ResponseStore)

    def salt(self, cache_salt: str) -> bytes:
        """Return what keeps a request's pages apart from those of other keys and salts.

        With neither, it is empty as in every other front, so that they share a cache on disk.
        """
        if not self.key and not cache_salt:
            return b""
        return hashlib.sha256(json.dumps([self.key, cache_salt]).encode()).digest()


@dataclass(frozen=True)
class Service:
    """Holds the served model, with the defaults and limits that the command line gave."""

    core: ModelCore
    models: Mapping[str, Options]  # by name: the base model's defaults, and then each adapter's
    default_system: Sequence[Message]
    max_new_tokens: int | None  # for a request that sets no limit
    most_replies: int  # how many replies may be running or waiting
    images: ImageProgress | None = None  # Each request gets a copy of the service with its own.

    def name(self, asked: str | None) -> str:
        """Return the name of the model that a request asks for, or refuse an unknown one."""
        if asked is not None and asked not in self.models:
            message = f"model is {shown(asked)}, but this server has {', '.join(self.models)}"
            raise Refusal(404, message, "model_not_found", "model")
        return asked or next(iter(self.models))

    def options(
        self, client: Client, body: Body, limit: int | None, schema: Schema | None, **own: Any
    ) -> Options:
        """Translate the fields that all bodies have, and a route's own arguments, into options.

        `limit` is the most tokens in a reply, and `schema` is what the reply must fit.
        """
        defaults = self.models[self.name(body.model)]
        arguments = body.model_dump(include=_SEARCH_FIELDS, exclude_none=True)
        if body.top_k == -1:  # This is how other servers turn it off.
            arguments["top_k"] = 0
        if body.top_p == 0:  # OpenAI means the smallest nucleus, but kvext would mean no limit.
            arguments["top_k"] = 1
        if body.seed is not None:
            arguments["random_seed"] = body.seed % 2**53
        if body.ignore_eos:
            arguments["min_length"] = INT32_MAX
        if limit is None:
            limit = self.max_new_tokens or INT32_MAX
        arguments["max_new_tokens"] = limit
        arguments["guidance"] = None if schema is None else ("json_schema", schema)
        options = with_arguments(self.core, defaults, arguments | own)
        return _checked_ending(replace(options, salt=client.salt(body.cache_salt)))

    def chat_prompt(
        self, options: Options, messages: list[Message], **arguments: Any
    ) -> tuple[ChatPrompt, Options]:
        """Return a conversation's prompt and its reply's options, as `Chat.prompt` makes them."""
        if not self.core.chat.templates:
            raise InputError("this model has no chat template: use /v1/completions")
        reader = ServedImages(self.core.vision, options, self.images) if self.images else None
        prompt, options = chat_prompt(
            self.core, options, messages, reader, default_system=self.default_system, **arguments
        )
        return prompt, _checked_ending(options)

    def check_count(self, n_replies: int) -> None:
        if n_replies > self.most_replies:
            raise InputError(
                f"n times the number of prompts is {n_replies}, "
                f"but --max-queue is {self.most_replies}"
            )


def _checked_ending(options: Options) -> Options:
    if options.grammar and options.min_length:
        raise InputError("ignore_eos is true, but a format or a forced call must be able to end")
    return options
