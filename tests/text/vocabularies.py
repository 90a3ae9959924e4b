"""A small SentencePiece vocabulary, trained as Llama 2's was, and texts that strain a tokenizer."""

import functools
import io
import random
from pydoc_data.topics import topics

import sentencepiece

_PARTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "1234567",
    "é",
    "e\u0301",
    "日本語",
    "👩‍👧",
    "/",
]
_PARTS += ["the", " The", "camelCaseWord", " statement", "...", "=>", "²", "\u00a0", "ß"]


def hard_texts(count=200):
    draw = random.Random(0)
    return [topics["assert"], *("".join(draw.choices(_PARTS, k=8)) for _ in range(count))]


@functools.cache
def trained():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(topics.values()).splitlines()[:3000]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
