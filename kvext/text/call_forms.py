"""The forms in which families of models write tool calls, and how a template shows its form."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvext.text import call_syntax
from kvext.text.call_syntax import (
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALL_START,
    DEEPSEEK_SEPARATOR,
    Call,
    Schemas,
    read_named_json,
)

_NAME = r"([\w.-]+)"
_JSON_CALL = r'\s*\[?\s*\{\s*"(?:name|arguments)"'
_CALL_TAG = re.compile(r"<[^<>\s]*(?:call|tool|action)[^<>\s]*>", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """One syntax for tool calls: the tags around them, and how to read and write what is inside."""

    opening: str  # if it is empty, a call is the whole reply
    closing: str = ""  # if it is empty, calls run to the end of the reply
    inner_tags: tuple[str, ...] = ()  # other special tokens that `read` must see
    # This pattern matches what follows the opening tag in a call of this form.
    signature: str = _JSON_CALL
    clues: tuple[str, ...] = ()  # these give the form away in a template that renders no calls
    read: Callable[[str, Schemas], list[Call]] | None = call_syntax.read_json
    # This writes the calls for a template that leaves them out.
    write: Callable[[list[Call]], str] = call_syntax.write_json_list
    json_prefix: str = ""  # what the model writes before a call, if it writes calls as JSON

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        """Return the calls between the tags, or an empty list unless all of `text` is calls.

        JSON is tried first, because any model may write that in place of its own form.
        """
        if self.read is None:
            return []
        for read in call_syntax.read_json, self.read:
            with contextlib.suppress(*call_syntax.MALFORMED):
                calls = read(text, schemas)
                json.dumps(calls, allow_nan=False)  # raises for NaN, and Python's sets and bytes
                if all(call.name in schemas and isinstance(call.arguments, dict) for call in calls):
                    return calls
        return []


# Qwen2.5, Qwen3, SmolLM3 and Granite 4 use this form. A model that has none is asked to use it.
TAGGED = CallForm(
    opening="<tool_call>",
    closing="</tool_call>",
    clues=("<tool_call>",),
    write=call_syntax.write_tagged_json,
    json_prefix="<tool_call>\n",
)
HARMONY = CallForm(  # gpt-oss
    opening="<|message|>",
    closing="<|end|>",
    inner_tags=("<|channel|>", "<|constrain|>"),
    signature=r"\{.*<\|call\|>",
    clues=("<|channel|>",),
)
FUNCTIONARY = CallForm(  # version 3.2, in which each part of a reply names its recipient
    opening=">>>",
    signature=rf"{_NAME}\n\{{",
    read=partial(read_named_json, rf"{_NAME}\n", ""),
)
PHI = CallForm(
    opening="<|tool_call|>",
    closing="<|/tool_call|>",
    signature=rf"{_JSON_CALL}.*<\|/tool_call\|>",
    clues=("<|/tool|>",),
    json_prefix="<|tool_call|>[",
)
_QWEN_3_5 = CallForm(
    opening="<tool_call>",
    closing="</tool_call>",
    signature=r"\s*<function=",
    read=call_syntax.read_qwen_xml,
)
_GRANITE_3 = CallForm(
    opening="<|tool_call|>", clues=("<|tool_call|>",), json_prefix="<|tool_call|>["
)
_GEMMA_4 = CallForm(
    opening="<|tool_call>",
    closing="<tool_call|>",
    inner_tags=(call_syntax.GEMMA_QUOTE,),
    signature="call:",
    read=call_syntax.read_gemma,
)
_NEWER_MISTRAL = CallForm(
    opening="[TOOL_CALLS]",
    inner_tags=("[CALL_ID]", "[ARGS]"),
    signature=rf"{_NAME}\[(?:CALL_ID|ARGS)\]",
    read=partial(
        read_named_json, rf"{_NAME}\s*(?:\[CALL_ID\][^\[]*)?\[ARGS\]", r"(?:\[TOOL_CALLS\]|\Z)"
    ),
)
_MISTRAL = CallForm(opening="[TOOL_CALLS]", clues=("[TOOL_CALLS]",), json_prefix="[TOOL_CALLS][")
_LFM_2 = CallForm(
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    signature=rf"\[{_NAME}\(",
    clues=("List of tools", "<|tool_call_start|>"),
    read=call_syntax.read_python,
    write=call_syntax.write_python_list,
)
_DEEPSEEK_R1 = CallForm(
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
    inner_tags=(DEEPSEEK_CALL_START, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END),
    signature=f"{DEEPSEEK_CALL_START}function{DEEPSEEK_SEPARATOR}",
    clues=(DEEPSEEK_SEPARATOR,),
    read=partial(
        read_named_json,
        rf"{DEEPSEEK_CALL_START}function{DEEPSEEK_SEPARATOR}{_NAME}\s*```json",
        rf"```\s*{DEEPSEEK_CALL_END}",
    ),
    write=call_syntax.write_deepseek,
)
_FUNCTIONARY_3_1 = CallForm(
    opening="<function=",
    closing="</function>",
    signature=rf"{_NAME}>\{{",
    read=partial(read_named_json, f"{_NAME}>", ""),
)
_MINICPM_5 = CallForm(
    opening="<function",
    closing="</function>",
    inner_tags=("<param", "</param>"),
    signature=rf' name="{_NAME}"><param ',
    read=call_syntax.read_minicpm_xml,
)
_APRIEL = CallForm(opening="<tool_calls>", closing="</tool_calls>", json_prefix="<tool_calls>[")
_NEMOTRON = CallForm(opening="<TOOLCALL>", closing="</TOOLCALL>", json_prefix="<TOOLCALL>[")
_FIREFUNCTION = CallForm(opening="functools", json_prefix=" functools[")
_LLAMA_3 = CallForm(
    opening="",
    signature=rf"<\|end_header_id\|>\s*(?:<\|python_tag\|>)?{_JSON_CALL}",
    clues=("ipython",),
)

# The first match wins. The order matters, because a template may also contain a later form's clue.
_FORMS = (
    HARMONY,
    PHI,
    _QWEN_3_5,
    TAGGED,
    _GRANITE_3,
    _GEMMA_4,
    _NEWER_MISTRAL,
    _MISTRAL,
    _LFM_2,
    _DEEPSEEK_R1,
    _FUNCTIONARY_3_1,
    FUNCTIONARY,
    _MINICPM_5,
    _APRIEL,
    _NEMOTRON,
    _FIREFUNCTION,
    _LLAMA_3,
)


def of_rendered_call(text: str) -> CallForm:
    """Return the form of a call that a template has rendered.

    An unknown form has no `read`, so its calls stay content. Its opening tag is still worth
    knowing, because a call also ends any reasoning before it.
    """
    for form in _FORMS:
        if re.search(re.escape(form.opening) + form.signature, text, re.DOTALL):
            return form
    tag = _CALL_TAG.search(text)
    return CallForm(opening=tag[0] if tag else "", read=None)


def of_source(template: str) -> CallForm | None:
    """Return the form for a template that renders no calls, or None if it hints at none."""
    for form in _FORMS:
        if any(clue in template for clue in form.clues):
            return form
    return None
