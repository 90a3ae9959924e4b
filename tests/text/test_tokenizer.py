import json

import numpy as np
import pytest
import transformers

import kvext
from tests.checkpoints import SMOL_135M, hub_folder

pytestmark = pytest.mark.hub

TEXT = " Héllo,  wörld!\n\n日本語のテキスト 👩‍👩‍👧 done"
MESSAGES = [{"role": "user", "content": 'Say "hi" {{ 6 * 7 }}\nin 日本語'}]


@pytest.fixture(scope="module")
def tokenizer():
    return kvext.Tokenizer(hub_folder(SMOL_135M))


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL_135M))


def test_encode_and_decode_match_transformers(tokenizer, reference):
    ids = tokenizer.encode(TEXT + "<|im_end|>")
    assert ids.dtype == np.int32
    assert ids.tolist() == reference.encode(TEXT + "<|im_end|>")
    assert tokenizer.decode(ids) == TEXT
    assert (tokenizer.encode("").shape, tokenizer.decode([])) == ((0,), "")


def test_special_ids_come_from_the_checkpoint(tokenizer):
    assert (tokenizer.bos_token_id, tokenizer.eos_token_ids, tokenizer.pad_token_id) == (1, [2], 2)
    assert (tokenizer.to_token_id("<|im_end|>"), tokenizer.to_token_id("no such token")) == (2, -1)


def test_streamed_pieces_join_to_the_whole(tokenizer):
    stream = tokenizer.create_stream()
    pieces = [stream.decode(token) for token in tokenizer.encode(f"<|im_start|>{TEXT}")]
    assert "".join(pieces) == TEXT
    assert pieces.count("") > 3


@pytest.mark.parametrize("prompted", [True, False])
def test_the_chat_template_matches_transformers(tokenizer, reference, prompted):
    expected = reference.apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=prompted
    )
    for messages in (MESSAGES, json.dumps(MESSAGES)):
        assert tokenizer.apply_chat_template(messages, add_generation_prompt=prompted) == expected
    assert "{{ 6 * 7 }}" in expected


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim", "m.content[-1].text"])
def test_a_last_message_is_continued_as_in_transformers(tokenizer, reference, shown):
    def content(text):
        return [{"type": "text", "text": text}] if "text" in shown else text

    template = f"{{% for m in messages %}}<{{{{ {shown} }}}}>{{% endfor %}}"
    template += "{{ '<' if add_generation_prompt }}"
    turns = [
        {"role": "user", "content": content("a")},
        {"role": "assistant", "content": content("It is ")},
    ]
    expected = reference.apply_chat_template(
        turns, chat_template=template, tokenize=False, continue_final_message=True
    )
    for _ in range(2):  # the messages are left as they were
        assert (
            tokenizer.apply_chat_template(turns, template_str=template, continue_final_message=True)
            == expected
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"add_generation_prompt": True}, "must be false"),
        ({"messages": []}, "needs a last message"),
        ({"continue_final_message": "thinking"}, "text in its thinking"),
        ({"template_str": "nothing"}, "leaves out the last message"),
    ],
)
def test_what_cannot_be_continued_is_refused(tokenizer, arguments, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.apply_chat_template(
            **{"messages": MESSAGES, "continue_final_message": True} | arguments
        )


def test_absent_tools_are_none_and_a_list_of_tools_passes_unchanged(tokenizer):
    template, tool = "{{ tools is none or tools[0].type }}", {"type": "function", "function": {}}
    assert tokenizer.apply_chat_template(MESSAGES, template_str=template) == "True"
    assert (
        tokenizer.apply_chat_template(MESSAGES, template_str=template, tools=[tool]) == "function"
    )


def test_generation_tags_change_nothing(tokenizer):
    template = "a {%- generation %}b{% endgeneration -%} c"
    assert tokenizer.apply_chat_template(MESSAGES, template_str=template) == "abc"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "template failed"),
    ],
)
def test_templates_run_in_the_sandbox(tokenizer, template, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.apply_chat_template(MESSAGES, template_str=template)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.encode(b"bytes"), TypeError, "text must be a string"),
        (lambda t: t.encode("a\ud800"), ValueError, "lone surrogate at index 1"),
        (lambda t: t.decode([49152]), ValueError, "id 49152"),
        (lambda t: t.decode([[1, 2], [3, 4]]), ValueError, "one row"),
        (lambda t: t.create_stream().decode([1, 2]), ValueError, "one at a time"),
        (lambda t: t.apply_chat_template("hello"), ValueError, "messages is not valid JSON"),
        (lambda t: t.apply_chat_template('["hello"]'), ValueError, "list of objects"),
    ],
)
def test_bad_input_is_named(tokenizer, call, error, message):
    with pytest.raises(error, match=message):
        call(tokenizer)
