"""Reads a model's vocabulary and chat templates.

The files' bytes are read when the model loads, so that they match its weights even if the folder
changes later. They are parsed only when first needed.
"""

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

_VOCABULARY = "tokenizer.json"
_TIKTOKEN = "cl100k_base.tiktoken"
_CONFIG = "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class Texts(Protocol):
    """What a model needs to work with text: its codec and its chat templates."""

    @property
    def has_codec(self) -> bool: ...
    @property
    def codec(self) -> Codec: ...
    @property
    def chat(self) -> Chat: ...


class FolderTexts:
    """The codec and the chat templates in a Hugging Face folder or an exported one."""

    def __init__(self, source: Source) -> None:
        is_tiktoken = not source.has(_VOCABULARY) and source.has(_TIKTOKEN)
        self._vocabulary_file = _TIKTOKEN if is_tiktoken else _VOCABULARY
        self._source = source.keeping([self._vocabulary_file, _CONFIG, *_TEMPLATES.values()])
        self.has_codec = self._source.has(self._vocabulary_file)

    @functools.cached_property
    def codec(self) -> Codec:
        if self._vocabulary_file == _TIKTOKEN:
            return _read_tiktoken(self._source)
        return _read_tokenizer_json(self._source)

    @functools.cached_property
    def chat(self) -> Chat:
        source = self._source
        settings = source.settings(_CONFIG, optional=True)
        templates = {
            name: source.text(file) for name, file in _TEMPLATES.items() if source.has(file)
        }
        if "default" not in templates:
            templates = _inline_templates(settings) | templates
        return Chat(self.codec, templates, _named_tokens(settings))


def _read_tokenizer_json(source: Source) -> Codec:
    definition = source.text(_VOCABULARY)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise source.damaged(_VOCABULARY, error) from error
    largest_id = max(tokenizer.get_vocab().values(), default=0)
    if largest_id >= LARGEST_SIZE:
        raise source.damaged(_VOCABULARY, f"it has the id {largest_id}")
    return JsonCodec(tokenizer)


def _read_tiktoken(source: Source) -> Codec:
    try:
        entries = [line.split() for line in source.text(_TIKTOKEN).splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in entries}
    except ValueError as error:
        raise source.damaged(_TIKTOKEN, error) from error
    # tiktoken panics if a single byte has no token, or if the ids have a gap.
    lacks_bytes = any(bytes([byte]) not in ranks for byte in range(256))
    if lacks_bytes or set(ranks.values()) != set(range(len(ranks))):
        raise source.damaged(_TIKTOKEN, "it lacks some tokens")
    return TiktokenCodec(ranks)


def _inline_templates(settings: Settings) -> dict[str, str]:
    """Return the templates in tokenizer_config.json, which holds one or a list of named ones."""
    if isinstance(settings.values.get("chat_template"), list):
        entries = settings.items("chat_template").sections()
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}


def _named_tokens(settings: Settings) -> dict[str, Any]:
    """Return the spellings of `bos_token` and its like, which templates use as variables."""
    return {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def tokenizers_eos(source: Source) -> int | None:
    """Return the id of the EOS token that tokenizer_config.json names, if it can be found.

    A model can run on ids without its tokenizer's files. So damage to them is ignored here, and is
    reported once text is needed.
    """
    if not source.has(_CONFIG):
        return None
    with contextlib.suppress(InputError, LookupError, TypeError, AttributeError, ValueError):
        settings = source.settings(_CONFIG)
        eos = _named_tokens(settings)["eos_token"]
        added = settings.section("added_tokens_decoder").values
        ids = {token["content"]: index for index, token in added.items()}
        if eos not in ids:
            added_tokens = source.settings(_VOCABULARY).values["added_tokens"]
            ids = {token["content"]: token["id"] for token in added_tokens}
        return int(ids[eos])
    return None
