"""Text to token ids and back, and chat templates."""

import json
import os
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.checks import (
    as_array,
    checked_flag,
    checked_ids,
    checked_items,
    checked_row_of_ids,
    checked_text,
    checked_type,
)
from kvext.config import Config, config_for
from kvext.errors import InputError, shown
from kvext.loading.description import read_texts
from kvext.model import Model, core_of
from kvext.search.sequence import EMBEDDING
from kvext.settings import parse_object
from kvext.tensor import Tensor
from kvext.text import chat_template
from kvext.text.stream import TextStream
from kvext.text.tools import as_template_takes

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Tokenizer:
    """From a model; or from its Config or its source, without loading the weights."""

    def __init__(
        self, model: Model | Config | str | os.PathLike[str], *, revision: str | None = None
    ) -> None:
        if not isinstance(model, Model):
            description = config_for(model, revision).description
            texts = read_texts(description)
        elif revision is None:
            description, texts = core_of(model).description, core_of(model).texts
        else:
            raise InputError(f"revision is {shown(revision)}, but belongs in the Model")
        self._codec, self._chat = texts.codec, texts.chat
        self._ids = description.token_ids
        # A model's head may be padded past its tokenizer. Those ids decode to nothing.
        self._vocab_size = max(self._codec.size, description.model.size("vocab_size", 1))
        self._options = {"add_special_tokens": False, "skip_special_tokens": True}
        self._template_variables: dict[str, Any] = {}

    @property
    def bos_token_id(self) -> int:
        """-1 if the model has none."""
        return -1 if self._ids.bos is None else self._ids.bos

    @property
    def eos_token_ids(self) -> NDArray[np.int32]:
        return np.array(self._ids.eos, np.int32)

    @property
    def pad_token_id(self) -> int:
        """The first end-of-sequence id if the model names no other; -1 if it has neither."""
        return -1 if self._ids.pad is None else self._ids.pad

    def update_options(self, **options: str | bool) -> None:
        """Set `add_special_tokens` (at first "false"), `skip_special_tokens` ("true"), or
        `chat_template_kwargs`: JSON text of more variables for the chat template."""
        variables = self._template_variables
        if (text := options.pop("chat_template_kwargs", None)) is not None:
            checked_type("chat_template_kwargs", text, str, "JSON text")
            variables = parse_object(str(text) or "{}", "chat_template_kwargs")
        for name, value in options.items():
            if name not in self._options:
                raise InputError(
                    f"{name} is not a tokenizer option: there are {', '.join(self._options)}, "
                    f"chat_template_kwargs"
                )
            if not isinstance(value, str | bool) or str(value).lower() not in _TRUTHS:
                raise InputError(f"{name} is {shown(value)}, but must be 'true' or 'false'")
        self._template_variables = variables
        self._options |= {name: _TRUTHS[str(value).lower()] for name, value in options.items()}

    def encode(self, text: str) -> NDArray[np.int32]:
        """By default no BOS is added. A special token's spelling becomes that token."""
        ids = self._codec.encode(checked_text("text", text), self._options["add_special_tokens"])
        return np.array(ids, np.int32)

    def encode_batch(self, texts: Iterable[str]) -> Tensor:
        """[n_texts, longest], padded on the right."""
        rows = list(map(self.encode, checked_items("texts", texts, "a list of strings")))
        batch = np.full((len(rows), max(map(len, rows), default=0)), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        if (batch < 0).any():
            raise InputError("texts differ in length, and the model has no pad or stop token")
        return Tensor(batch)

    def decode_batch(self, tokens: Any) -> list[str]:
        """From [n_rows, length], or a list of rows."""
        if not (isinstance(tokens, list | tuple) and all(isinstance(r, Sized) for r in tokens)):
            tokens = np.atleast_2d(as_array("tokens", tokens))
        return list(map(self.decode, tokens))

    def decode(self, tokens: Any) -> str:
        """By default special tokens are left out."""
        ids = checked_row_of_ids("tokens", tokens, self._vocab_size, lowest=EMBEDDING)
        return self._decode([token for token in ids if token != EMBEDDING])

    def to_token_id(self, token: str) -> int:
        """-1 if no one token is spelt so."""
        found = self._codec.token_id(checked_text("token", token))
        return -1 if found is None else found

    def create_stream(self) -> "TokenizerStream":
        return TokenizerStream(self)

    def apply_chat_template(
        self,
        messages: str | list[dict[str, Any]],
        *,
        template_str: str | None = None,
        tools: str | list[dict[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
    ) -> str:
        """The prompt for a conversation. `messages` and `tools` are lists, or JSON text of them.

        It ends with the start of a reply, unless `add_generation_prompt` is false. With
        `continue_final_message`, it ends inside the last message's content, or the field named.
        """
        field = continue_final_message
        if not isinstance(field, str):
            field = "content" if checked_flag("continue_final_message", field) else ""
        is_prompted = not field if add_generation_prompt is None else add_generation_prompt
        if checked_flag("add_generation_prompt", is_prompted) and field:
            raise InputError("add_generation_prompt must be false with continue_final_message")
        checked_type("template_str", template_str, str | None, "a string")
        checked_type("tools", tools, str | list | tuple | None, "a list or JSON text")
        tool_list = _objects("tools", tools) if tools else None
        default = self._chat.templates.get("default")
        template = template_str or (tool_list and self._chat.templates.get("tool_use")) or default
        if not template:
            raise InputError("this model has no chat template: pass template_str")
        turns = _objects("messages", messages)
        if isinstance(messages, str):
            turns = [_with_flat_tools(template, turn) for turn in turns]
        if tool_list and isinstance(tools, str):
            tool_list = as_template_takes(template, tool_list)
        variables = self._chat.named_tokens | self._template_variables
        variables |= {
            "messages": turns,
            "tools": chat_template.NO_TOOLS if tool_list is None else tool_list,
            "add_generation_prompt": bool(is_prompted),
        }
        if field:
            return chat_template.render_unfinished(template, variables, field)
        return chat_template.render(template, variables)

    def _decode(self, ids: list[int]) -> str:
        return self._codec.decode(ids, self._options["skip_special_tokens"])


class TokenizerStream:
    """Decodes tokens as they come. The pieces join to the text of the whole, except that a last
    U+FFFD is held back: it looks like an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        checked_type("tokenizer", tokenizer, Tokenizer, "a kvext.Tokenizer")
        self._vocab_size = tokenizer._vocab_size  # noqa: SLF001
        self._stream = TextStream(tokenizer._decode)  # noqa: SLF001

    def decode(self, token: Any) -> str:
        """The text that this token completes: empty for a special one, or mid-character."""
        ids = checked_ids("token", token, self._vocab_size)
        if ids.size != 1:
            raise InputError(f"token holds {ids.size} ids, but a stream takes one at a time")
        return self._stream.add(ids.item())


def _with_flat_tools(template: str, message: dict[str, Any]) -> dict[str, Any]:
    """Phi-4-mini's template takes tools as JSON text inside a message."""
    if not (isinstance(text := message.get("tools"), str) and text):
        return message
    tools = as_template_takes(template, _objects("a message's tools", text))
    return message | {"tools": json.dumps(tools, ensure_ascii=False)}


def _objects(name: str, value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        try:
            # Scripts build this JSON with f-strings, which leave real line breaks in it.
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON: {error}") from error
    elif not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list or JSON text, not {type(value).__name__}")
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"{name} is {shown(value)}, but must be a list of objects")
    return list(value)
