"""The model that is served, and what the fields that chats and completions share mean to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvext.errors import InputError, shown
from kvext.scheduling.prompts import Terms
from kvext.server.bodies import Body, ResponseFormat
from kvext.server.refusals import Refusal

_SAME_NAMES = {"temperature", "top_p", "top_k", "min_p", "logit_bias"}
_SAME_NAMES |= {f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")}


@dataclass(frozen=True)
class Work:
    """A request, checked and encoded. Each prompt gets `n` replies."""

    terms: Terms
    prompts: list[list[int]]
    n: int
    streams: bool
    scores_prompts: bool = False

    @property
    def n_replies(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True)
class Service:
    models: Mapping[str, Terms]  # the base model first, then its adapters, by name
    max_new_tokens: int | None  # for a request that gives none
    most_replies: int  # that may be running or waiting

    def name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.models:
            message = f"model is {shown(asked)}, but this server has {', '.join(self.models)}"
            raise Refusal(404, message, "model_not_found", "model")
        return asked or next(iter(self.models))

    def terms(self, body: Body, usual_limit: int, **changes: Any) -> Terms:
        """`usual_limit` is on a reply's tokens, where neither the request nor a flag sets one."""
        terms = self.models[self.name(body.model)]
        options = body.model_dump(include=_SAME_NAMES, exclude_none=True)
        if body.top_k == -1:  # other servers' way to turn it off
            options["top_k"] = 0
        if body.top_p == 0:  # the smallest nucleus; to kvext, 0 would be no limit
            options["top_k"] = 1
        if body.seed is not None:
            options["random_seed"] = body.seed % 2**53
        limit = (self.max_new_tokens or usual_limit) if body.max_tokens is None else body.max_tokens
        options |= {"max_new_tokens": limit, "stop": body.stop}
        return terms.updated(options | {"guidance": _guidance(body.response_format)} | changes)

    def check_count(self, n_replies: int) -> None:
        if n_replies > self.most_replies:
            raise InputError(
                f"n times the number of prompts is {n_replies}, "
                f"but --max-queue is {self.most_replies}"
            )


def checked_prompt(terms: Terms, prompt: list[int]) -> list[int]:
    try:
        terms.check_prompt(prompt)
    except InputError as error:
        raise Refusal(400, str(error), "context_length_exceeded" if prompt else None) from None
    return prompt


def _guidance(form: ResponseFormat) -> tuple[str, Any] | None:
    if (form.type == "json_schema") != bool(form.json_schema):
        raise InputError(
            "response_format must have a json_schema if, and only if, that is its type"
        )
    if form.json_schema:
        return "json_schema", form.json_schema.definition
    return ("json_schema", {"type": "object"}) if form.type == "json_object" else None
