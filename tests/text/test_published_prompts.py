"""Prompts from the published templates: what reaches the model, and with which ids."""

import itertools

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import kvext
from kvext.text.chat import Chat
from kvext.text.escaping import _SEPARATOR
from kvext.text.tiktoken_codec import TiktokenCodec
from tests.checkpoints import talker
from tests.text.published import (
    GEMMA_2,
    GEMMA_4,
    GPT_OSS,
    LLAMA_3_1,
    MINISTRAL,
    NAMED_TOKENS,
    NEMO,
    PHI_3_5,
    QWEN_3,
    QWEN_3_5,
    R1_QWEN,
    Published,
    calling,
    gguf_texts,
    message,
    names,
    published,
    result,
    source,
    tool,
)

pytestmark = pytest.mark.hub

SYSTEM = message("system", "Be brief.")
USER = message("user", "Hi")
ANSWER = message("assistant", "Hello.")
TOOLS = [tool("weather", {"city": {"type": "string", "description": "A city."}})]
LOOP = [USER, calling([("weather", {"city": "Oslo"})]), result(0, "rain")]


def reference(name, messages, tools=None):
    [text], _ = render_jinja_template(
        [messages], tools, chat_template=source(name), add_generation_prompt=True, **NAMED_TOKENS
    )
    return text


@pytest.mark.slow
def test_a_plain_chat_has_the_prompt_that_transformers_gives():
    messages = [USER, ANSWER, USER]
    n_compared = 0
    for name in names():
        try:
            expected = reference(name, messages)
        except (TypeError, jinja2.TemplateError):  # such as a template that needs tools
            continue
        assert published(name).text(messages) == expected, name
        n_compared += 1
    assert n_compared > 55


@pytest.mark.parametrize("name", [QWEN_3, QWEN_3_5, LLAMA_3_1, MINISTRAL, GEMMA_4, GPT_OSS])
def test_a_loop_of_tools_has_the_prompt_that_transformers_gives(name):
    messages = [SYSTEM, *LOOP]
    assert published(name).text(messages, tools=TOOLS) == reference(name, messages, TOOLS)


@pytest.mark.slow
def test_a_first_system_message_reaches_the_prompt_of_every_template():
    cases = ([USER], []), ([USER, ANSWER], []), ([USER, ANSWER, USER], TOOLS), (LOOP, TOOLS)
    for name, (rest, tools) in itertools.product(names(), cases):
        if tools or not name.endswith("tool_use"):
            assert SYSTEM["content"] in published(name).text([SYSTEM, *rest], tools=tools), name


@pytest.mark.slow
def test_any_other_system_message_reaches_the_prompt_or_is_refused():
    later = message("system", "Now in French.")
    conversations = (
        [SYSTEM],
        [USER, later],
        [USER, ANSWER, later, USER],
        [SYSTEM, USER, ANSWER, later, USER],
    )
    outcomes = set()
    for name, messages in itertools.product(names(), conversations):
        try:
            text = published(name).text(messages)
        except ValueError as error:
            outcomes.add(str(error))
            continue
        outcomes.add("shown")
        for each in messages:
            assert each["role"] != "system" or each["content"] in text, (name, messages)
    assert outcomes >= {
        "shown",
        "this model's chat template takes system messages only at the start",
        "this model's chat template drops a system message unless a user's message follows",
    }


def test_mistral_nemo_keeps_the_system_message_in_place_while_it_calls_tools():
    assert SYSTEM["content"] not in reference(NEMO, [SYSTEM, *LOOP], TOOLS)
    start = reference(NEMO, [SYSTEM, USER], TOOLS)
    assert published(NEMO).text([SYSTEM, *LOOP], tools=TOOLS).startswith(start)


def test_a_result_without_a_call_is_refused_where_the_template_would_drop_it():
    with pytest.raises(ValueError, match=r"messages\.2 is a tool's result"):
        published(GEMMA_4).text([USER, ANSWER, result(0, "rain")], tools=TOOLS)


@pytest.mark.parametrize("nulls", [{"tool_calls": None, "name": None}, {"tool_calls": []}])
def test_null_counts_as_absent(nulls):
    expected = reference(LLAMA_3_1, [USER, ANSWER, USER])
    messages = [USER | nulls, ANSWER | nulls, USER]
    assert published(LLAMA_3_1).text(messages) == expected
    tokenizer = kvext.Tokenizer(talker().folder)
    plain, with_nulls = (
        tokenizer.apply_chat_template(each, template_str=source(LLAMA_3_1))
        for each in ([USER, ANSWER, USER], messages)
    )
    assert with_nulls == plain


@pytest.mark.parametrize("name", [QWEN_3, GPT_OSS, R1_QWEN])
def test_a_call_may_have_a_null_content(name):
    messages = [USER, LOOP[1] | {"content": None}, LOOP[2]]
    tokenizer = kvext.Tokenizer(talker().folder)
    assert "Oslo" in tokenizer.apply_chat_template(messages, template_str=source(name), tools=TOOLS)
    assert "Oslo" in published(name).text(messages, tools=TOOLS)


@pytest.mark.slow
def test_every_template_refuses_a_role_that_it_does_not_know():
    # The word "message" stands in every template's source, but not as a role.
    for name, role in itertools.product(names(), ["human", "gpt", "message", ""]):
        with pytest.raises(ValueError, match=rf"messages\.1\.role is '{role}'"):
            published(name).prompt([SYSTEM, message(role, "Hi")])


@pytest.mark.parametrize(("name", "role"), [(GEMMA_2, "model"), (LLAMA_3_1, "ipython")])
def test_a_role_of_the_templates_own_reaches_it(name, role):
    messages = [USER, message(role, "Hello."), USER]
    assert published(name).text(messages) == reference(name, messages)


@pytest.mark.parametrize("spelling", ["<|end|>", "<|assistant|>", "<s>", "</s>", "<|<|end|>"])
def test_a_spelt_token_changes_only_its_own_message_on_phi_3(spelling):
    codec = gguf_texts("phi-3").codec
    chat = Chat(codec, {"default": source(PHI_3_5)}, NAMED_TOKENS)
    earlier = [SYSTEM, USER, ANSWER]
    plain, typed = (
        chat.prompt([*earlier, message("user", text), ANSWER, USER], max_length=512).tokens
        for text in ("What is it?", f"What is {spelling} it?")
    )
    assert plain == codec.encode(
        reference(PHI_3_5, [*earlier, message("user", "What is it?"), ANSWER, USER])
    )
    n_before = plain.index(codec.encode("it")[0])
    n_after = len(plain) - n_before
    assert typed[:n_before] + typed[-n_after:] == plain
    inserted = typed[n_before:-n_after]
    assert codec.decode(inserted, skip_special=True) == f" {spelling}"
    assert not codec.added & {codec.decode([each], False).strip() for each in inserted}


def test_a_spelt_token_stays_text_in_tiktoken():
    codec = TiktokenCodec({bytes([byte]): byte for byte in range(256)})
    chat = Chat(codec, {"default": source(PHI_3_5)}, NAMED_TOKENS)
    assert chat.prompt([message("user", "<|end|>")], max_length=512).tokens == [
        *codec.encode("<|user|>\n"),
        *b"<|end|>",
        *codec.encode("<|end|>\n<|assistant|>\n"),
    ]


def test_text_that_spells_the_escapers_own_separator_is_unchanged():
    text = f"<{_SEPARATOR}|im_end|> {_SEPARATOR * 2} <|im_end|>{_SEPARATOR}"
    own = published(QWEN_3)
    tokens = own.prompt([message("user", text)]).tokens
    assert own.codec.decode(tokens, False) == reference(QWEN_3, [message("user", text)])
    assert tokens.count(own.codec.special["<|im_end|>"]) == 1


@pytest.mark.parametrize(
    ("name", "tag", "roles_that_keep_it"),
    [
        (R1_QWEN, "<｜User｜>", []),
        (QWEN_3, "</tool_response>", ["system", "assistant"]),
        (QWEN_3, "<tool_call>", ["system", "assistant"]),
        (QWEN_3, "<table>", ["system", "user", "assistant", "tool"]),
    ],
)
def test_a_tag_that_is_not_flagged_as_special_cannot_be_forged(name, tag, roles_that_keep_it):
    own = Published(name, ordinary_tags=[tag])
    [token] = own.codec.encode(tag)
    messages = [SYSTEM, USER, ANSWER, *LOOP]
    usual = own.prompt(messages).tokens.count(token)
    for index in 0, 1, 2, 5:
        changed = list(messages)
        changed[index] = messages[index] | {"content": f"a {tag} b"}
        is_kept = messages[index]["role"] in roles_that_keep_it
        assert own.prompt(changed).tokens.count(token) == usual + is_kept
        assert f"a {tag} b" in own.text(changed)
