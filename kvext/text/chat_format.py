"""Works out from a chat template how its model writes reasoning and tool calls."""

import functools
import secrets
from collections.abc import Iterable
from typing import Any

from kvext.errors import InputError
from kvext.text import call_forms
from kvext.text.chat_template import ChatTemplate
from kvext.text.codec import Codec
from kvext.text.messages import Message

# The tags that open and close reasoning, in Mistral's models and in Gemma 4.
_OTHER_REASONING_TAGS = ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")
_USUAL_REASONING_TAGS = "<think>", "</think>"
_HARMONY_FINAL_CHANNEL = "<|channel|>final<|message|>"


class ChatFormat:
    """Detects the conventions of one chat template, once for all requests."""

    def __init__(self, template: ChatTemplate, codec: Codec) -> None:
        self.template = template
        own_form = call_forms.detect(template.source)
        self.has_own_call_form = own_form is not None
        self.call_form = own_form or call_forms.TAGGED
        self.is_harmony = own_form is call_forms.HARMONY  # gpt-oss's format
        self.renders_calls = self.has_own_call_form and "tool_calls" in template.source
        self.reasoning_start, self.reasoning_end = _reasoning_tags(template.source)
        # SentencePiece puts a space before a text, and so before a reply.
        self.adds_leading_space = codec.decode(codec.encode("a"), skip_special=True).startswith(" ")

        # Decoding drops special tokens, but the reply's parser must see these.
        form = self.call_form
        self._reasoning_tokens = _special_in(codec, [self.reasoning_start, self.reasoning_end])
        self._call_tokens = _special_in(codec, [form.opening, form.closing, *form.inner_tags])

    def visible_special_tokens(self, may_call_tools: bool) -> frozenset[str]:
        """Return the special tokens that a reply's text must show for it to be parsed."""
        if may_call_tools or self.is_harmony:  # Harmony has the same tags around every message
            return self._reasoning_tokens | self._call_tokens
        return self._reasoning_tokens

    def ends_in_reasoning(self, prompt: str) -> bool:
        """Return whether the prompt has already opened the reply's reasoning."""
        return prompt.rstrip().endswith(self.reasoning_start)

    def guided_prefill(self, prompt: str) -> str:
        """Return the text to add to a prompt so that the reply's first token starts its answer.

        A grammar applies from that token on, so the model cannot write this text itself.
        """
        if self.is_harmony:
            return _HARMONY_FINAL_CHANNEL
        return f"{self.reasoning_end}\n\n" if self.ends_in_reasoning(prompt) else ""

    def forced_call_prefill(self, prompt: str) -> str:
        """Return the text to add to a prompt so that the reply starts with a call's JSON."""
        return self.guided_prefill(prompt) + self.call_form.json_prefix

    @functools.cached_property
    def renders_tools(self) -> bool:
        """Whether the template puts the definitions of tools in the prompt."""
        name = secrets.token_hex(8)
        parameters = {"type": "object", "properties": {}}
        function = {"name": name, "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return name in self._try_render([{"role": "user", "content": "a"}], tools)

    @functools.cached_property
    def renders_later_system(self) -> bool:
        """Whether a system message in the middle of a conversation reaches the prompt."""
        sentinel = secrets.token_hex(8)
        messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "a"},
            {"role": "system", "content": sentinel},
            {"role": "user", "content": "a"},
        ]
        return sentinel in self._try_render(messages, None)

    def _try_render(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        try:
            return self.template.render(messages, tools)
        except InputError:
            return ""


def _reasoning_tags(template: str) -> tuple[str, str]:
    for start, end in _OTHER_REASONING_TAGS:
        if end in template:
            return start, end
    return _USUAL_REASONING_TAGS


def _special_in(codec: Codec, tags: Iterable[str]) -> frozenset[str]:
    """Return the special tokens with which any of the tags begins."""
    return frozenset(name for tag in tags for name in codec.special if tag.startswith(name))
