"""The public tokenizer: text to token ids and back, and chat templates."""

import json
import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.checks import (
    INT32_MAX,
    as_array,
    checked_flag,
    checked_items,
    checked_text,
    checked_type,
)
from kvext.config import Config, config_for
from kvext.decoding import TokenizerCore, TokenizerStream
from kvext.errors import InputError, shown
from kvext.loading.description import read_texts
from kvext.model import Model, core_of
from kvext.scheduling.chat_calls import as_messages
from kvext.settings import parse_object
from kvext.tensor import Tensor
from kvext.text.chat_template import ChatTemplate
from kvext.text.flat_tools import flattened_for
from kvext.text.messages import Message, is_list_of_dicts, without_nulls

_FLAG_VALUES = {"true": True, "1": True, "false": False, "0": False}


class Tokenizer:
    """Converts between text and a model's token ids, and renders its chat template.

    It takes a Model. Given a Config or a model's source in its place, it loads no weights.
    """

    def __init__(
        self, model: Model | Config | str | os.PathLike[str], *, revision: str | None = None
    ) -> None:
        if isinstance(model, Model):
            if revision is not None:
                raise InputError(f"revision is {shown(revision)}, but belongs in the Model")
            description = core_of(model).description
            texts = core_of(model).texts
        else:
            description = config_for(model, revision).description
            texts = read_texts(description)
        # A model's head may have more ids than its tokenizer. Those decode to nothing.
        vocab_size = max(texts.codec.size, description.model.size("vocab_size", 1))
        self.core = TokenizerCore(texts.codec, vocab_size)
        self._chat = texts.chat
        self._ids = description.token_ids
        self._template_variables: dict[str, Any] = {}

    @property
    def bos_token_id(self) -> int:
        """The id that starts a sequence, or -1 if the model has none."""
        return -1 if self._ids.bos is None else self._ids.bos

    @property
    def eos_token_ids(self) -> NDArray[np.int32]:
        """The ids that end a sequence."""
        return np.array(self._ids.eos, np.int32)

    @property
    def pad_token_id(self) -> int:
        """The padding id. It defaults to the first end-of-sequence id, and then to -1."""
        return -1 if self._ids.pad is None else self._ids.pad

    def update_options(self, **options: str | bool) -> None:
        """Change the named options.

        `add_special_tokens` is "false" at first, and `skip_special_tokens` is "true".
        `chat_template_kwargs` is JSON text with more variables for the chat template.
        """
        variables = self._template_variables
        variables_text = options.pop("chat_template_kwargs", None)
        if variables_text is not None:
            checked_type("chat_template_kwargs", variables_text, str, "JSON text")
            variables = parse_object(str(variables_text) or "{}", "chat_template_kwargs")
        flags = {}
        for name, value in options.items():
            if name not in self.core.flags:
                raise InputError(
                    f"{name} is not a tokenizer option: there are {', '.join(self.core.flags)}, "
                    f"chat_template_kwargs"
                )
            if not isinstance(value, str | bool) or str(value).lower() not in _FLAG_VALUES:
                raise InputError(f"{name} is {shown(value)}, but must be 'true' or 'false'")
            flags[name] = _FLAG_VALUES[str(value).lower()]
        self._template_variables = variables
        self.core.flags |= flags

    def encode(self, text: str) -> NDArray[np.int32]:
        """Return the text's ids, by default without BOS.

        A special token's spelling in the text becomes that token.
        """
        add_special = self.core.flags["add_special_tokens"]
        return np.array(self.core.codec.encode(checked_text("text", text), add_special), np.int32)

    def encode_batch(self, texts: Iterable[str]) -> Tensor:
        """Return the texts' ids as [n_texts, longest], padded on the right."""
        rows = [self.encode(text) for text in checked_items("texts", texts, "a list of strings")]
        longest = max(map(len, rows), default=0)
        batch = np.full((len(rows), longest), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        if (batch < 0).any():
            raise InputError("texts differ in length, and the model has no pad or stop token")
        return Tensor(batch)

    def encode_chat(
        self,
        messages: str | list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        *,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> NDArray[np.int32]:
        """Return the ids of the prompt that `Model.chat` would give the model.

        A special token's spelling in a message stays ordinary text, so it cannot forge a turn.
        The keys of `chat_template_kwargs` override those that `update_options` has set.
        """
        checked_type("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dict")
        prompt = self._chat.prompt(
            as_messages(messages),
            max_length=INT32_MAX,
            tools=() if tools is None else tools,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs={**self._template_variables, **(chat_template_kwargs or {})},
            add_generation_prompt=checked_flag("add_generation_prompt", add_generation_prompt),
        )
        return np.array(prompt.tokens, np.int32)

    def decode_batch(self, tokens: Any) -> list[str]:
        """Return the text of each row of an array [n_rows, length], or of a list of rows."""
        is_list = isinstance(tokens, list | tuple)
        if not (is_list and all(isinstance(row, Sized) for row in tokens)):
            array = as_array("tokens", tokens)
            if not array.ndim:
                raise TypeError(f"tokens must be rows of ids, not {shown(tokens)}")
            tokens = np.atleast_2d(array)
        return [self.decode(row) for row in tokens]

    def decode(self, tokens: Any) -> str:
        """Return the tokens' text, by default without special tokens."""
        return self.core.decode_given(tokens)

    def to_token_id(self, token: str) -> int:
        """Return the id of the token with this spelling, or -1 if there is none."""
        found = self.core.codec.token_id(checked_text("token", token))
        return -1 if found is None else found

    def create_stream(self) -> TokenizerStream:
        """Return a stream that decodes one token at a time."""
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
        """Return the text of a conversation's prompt.

        `messages` and `tools` are lists, or JSON text of lists. The prompt ends with the start of
        a reply, unless `add_generation_prompt` is false. With `continue_final_message`, it ends
        inside the last message's content, or inside the field that this argument names.
        """
        continued_field = _continued_field(continue_final_message)
        if add_generation_prompt is None:
            add_generation_prompt = not continued_field
        add_generation_prompt = checked_flag("add_generation_prompt", add_generation_prompt)
        if add_generation_prompt and continued_field:
            raise InputError("add_generation_prompt must be false with continue_final_message")
        checked_type("template_str", template_str, str | None, "a string")
        checked_type("tools", tools, str | list | tuple | None, "a list or JSON text")
        tool_list = _list_of_objects("tools", tools) if tools else None
        template = self._template(template_str, has_tools=bool(tool_list))
        message_list = list(map(without_nulls, _list_of_objects("messages", messages)))

        # JSON text is onnxruntime-genai's way to call this, so it gets that library's flat tools.
        if isinstance(messages, str):
            message_list = [_with_flat_tools(template, message) for message in message_list]
        if tool_list and isinstance(tools, str):
            tool_list = flattened_for(template.source, tool_list)

        def render(shown_messages: list[Message]) -> str:
            variables = self._template_variables
            if continued_field:
                return template.render_unfinished(
                    shown_messages, tool_list, variables, continued_field
                )
            return template.render(shown_messages, tool_list, variables, add_generation_prompt)

        try:
            return render(message_list)
        except InputError:
            # Beside a call, some templates need a null content, and others fail on one.
            with_text = list(map(_with_text_beside_calls, message_list))
            if with_text == message_list:
                raise
            return render(with_text)

    def _template(self, source: str | None, has_tools: bool) -> ChatTemplate:
        if source:
            return ChatTemplate(checked_text("template_str", source), self._chat.named_tokens)
        template = self._chat.template(has_tools)
        if template is None:
            raise InputError("this model has no chat template: pass template_str")
        return template


def _continued_field(continue_final_message: bool | str) -> str:
    """Return the field of the last message that the model is to continue, or "" for none."""
    if isinstance(continue_final_message, str):
        if not continue_final_message:
            raise InputError("continue_final_message is empty, but must name a field or be a bool")
        return continue_final_message
    return "content" if checked_flag("continue_final_message", continue_final_message) else ""


def _with_text_beside_calls(message: Message) -> Message:
    lacks_text = "tool_calls" in message and message.get("content") is None
    return message | {"content": ""} if lacks_text else message


def _with_flat_tools(template: ChatTemplate, message: Message) -> Message:
    """Flatten any tools in the message. Phi-4-mini's template takes them there, as JSON text."""
    text = message.get("tools")
    if not isinstance(text, str) or not text:
        return message
    tools = flattened_for(template.source, _list_of_objects("a message's tools", text))
    return message | {"tools": json.dumps(tools, ensure_ascii=False)}


def _list_of_objects(name: str, value: Any) -> list[dict[str, Any]]:
    checked_type(name, value, str | list | tuple, "a list or JSON text")
    if isinstance(value, str):
        try:
            # Scripts build this JSON with f-strings, which leave real line breaks in it.
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON: {error}") from error
    if not is_list_of_dicts(value):
        raise InputError(f"{name} is {shown(value)}, but must be a list of objects")
    return list(value)
