"""Each script runs on the onnxruntime-genai wheel and on kvext, and must see the same things.

They step around that library's defects, which test_defects.py covers.
"""

import functools
import json

import numpy as np
import pytest

import kvext
from tests import peer
from tests.checkpoints import SMOL_135M, hub_folder

pytestmark = pytest.mark.hub


class Session:
    def __init__(self, og, folder):
        config = og.Config(str(folder))
        config.clear_providers()
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}})
        )
        self.og, self.model = og, og.Model(config)
        self.tokenizer = og.Tokenizer(self.model)

    def generator(self, guidance=None, **options):
        params = self.og.GeneratorParams(self.model)
        params.set_search_options(**{"max_length": 200} | options)
        if guidance:
            params.set_guidance(*guidance)
        return self.og.Generator(self.model, params)

    def prompt(self, text):
        messages = json.dumps([{"role": "user", "content": text}])
        return self.tokenizer.apply_chat_template(messages=messages, tools="", template_str="")

    def turn(self, text, before=""):
        return self.tokenizer.encode(
            f"{before}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        )


def run(generator, limit=25):
    """Everything that a decoding loop can see."""
    seen = []
    while len(seen) < limit and not generator.is_done():
        generator.generate_next_token()
        seen.append([generator.get_next_tokens(), generator.token_count(), generator.is_done()])
    return seen


def surface(s):
    yield s.model.type, s.model.device_type, s.og.GeneratorParams(s.model).get_search_options()
    t = s.tokenizer
    yield (
        t.bos_token_id,
        t.eos_token_ids,
        t.pad_token_id,
        t.to_token_id("the"),
        t.to_token_id("no no"),
    )
    text = s.prompt("Héllo  日本語 🙂")
    ids, batch = t.encode(text), t.encode_batch(["one two three", "four"])
    stream = t.create_stream()
    yield text, ids, t.decode(ids), [stream.decode(token) for token in ids]
    yield batch.shape(), batch.as_numpy(), t.decode_batch(batch)
    fresh = s.og.Tokenizer(s.model)
    fresh.update_options(skip_special_tokens="false")
    yield fresh.decode(ids)


def tools(s):
    parameters = {"city": {"type": ["string", "null"], "description": "où", "enum": ["a"]}, "n": {}}
    function = {"name": "f", "parameters": {"type": "object", "properties": parameters}}
    text = json.dumps([{"type": "function", "function": function}, {"name": "flat"}])
    messages = json.dumps([{"role": "system", "content": "", "tools": text}])
    tokenizer = s.og.Tokenizer(s.model)
    tokenizer.update_options(chat_template_kwargs='{"mood": "calm"}')
    for template in [
        "{{ mood + messages[0].tools }}{% for t in tools %}{{ t | tojson }}{% endfor %}",
        "{% if tools is defined %}{{ tools | tojson }}{% endif %}",
    ]:
        for given in (text, ""):
            yield tokenizer.apply_chat_template(messages, template_str=template, tools=given)


def chat(s):
    generator = s.generator()
    for question in ("What is the capital of France?", "And of Italy?", "And of Spain?"):
        first = generator.token_count() == 0
        tokens = (
            s.tokenizer.encode(s.prompt(question)) if first else s.turn(question, "<|im_end|>\n")
        )
        yield generator.append_tokens(tokens), generator.is_done()
        yield run(generator, 60), generator.get_sequence(0)
        assert generator.is_done()


def kept_system_prompt(s):
    generator = s.generator()
    generator.append_tokens(s.tokenizer.encode("<|im_start|>system\nBe brief.<|im_end|>\n"))
    mark = generator.token_count()
    for question in ("Name a red fruit.", "Who wrote Hamlet?"):
        generator.append_tokens(s.turn(question))
        yield run(generator), generator.rewind_to(mark), generator.get_sequence(0)


def edited_prompt(s):
    generator = s.generator()
    generator.append_tokens(s.tokenizer.encode("We flew to Paris, the capital of"))
    for length, text in [(3, " Rome, the capital of"), (0, "The opposite of hot is")]:
        generator.rewind_to(length)
        generator.append_tokens(s.tokenizer.encode(text).tolist())
        yield generator.get_logits(), generator.get_next_tokens(), run(generator, 6)


def multiple_choice(s):
    generator = s.generator()
    generator.append_tokens(s.tokenizer.encode("The sky on a clear day is"))
    mark = generator.token_count()
    for choice in (" deep blue", " bright green today"):
        generator.append_tokens(s.tokenizer.encode(choice))
        yield generator.get_output("logits"), generator.get_logits(), generator.snapshot_state()
        generator.rewind_to(mark)
    generator.append_tokens(s.tokenizer.encode(" often very"))
    for _ in range(2):
        generator.generate_next_token()
        yield generator.get_output("logits")


def masking(s):
    digits = [s.tokenizer.to_token_id(str(digit)) for digit in range(10)]
    generator = s.generator(repetition_penalty=1.5)
    generator.append_tokens(s.tokenizer.encode("The year is"))
    for _ in range(6):
        logits = generator.get_logits()
        masked = np.full_like(logits, -np.inf)
        masked[..., digits] = logits[..., digits]
        yield generator.set_logits(masked), generator.get_logits(), run(generator, 1)


def processors(s):
    for options in [
        {"repetition_penalty": 1.4},
        {"no_repeat_ngram_size": 2},
        {"min_length": 55},
        {"max_length": 40, "chunk_size": 8},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "temperature": 0},
    ]:
        generator = s.generator(**options)
        generator.append_tokens(s.tokenizer.encode(s.prompt("What is the capital of France?")))
        yield run(generator, 22), generator.get_sequence(0)


def rows_that_end_apart(s):
    questions = [
        "What is the capital of France?",
        "Say hello.",
        "What is the capital of the United Kingdom?",
    ]
    generator = s.generator(batch_size=3)
    generator.append_tokens(s.tokenizer.encode_batch([s.prompt(text) for text in questions]))
    yield generator.get_logits().shape, generator.get_next_tokens(), run(generator, 60)
    yield [generator.get_sequence(row) for row in range(3)]
    assert generator.is_done()


def beams(s):
    for text, options in [
        (s.prompt("What is the capital of France?"), {"max_length": 60}),
        (
            s.prompt("What is 2 + 2?"),
            {"max_length": 60, "early_stopping": False, "length_penalty": 2.0},
        ),
        ("Once upon a time", {"max_length": 16, "repetition_penalty": 1.3}),
    ]:
        generator = s.generator(num_beams=3, num_return_sequences=2, **options)
        generator.append_tokens(s.tokenizer.encode(text))
        yield (
            generator.get_logits(),
            run(generator, 60),
            [generator.get_sequence(i) for i in (0, 1)],
        )


def guided(s):
    fields = {"city": {"type": "string"}, "large": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    for guidance in [
        ("json_schema", json.dumps(schema)),
        ("regex", "code [0-9]{4}!"),
        ("lark_grammar", 'start: ("Paris" | "Rome") " has " /[0-9]{1,2}/ " bridges"'),
    ]:
        generator = s.generator(guidance)
        for question in ("Describe Paris.", "Describe Rome."):
            generator.append_tokens(s.turn(question))
            yield run(generator, 40)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # Logits differ by what float16 K/V, our default, rounds away.
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.03, equal_nan=False)
    elif isinstance(theirs, dict):
        assert_same([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@functools.cache
def session(kind):
    folder = hub_folder(SMOL_135M) if kind == "hugging_face" else peer.exported(SMOL_135M)
    return Session(peer.module() if kind == "wheel" else kvext, folder)


@pytest.mark.parametrize(
    "script",
    [
        surface,
        tools,
        chat,
        kept_system_prompt,
        edited_prompt,
        multiple_choice,
        masking,
        processors,
        rows_that_end_apart,
        beams,
        guided,
    ],
)
def test_a_script_sees_the_same_from_both_kinds_of_folder(script):
    theirs = list(script(session("wheel")))
    for kind in ("hugging_face", "exported"):
        assert_same(list(script(session(kind))), theirs)
