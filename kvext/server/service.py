"""The model that is served, and the options that chats and completions have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvext.arguments import with_arguments
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.options import Options
from kvext.server.bodies import Body, ResponseFormat
from kvext.server.refusals import Refusal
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
class Service:
    """Holds the served model, with the defaults and limits that the command line gave."""

    core: ModelCore
    models: Mapping[str, Options]  # by name: the base model's defaults, and then each adapter's
    default_system: Sequence[Message]
    max_new_tokens: int | None  # for a request that sets no limit
    most_replies: int  # how many replies may be running or waiting

    def name(self, asked: str | None) -> str:
        """Return the name of the model that a request asks for, or refuse an unknown one."""
        if asked is not None and asked not in self.models:
            message = f"model is {shown(asked)}, but this server has {', '.join(self.models)}"
            raise Refusal(404, message, "model_not_found", "model")
        return asked or next(iter(self.models))

    def options(self, body: Body, usual_limit: int, **own_arguments: Any) -> Options:
        """Translate a body's fields, and a route's own arguments, into options.

        A reply may have `usual_limit` tokens if neither the request nor a flag sets a limit.
        """
        defaults = self.models[self.name(body.model)]
        arguments = body.model_dump(include=_SEARCH_FIELDS, exclude_none=True)
        if body.top_k == -1:  # This is how other servers turn it off.
            arguments["top_k"] = 0
        if body.top_p == 0:  # OpenAI means the smallest nucleus, but kvext would mean no limit.
            arguments["top_k"] = 1
        if body.seed is not None:
            arguments["random_seed"] = body.seed % 2**53
        arguments["max_new_tokens"] = body.max_tokens
        if body.max_tokens is None:
            arguments["max_new_tokens"] = self.max_new_tokens or usual_limit
        arguments["stop"] = body.stop
        arguments["guidance"] = _guidance(body.response_format)
        return with_arguments(self.core, defaults, arguments | own_arguments)

    def check_count(self, n_replies: int) -> None:
        if n_replies > self.most_replies:
            raise InputError(
                f"n times the number of prompts is {n_replies}, "
                f"but --max-queue is {self.most_replies}"
            )


def _guidance(form: ResponseFormat) -> tuple[str, Any] | None:
    if (form.type == "json_schema") != bool(form.json_schema):
        raise InputError(
            "response_format must have a json_schema if, and only if, that is its type"
        )
    if form.json_schema:
        return "json_schema", form.json_schema.definition
    return ("json_schema", {"type": "object"}) if form.type == "json_object" else None
