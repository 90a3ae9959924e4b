"""The one function from messages to a prompt, and the parser of its reply."""

import copy
import json
import re
import subprocess
import sys

import pytest
import transformers

from kvext.config import Config
from kvext.loading.description import read_texts
from kvext.text.chat import Chat
from kvext.text.chat_template import ChatTemplate
from kvext.text.reply_parser import ParsedReply
from tests.checkpoints import SMOL_135M, hub_folder, talker

TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
TOOLS = [{"type": "function", "function": {"name": "now"}}]
CALL = '<tool_call>{"name": "now", "arguments": {"zone": "UTC"}}</tool_call>'


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def texts_in(folder):
    return read_texts(Config(folder).description)


def chat_with(template=TURNS):
    return Chat(texts_in(talker().folder).codec, {"default": template}, {"bos_token": "<s>"})


def prompt_for(messages=None, template=TURNS, **arguments):
    messages = [message("user", "Hi")] if messages is None else messages
    return chat_with(template).prompt(messages, **{"max_length": 512} | arguments)


def text_of(prompt):
    return texts_in(talker().folder).codec.decode(prompt.tokens, skip_special=False)


@pytest.mark.hub
def test_the_prompt_matches_transformers_however_the_messages_are_written():
    plain = [
        message("system", "Be brief.\n\nBe kind."),
        message("user", "file 1\n2 + 2"),
        message("assistant", "The Nile."),
        message("system", "Now in French."),
        message("user", "日本語?"),
    ]
    parts = [{"type": "text", "text": text} for text in ("file 1", "2 + 2")]
    varied = [
        message("developer", "Be brief."),
        message("System", "Be kind."),
        message("user", parts, name=None),
        message("assistant", "The Nile.", tool_calls=[], refusal=None),
        *plain[3:],
    ]
    reference = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL_135M))
    text = reference.apply_chat_template(plain, tokenize=False, add_generation_prompt=True)
    chat = texts_in(hub_folder(SMOL_135M)).chat
    unused = [message("system", "Unused.")]
    for messages, default in (plain, []), (varied, unused), (plain[1:], plain[:1]):
        before = copy.deepcopy(messages)
        prompt = chat.prompt(messages, max_length=512, default_system=default)
        assert prompt.tokens == reference.encode(text)
        assert messages == before


def test_a_role_or_key_that_the_template_uses_reaches_it():
    template = TURNS + "{{ messages[0].mood if messages[0].role == 'Critic' }}"
    prompt = prompt_for([message("Critic", "a", mood="b")], template)
    assert text_of(prompt) == "<s>Critic:a</s><s>b"


@pytest.mark.parametrize("arguments", [{"zone": "UTC"}, '{"zone": "UTC"}'])
def test_an_earlier_call_has_its_arguments_as_a_dict_or_as_text(arguments):
    call = {"function": {"name": "now", "arguments": arguments}}
    text = text_of(prompt_for([message("assistant", None, tool_calls=[call])]))
    assert text.replace("\n", "") == f"<s>assistant:{CALL}</s><s>"


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_the_parser_gives_the_same_however_the_reply_is_cut(size):
    reply = f"<think>\nHm\n</think>\n\nWell.\n{CALL}\n{CALL}"
    parser = prompt_for(tools=TOOLS).new_parser()
    parts = []
    for start in range(0, len(reply), size):
        parts += parser.add(reply[start : start + size], is_last=start + size >= len(reply))
    assert (ParsedReply(parts).reasoning, ParsedReply(parts).content) == ("Hm", "Well.")
    calls = [part for part in parts if part.kind in ("call", "arguments")]
    assert [part.text for part in calls] == ["now", '{"zone": "UTC"}'] * 2
    assert calls[0].call_id != calls[2].call_id


def test_a_forced_call_gives_its_arguments_as_they_arrive():
    prompt = prompt_for(tools=TOOLS, tool_choice="required")
    assert text_of(prompt).endswith("<s><tool_call>\n")
    assert prompt.grammar(None).startswith("start: ")
    parser = prompt.new_parser()
    assert parser.add('{"name": "now", "argu', is_last=False) == []
    parts = parser.add('ments": {', is_last=False) + parser.add('"\\"}": {}}}\n', is_last=True)
    expected = [("call", "now"), ("arguments", "{"), ("arguments", '"\\"}": {}}')]
    assert [(part.kind, part.text) for part in parts] == expected


def test_our_description_of_the_tools_has_no_example_to_copy():
    text = text_of(prompt_for(tools=TOOLS, tool_choice="required"))
    [definition] = re.findall(r"\{.*\}", text, re.DOTALL)
    assert json.loads(definition)["name"] == "now"


def test_phi_4_mini_gets_its_tools_in_the_system_message():
    # Its published template is in no package, so this one does the same with the key `tools`.
    shown = "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
    template = TURNS.replace("</s>", shown + "</s>")
    call = {"function": {"name": "now", "arguments": {}}}
    messages = [message("user", "Hi"), message("assistant", "", tool_calls=[call])]
    prompt = prompt_for(messages, template, tools=TOOLS)
    system, _, reply = re.findall("<s>[a-z]+:(.*?)</s>", text_of(prompt))
    assert system.startswith('<|tool|>[{"name": "now"')
    assert reply == '<|tool_call|>[{"name": "now", "arguments": {}}]<|/tool_call|>'
    parsed = ParsedReply(prompt.new_parser().add(reply, is_last=True))
    assert (parsed.content, [each.name for each in parsed.tool_calls]) == ("", ["now"])


def test_after_the_first_prompt_each_renders_the_template_once(monkeypatch):
    chat = chat_with(TURNS + "<think>")
    messages = [message("user", "a"), message("system", "b")]
    arguments = {"max_length": 512, "tools": TOOLS, "tool_choice": "required"}
    expected = chat.prompt(messages, **arguments).tokens
    calls = []
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: calls.append(1) or render(*given))
    assert chat.prompt(messages, **arguments).tokens == expected
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"messages": "Hi"}, "messages is 'Hi', but must be a list"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"content": "a"}]}, "messages.0: role is missing"),
        ({"messages": [message("human", "a")]}, "messages.0.role is 'human'"),
        ({"messages": [message("user", None)]}, "messages.0.content is missing"),
        ({"messages": [message("user", 5)]}, "content is 5, but must be a string"),
        ({"messages": [message("user", [{"type": "image"}])]}, "type is 'image'"),
        ({"messages": [message("user", "a", tool_calls=[{}])]}, "only an assistant's"),
        ({"messages": [message("assistant", "", tool_calls=[{}])]}, "name is missing"),
        ({"messages": [message("user", "a" * 40000)]}, "context of 512 tokens is 32768"),
        ({"tools": TOOLS, "is_guided": True}, "only a JSON schema can guide"),
        ({"chat_template_kwargs": {"bos_token": False}}, "holds 'bos_token'"),
        ({"template": ""}, "no default chat template"),
    ],
)
def test_bad_input_is_named(arguments, error):
    with pytest.raises(ValueError, match=error):
        prompt_for(**arguments)


def test_only_a_strict_tool_needs_the_extra():
    script = f"""
import sys
sys.modules["jsonschema"] = sys.modules["pydantic"] = None
from kvext.text.toolbox import Toolbox
tools = {json.dumps(TOOLS)}
print(*Toolbox(tools, "auto").schemas)
tools[0]["function"]["strict"] = True
Toolbox(tools, "auto")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "now\n"
    assert "needs jsonschema, from kvext's extra 'serve'" in result.stderr


def test_a_template_that_is_written_for_lists_of_parts_gets_them():
    parts = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    messages = [message("system", "Be"), message("user", "Hi")]
    assert text_of(prompt_for(messages, TURNS.replace("{{ m.content }}", parts))) == text_of(
        prompt_for(messages)
    )
