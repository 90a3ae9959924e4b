"""Published chat templates and real vocabularies, from llama.cpp's source."""

import dataclasses
import functools
import json
import os
import random
import re

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from kvext.loading.gguf.header import read_header
from kvext.loading.gguf.vocabulary import GgufTexts
from kvext.loading.source import Source
from kvext.text import reply_readers
from kvext.text.chat import Chat
from kvext.text.codec import JsonCodec
from kvext.text.reply import Reply
from kvext.text.reply_parser import ParsedReply, ReplyParser
from tests import llama_cpp_source

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
QWEN_3 = "Qwen-Qwen3-0.6B"
QWEN_3_5 = "Qwen3.5-4B"
LLAMA_3_1 = "meta-llama-Llama-3.1-8B-Instruct"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
GEMMA_2 = "google-gemma-2-2b-it"
GEMMA_4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
LFM_2 = "LFM2-8B-A1B"
LFM_2_5 = "LFM2.5-8B-A1B"
PHI_3_5 = "microsoft-Phi-3.5-mini-instruct"
R1_QWEN = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"
R1_LLAMA = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
FUNCTIONARY = "meetkai-functionary-medium-v3.2"

# This finds the tags that real vocabularies flag as special, so that decoding drops them here too.
_SPECIAL = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|\[/?[A-Z_]{4,}\]|</?s>|<\w+_of_turn>")
# A model stops at one of these, so its reply does not hold it.
END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|eom_id|end_of_text|call|end)\|>|</s>|<｜end▁of▁sentence｜>|<turn\|>"
    r"|<\|tool_response>|<end_of_sentence>|<SPECIAL_12>|<sep>"
)


def names():
    return sorted(path.stem for path in _models().glob("templates/*.jinja"))


def source(name):
    return (_models() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def gguf_texts(vocabulary):
    path = _models() / f"ggml-vocab-{vocabulary}.gguf"
    return GgufTexts(read_header(Source(path), path.name).metadata)


def _models():
    return llama_cpp_source.root() / "models"


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


def calling(calls, content="", first_index=0):
    """Return the assistant's message for those pairs of a name and arguments."""
    tool_calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(calls, first_index)
    ]
    return message("assistant", content, tool_calls=tool_calls)


def result(index, content):
    return message("tool", content, tool_call_id=f"abcdefgh{index}")


def written_reply(name, calls, tools):
    """Return what the template adds to a prompt for a turn that makes these calls."""

    def render(messages, add_generation_prompt):
        variables = NAMED_TOKENS | {"functions": "", "datetime": ""}
        [text], _ = render_jinja_template(
            [messages],
            # transformers cannot run the part of this one template that lists the tools.
            tools=None if name == "llama-cpp-deepseek-r1" else tools,
            chat_template=source(name),
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        return text

    if name in (FUNCTIONARY, R1_LLAMA):
        calls = [(each, json.dumps(arguments)) for each, arguments in calls]
    content = None if name in (R1_LLAMA, R1_QWEN) else ""
    user = message("user", "Hi")
    prompt = render([user], True).rpartition("Hi")[2]
    whole = render([user, calling(calls, content)], False).rpartition("Hi")[2]
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are not paths)
    if shared != prompt:  # The prompt opens reasoning, so they may part in the middle of a tag.
        shared = re.sub(r"<[^<>]*$", "", shared)
    return END_OF_TURN.split(whole.removeprefix(shared))[0]


class Published:
    """A published template, on a vocabulary of single bytes and of the template's own tags."""

    def __init__(self, name, ordinary_tags=()):
        """`ordinary_tags` are added tokens that are not flagged as special."""
        self.name = name
        self.source = source(name)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {letter: index for index, letter in enumerate(alphabet)}
        tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tags = sorted({*_SPECIAL.findall(self.source), *NAMED_TOKENS.values()} - {*ordinary_tags})
        tokenizer.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in tags])
        tokenizer.add_tokens(list(ordinary_tags))
        self.codec = JsonCodec(tokenizer)
        self.chat = Chat(self.codec, {"default": self.source}, NAMED_TOKENS)

    def prompt(self, messages, **arguments):
        return self.chat.prompt(messages, max_length=100_000, **arguments)

    def text(self, messages, **arguments):
        return self.codec.decode(self.prompt(messages, **arguments).tokens, skip_special=False)

    def parse(self, reply, tools, **arguments):
        """Return the reasoning, content and calls of a reply, which no way to cut it may change."""
        prompt = self.prompt([message("user", "Hi")], tools=tools, **arguments)
        unparsed = dataclasses.replace(prompt, new_parser=lambda: ReplyParser(reply_readers.plain))
        decoded = Reply(self.codec, prompt.tokens, 100_000, (), unparsed)
        for token in self.codec.encode(reply):
            decoded.add(token)
        decoded.finish()
        text = ParsedReply(decoded.parts).content

        draw = random.Random(0)
        outcomes = []
        for longest in None, 1, 4, 30:
            parser = prompt.new_parser()
            parsed = ParsedReply([])
            start = 0
            while longest and start < len(text):
                end = start + draw.randint(1, longest)
                parsed.parts.extend(parser.add(text[start:end], is_last=False))
                start = end
            parsed.parts.extend(parser.add(text[start:], is_last=True))
            calls = [(call.name, call.arguments) for call in parsed.tool_calls]
            outcomes.append((parsed.reasoning, parsed.content, calls))
        assert outcomes == outcomes[:1] * len(outcomes), self.name
        return outcomes[0]


published = functools.cache(Published)
