"""Reads a model's vocabulary and chat templates.

The files' bytes are read when the model loads, so that they match its weights even if the folder
changes later. They are parsed only when first needed.
"""

import base64
import contextlib
import functools
from typing import Protocol

import tokenizers

from kvext.errors import InputError
from kvext.loading import tokenizer_config
from kvext.loading.source import Source
from kvext.loading.tokenizer_config import TokenizerConfig
from kvext.settings import LARGEST_SIZE, Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec, JsonCodec
from kvext.text.image_syntax import SYNTAXES
from kvext.text.tiktoken_codec import TiktokenCodec

_VOCABULARY = "tokenizer.json"
_TIKTOKEN = "cl100k_base.tiktoken"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# These may hold a template under the key `chat_template`. The last two are a multimodal model's.
_JSON_TEMPLATES = tokenizer_config.CONFIG, "processor_config.json", "chat_template.json"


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

    def __init__(self, source: Source, config: Settings | None) -> None:
        """Fetch and keep the files. `config` is the model's config.json.

        An export has none, and needs none: its tokenizer.json was saved by the tokenizer's class.
        """
        side_files = [*tokenizer_config.FILES, *_TEMPLATES.values(), *_JSON_TEMPLATES]
        source.fetch([_VOCABULARY, *side_files])
        is_tiktoken = not source.has(_VOCABULARY) and source.has(_TIKTOKEN)
        self._vocabulary_file = _TIKTOKEN if is_tiktoken else _VOCABULARY
        self._source = source.keeping([self._vocabulary_file, *side_files])
        self._config = config
        self.has_codec = self._source.has(self._vocabulary_file)

    @property
    def codec(self) -> Codec:
        return self._vocabulary[0]

    @functools.cached_property
    def chat(self) -> Chat:
        codec, config = self._vocabulary
        syntax = SYNTAXES.get(self._config.text("model_type", "")) if self._config else None
        # The processor of a model with images adds its tokenizer's BOS, if the template has none.
        added = codec.encode("", add_special=True)[:1] if syntax else []
        bos = codec.decode(added, skip_special=False)
        return Chat(codec, self._templates(), config.template_variables(), bos, syntax)

    @functools.cached_property
    def _vocabulary(self) -> tuple[Codec, TokenizerConfig]:
        source = self._source
        if self._vocabulary_file == _TIKTOKEN:
            return _read_tiktoken(source), TokenizerConfig(source, None)
        tokenizer = _read_tokenizer_json(source)
        is_byte_level = bool(tokenizer_config.byte_level_steps(tokenizer))
        config = TokenizerConfig(source, self._config, is_byte_level)
        config.apply(tokenizer)
        codec = JsonCodec(tokenizer)
        if codec.size > LARGEST_SIZE:
            raise source.damaged(_VOCABULARY, f"it has the id {codec.size - 1}")
        return codec, config

    def _templates(self) -> dict[str, str]:
        """Return the chat templates by name, each from the first file that has it."""
        source = self._source
        templates = {
            name: source.text(file) for name, file in _TEMPLATES.items() if source.has(file)
        }
        for file in _JSON_TEMPLATES:
            if "default" not in templates:
                templates = _inline_templates(source.settings(file, optional=True)) | templates
        return templates


def _read_tokenizer_json(source: Source) -> tokenizers.Tokenizer:
    definition = source.text(_VOCABULARY)
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise source.damaged(_VOCABULARY, error) from error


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
    """Return the templates in a JSON file, which holds one or a list of named ones."""
    if isinstance(settings.values.get("chat_template"), list):
        entries = settings.items("chat_template").sections()
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}


def tokenizers_eos(source: Source) -> int | None:
    """Return the id of the EOS token that the tokenizer's files name, if it can be found.

    A model can run on ids without those files. So damage to them is ignored here, and is reported
    once text is needed.
    """
    source.fetch([_VOCABULARY, *tokenizer_config.FILES])  # A failed download is never ignored.
    with contextlib.suppress(InputError, LookupError, TypeError, AttributeError, ValueError):
        config = TokenizerConfig(source, None)
        eos = config.named_tokens["eos_token"].content
        ids = {token.content: index for index, token in config.added_tokens().items()}
        if config.uses_older_files or eos not in ids:
            definition = source.settings(_VOCABULARY).values
            ids |= {token["content"]: token["id"] for token in definition["added_tokens"]}
            if eos not in ids:
                ids = definition["model"]["vocab"]
        return int(ids[eos])
    return None
