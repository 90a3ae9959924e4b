"""Replies under a grammar for calls and a format, on the published templates."""

import json

import numpy as np
import pytest

from kvext.text.grammar import compile_grammar
from kvext.text.reply import Reply
from kvext.text.reply_parser import ParsedReply
from tests.text.published import (
    FUNCTIONARY,
    GEMMA_2,
    GEMMA_4,
    GPT_OSS,
    LFM_2_5,
    LLAMA_3_1,
    MINISTRAL,
    NEMO,
    QWEN_3,
    QWEN_3_5,
    R1_QWEN,
    message,
    published,
    tool,
    written_reply,
)

pytestmark = pytest.mark.hub

TOOLS = [tool("light", {"on": {"type": "boolean", "description": "Or off."}}, required=["on"])]
SCHEMA = {"enum": [{"name": "light"}, [1]]}
REASONERS = [GEMMA_4, GPT_OSS, LFM_2_5, MINISTRAL, QWEN_3, QWEN_3_5, R1_QWEN]


class Guided:
    """A reply, and the matcher of its grammar."""

    def __init__(self, name, **arguments):
        own = published(name)
        self.codec = own.codec
        self.eos = self.codec.special["</s>"]
        self.vocabulary = self.codec.for_guidance(self.codec.size, self.eos)
        usual = {"tools": TOOLS, "is_guided": True, "schema": SCHEMA}
        self.prompt = own.prompt([message("user", "Hi")], **usual | arguments)
        text = self.prompt.grammar(self.vocabulary)
        self.start = compile_grammar(
            "lark_grammar", text, False, self.vocabulary, frozenset()
        ).start

    def accepts(self, text):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(self.codec.encode(text)) and matcher.is_accepting()

    def random_reply(self, random):
        """Draw allowed tokens, and favour those that start a tag, so that reasoning ends."""
        matcher = self.start.deep_copy()
        reply = Reply(self.codec, self.prompt.tokens, 10_000, (), self.prompt)
        closing = self.codec.encode("</think>")
        while True:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            tags = allowed[allowed >= 256]
            tokens = [int(random.choice(allowed))]
            if len(allowed) > 100 and random.random() < 0.3:
                tokens = [int(random.choice(tags))] if len(tags) else closing
            if tokens == [self.eos]:
                reply.finish()
                return ParsedReply(reply.parts)
            for token in tokens[: max(matcher.validate_tokens(tokens), 0)]:
                assert matcher.consume_token(token)
                reply.add(token)


@pytest.mark.parametrize("name", [*REASONERS, FUNCTIONARY, GEMMA_2, LLAMA_3_1, NEMO])
def test_whatever_the_grammar_allows_is_a_call_or_content_that_fits(name):
    guided = Guided(name)
    random = np.random.default_rng(0)
    replies = [guided.random_reply(random) for _ in range(40)]
    for reply in replies:
        if reply.tool_calls:
            assert not reply.content.strip()
            assert all(call.arguments in ({"on": True}, {"on": False}) for call in reply.tool_calls)
        else:
            assert json.loads(reply.content) in SCHEMA["enum"]
    assert {bool(reply.tool_calls) for reply in replies} == {True, False}
    assert any(reply.reasoning for reply in replies) == (name in REASONERS)


@pytest.mark.parametrize("name", [QWEN_3, LLAMA_3_1, FUNCTIONARY, "ibm-granite-granite-4.0"])
def test_a_model_that_writes_json_can_call_just_as_its_template_does(name):
    assert Guided(name).accepts(written_reply(name, [("light", {"on": True})], TOOLS))


def test_without_tools_a_model_reasons_before_a_format_only_if_it_is_asked_to():
    asked = Guided(QWEN_3, tools=(), reasoning_effort="high")
    assert asked.accepts("<think>\nHm\n</think>\n\n[1]")
    assert not asked.accepts("<think>\nHm\n</think>\n\nYes")
    unasked = published(QWEN_3).text([message("user", "Hi")], is_guided=True, schema=SCHEMA)
    assert unasked.endswith("</think>\n\n")
    assert not Guided(QWEN_3, reasoning_effort="none").accepts("<think>\nHm\n</think>\n\n[1]")
