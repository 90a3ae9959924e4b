"""A model's vocabulary and chat templates. Their files are read at once, so that they stay those
of the weights, and are made sense of when they are first wanted."""

import base64
import contextlib
import functools
from typing import Any, Protocol

import tokenizers

from kvext.errors import InputError
from kvext.loading.source import Source
from kvext.settings import LARGEST_SIZE, Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec, JsonCodec
from kvext.text.tiktoken_codec import TiktokenCodec

_VOCABULARY, _TIKTOKEN, _CONFIG = "tokenizer.json", "cl100k_base.tiktoken", "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class Texts(Protocol):
    @property
    def has_codec(self) -> bool: ...
    @property
    def codec(self) -> Codec: ...
    @property
    def chat(self) -> Chat: ...


class FolderTexts:
    def __init__(self, source: Source) -> None:
        is_tiktoken = not source.has(_VOCABULARY) and source.has(_TIKTOKEN)
        self._name = _TIKTOKEN if is_tiktoken else _VOCABULARY
        self._source = source.keeping([self._name, _CONFIG, *_TEMPLATES.values()])
        self.has_codec = self._source.has(self._name)

    @functools.cached_property
    def codec(self) -> Codec:
        return (_tiktoken if self._name == _TIKTOKEN else _tokenizer)(self._source)

    @functools.cached_property
    def chat(self) -> Chat:
        source, settings = self._source, self._source.settings(_CONFIG, optional=True)
        files = {use: source.text(name) for use, name in _TEMPLATES.items() if source.has(name)}
        inline = {} if "default" in files else _inline_templates(settings)
        return Chat(self.codec, inline | files, _named_tokens(settings))


def _tokenizer(source: Source) -> Codec:
    definition = source.text(_VOCABULARY)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise source.damaged(_VOCABULARY, error) from error
    if (last := max(tokenizer.get_vocab().values(), default=0)) >= LARGEST_SIZE:
        raise source.damaged(_VOCABULARY, f"it has the id {last}")
    return JsonCodec(tokenizer)


def _tiktoken(source: Source) -> Codec:
    try:
        entries = [line.split() for line in source.text(_TIKTOKEN).splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in entries}
    except ValueError as error:
        raise source.damaged(_TIKTOKEN, error) from error
    # tiktoken panics on either.
    lacks_bytes = any(bytes([byte]) not in ranks for byte in range(256))
    if lacks_bytes or set(ranks.values()) != set(range(len(ranks))):
        raise source.damaged(_TIKTOKEN, "it lacks some tokens")
    return TiktokenCodec(ranks)


def _inline_templates(settings: Settings) -> dict[str, str]:
    if isinstance(settings.values.get("chat_template"), list):
        entries = settings.items("chat_template").sections()
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}


def _named_tokens(settings: Settings) -> dict[str, Any]:
    return {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def tokenizers_eos(source: Source) -> int | None:
    """The id of the EOS that tokenizer_config.json names. A model runs on ids without these two
    files, so their faults wait until text is wanted."""
    if not source.has(_CONFIG):
        return None
    with contextlib.suppress(InputError, LookupError, TypeError, AttributeError, ValueError):
        settings = source.settings(_CONFIG)
        eos = _named_tokens(settings)["eos_token"]
        added = settings.section("added_tokens_decoder").values
        ids = {token["content"]: index for index, token in added.items()}
        if eos not in ids:
            ids = {
                token["content"]: token["id"] for token in source.json(_VOCABULARY)["added_tokens"]
            }
        return int(ids[eos])
    return None
