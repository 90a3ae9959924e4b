"""Writes the Lark grammars that hold a chat's reply to tool calls, or to a JSON schema."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvext.errors import InputError
from kvext.text.chat_format import ChatFormat
from kvext.text.codec import Codec
from kvext.text.grammar import with_bounded_whitespace
from kvext.text.guided_schemas import Schema, with_compiler_options

# This makes llguidance space its JSON as `json.dumps` does.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_TAG = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")


def forced_call(tools: Mapping[str, Schema], vocabulary: Any) -> str:
    """Return a grammar for one call as JSON: `{"name": "...", "arguments": {...}}`.

    It also allows a trailing `]` and a line break, because the model's usual closing token may hold
    them, as `"}}]` does. A model that is denied that token rambles on in its last string.
    """
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in tools]
    start = f'start: ({_one_of_tools(heads)}) "}}" "]"? "\\n"?'
    return "\n".join([start, *_argument_rules(tools)])


def bare_call_heads(names: Collection[str]) -> list[str]:
    """Return how a call that has no tags starts. Llama 3 has its own name for the arguments."""
    return [
        f'{{"name": "{name}", "{key}": ' for key in ("arguments", "parameters") for name in names
    ]


@dataclass(frozen=True)
class WholeReply:
    """Writes a grammar for a reply in the model's own format, which its usual reader then parses.

    The reply is reasoning, if that is allowed, and then either calls or content that fits a schema.
    """

    chat_format: ChatFormat
    codec: Codec
    tools: Mapping[str, Schema]
    content: Schema | None  # None if the reply must be a call
    allows_many_calls: bool
    may_reason: bool
    starts_in_reasoning: bool

    def grammar(self, vocabulary: Any) -> str:
        tags = _Tags(self.codec, vocabulary)
        answers = []
        rules = [r"SPACE: /[ \n]{1,4}/"]
        if self.tools:
            answers.append("calls")
            rules += self._call_rules(tags) + _argument_rules(self.tools)
        if self.content is not None:
            answers.append(f"{tags.spelt(self.chat_format.before_content)} content")
            rules.append(f"content: %json {json.dumps(with_bounded_whitespace(self.content))}")
        start = f"({' | '.join(answers)})"
        if self.may_reason:
            opening, closing = self._around_reasoning()
            rules += tags.rules_for_text_until("reasoning", closing)
            reasoning = "reasoning" if self.chat_format.before_content else "reasoning SPACE?"
            if not self.starts_in_reasoning:
                reasoning = f"({tags.spelt(opening)} {reasoning})?"
            start = f"{reasoning} {start}"
        return "\n".join([f"start: {start}", *rules])

    def _around_reasoning(self) -> tuple[str, str]:
        if self.chat_format.is_harmony:
            return "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
        return self.chat_format.reasoning_start, self.chat_format.reasoning_end

    def _call_rules(self, tags: "_Tags") -> list[str]:
        def alternatives(head: str) -> str:
            return _one_of_tools([tags.spelt(head.format(name)) for name in self.tools])

        if self.chat_format.is_harmony:
            head = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
            return [f"calls: {alternatives(head)}"]
        if self.chat_format.is_functionary:
            return ["calls: " + alternatives("{}\n")]

        form = self.chat_format.call_form
        if form.read is None:
            raise InputError("kvext cannot read this model's tool calls, so it cannot guide them")
        if not form.opening:
            heads = list(map(json.dumps, bare_call_heads(self.tools)))
            n_tools = len(self.tools)
            return [
                f'calls: ({_one_of_tools(heads[:n_tools])} | {_one_of_tools(heads[n_tools:])}) "}}"'
            ]
        # The reader takes JSON between any form's tags.
        call = alternatives('{{"name": "{}", "arguments": ')
        rules = [f'call: ({call}) "}}"']
        listed = '"[" call (", " call)* "]"' if self.allows_many_calls else '"[" call "]"'
        tagged = f"{tags.spelt(form.opening)} SPACE? (call | {listed})"
        if not form.closing:
            return [f"calls: {tagged}", *rules]
        rules.append(f"tagged: {tagged} SPACE? {tags.spelt(form.closing)}")
        further = "(SPACE? tagged)*" if self.allows_many_calls else ""
        return [f"calls: tagged {further}", *rules]


class _Tags:
    """Writes fixed texts in Lark, where a special token has to be named by its id."""

    def __init__(self, codec: Codec, vocabulary: Any) -> None:
        """`vocabulary` is llguidance's, which has its own idea of which tokens are special."""
        self._codec = codec
        self._vocabulary = vocabulary

    def spelt(self, text: str) -> str:
        pieces = []
        for piece in filter(None, _TAG.split(text)):
            token = self._special_id(piece)
            pieces.append(json.dumps(piece) if token is None else f"<[{token}]>")
        return " ".join(pieces)

    def rules_for_text_until(self, name: str, closing: str) -> list[str]:
        """Return the rules for any text up to the first closing tag, and for that tag."""
        tag, *rest = filter(None, _TAG.split(closing))
        if self._special_id(tag) is None:
            text = f"text[lazy]: {_ANY_TEXT} {json.dumps(tag)}"
            return [f"{name}: text {self.spelt(''.join(rest))}", text]
        # The reader cannot tell the token from its spelling, so the text must not hold that.
        text = f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(tag)} {_ANY_TEXT})"
        return [f"{name}: TEXT {self.spelt(closing)}", text]

    def _special_id(self, piece: str) -> int | None:
        token = self._codec.token_id(piece)
        return token if token is not None and self._vocabulary.is_special_token(token) else None


def _one_of_tools(heads: list[str]) -> str:
    """Return the alternatives of each tool's head, followed by the rule for its arguments."""
    return " | ".join(f"{head} tool{index}" for index, head in enumerate(heads))


def _argument_rules(tools: Mapping[str, Schema]) -> list[str]:
    """Return a rule for each tool, so that the references inside its schema still resolve."""
    return [
        f"tool{index}: %json {json.dumps(with_compiler_options(schema, _SPACING))}"
        for index, schema in enumerate(tools.values())
    ]
