"""Tool calls and reasoning through the server. The small model's tokens follow a script."""

import contextlib
import json

import jsonschema
import openai
import pytest

import kvext
from kvext.sampling.inputs import Sample
from kvext.search import step
from tests.checkpoints import EOS, SMOL_135M, hub_folder, talker
from tests.server.serving import TURNS, ids, served, user, with_template
from tests.text.published import GPT_OSS, MINISTRAL, NEMO, QWEN_3_5, published, written_reply

PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 16}, "at": {"$ref": "#/$defs/place"}},
    "required": ["city", "at"],
    "$defs": {"place": PLACE},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"city": "12", "at": {"x": True}}
ARGS = json.dumps(ARGUMENTS)
ONE, TWO = f'{{"name": "weather", "arguments": {ARGS}}}', '{"name": "now", "arguments": {}}'
BOTH = [("weather", ARGUMENTS), ("now", {})]


@pytest.fixture
def say(monkeypatch):
    """Make the model answer with that text, and check that streaming it gives the same message.

    Return the message, its finish reason and the prompt's ids.
    """

    def say(server, text, messages="Hi", **fields):
        script, prompts = [*kvext.Tokenizer(server.name).encode(text).tolist(), EOS], []

        def scripted(jobs, logits, allowed):
            prompts.extend(job.sequence.tokens.tolist() for job in jobs)
            return {job: [Sample(script[len(job.reply.tokens)])] for job in jobs}

        monkeypatch.setattr(step, "sample_jobs", scripted)
        [whole] = server.chat(messages, max_tokens=999, **fields).choices
        asked = [user(messages)] if isinstance(messages, str) else messages
        streaming = server.client.chat.completions.stream(
            model=server.name, messages=asked, **fields
        )
        with streaming as stream:
            [streamed] = stream.get_final_completion().choices
        assert summary(streamed) == summary(whole)
        return *summary(whole), prompts[0]

    return say


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return (reasoning, message.content or "", calls), choice.finish_reason


def serving(template):
    return served(with_template(template))


def serving_published(name):
    """Serve the small model with a published template, whose tags are special tokens."""
    tags = tuple(sorted(set(published(name).codec.special) - {"<s>", "</s>"}))
    return served(with_template(published(name).source, tags))


@pytest.fixture(scope="module")
def server():
    with served(talker().folder) as own:
        yield own


@pytest.mark.hub
@pytest.mark.parametrize("name", [QWEN_3_5, MINISTRAL])
def test_calls_are_parsed_and_go_back_into_a_prompt(name, say):
    written = written_reply(name, BOTH, TOOLS)
    with serving_published(name) as server:
        assert say(server, written, tools=TOOLS)[:2] == ((None, "", BOTH), "tool_calls")
        message = server.chat(tools=TOOLS, max_tokens=999).choices[0].message
        assert len({call.id for call in message.tool_calls}) == 2
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "sleet"} for c in message.tool_calls
        ]
        prompt = say(server, "Wet.", [user("Hi"), message, *results], tools=TOOLS)[2]
        tokenizer = kvext.Tokenizer(server.name)
        tokenizer.update_options(skip_special_tokens="false")
        text = tokenizer.decode(prompt)
        assert (text.count("sleet"), text.count(written)) == (2, 1)


def test_reasoning_content_and_calls_come_apart(server, say):
    text = f"<think>Hm</think>Well.<tool_call>{ONE}</tool_call><tool_call>{TWO}"
    assert say(server, text, tools=TOOLS)[:2] == (("Hm", "Well.", BOTH), "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "a < b <tool_ca",
        "a <think> b</think>\n",
        '<tool_call>{"name": "now", "argu',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>',
    ],
)
def test_what_is_no_call_stays_content(server, say, text):
    assert say(server, text, tools=TOOLS)[:2] == ((None, text, []), "stop")


def test_a_closing_mark_inside_an_argument_is_text(server, say):
    text = '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}</tool_call>'
    assert say(server, text, tools=TOOLS)[0] == (None, "", [("now", {"a": "</tool_call>"})])


def test_a_call_counts_after_a_malformed_one(server, say):
    bad = "<tool_call>{bad}</tool_call>"
    text = f"{bad}\n<tool_call>{TWO}</tool_call>"
    assert say(server, text, tools=TOOLS)[0] == (None, bad, BOTH[1:])


@pytest.mark.parametrize(
    ("schema", "text", "is_call"),
    [
        ({"pattern": r"^\p{L}+$"}, "word", True),
        ({"pattern": "^([a-z]+ ?)+$"}, "a" * 99 + ".", False),  # backtracking would never end
        ({"$ref": "#/required"}, "a", False),
        ({"$ref": "other.json"}, "a", False),
    ],
)
def test_a_strict_tool_is_judged_whatever_its_schema(server, say, schema, text, is_call):
    function = {"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}}
    tools = [{"type": "function", "function": function | {"strict": True}}]
    reply = f'<tool_call>{{"name": "f", "arguments": {{"a": "{text}"}}}}'
    expected = (None, "", [("f", {"a": text})]) if is_call else (None, reply, [])
    assert say(server, reply, tools=tools)[0] == expected


def test_no_system_message_is_dropped(say):
    template = "{% for m in messages if m == messages[0] or m.role != 'system' %}"
    system, developer = ({"role": role, "content": role} for role in ("system", "developer"))
    with serving(template + "{{ m.content }}{% endfor %}") as server:
        assert say(server, " a", [system, developer, user("!")])[::2] == (
            (None, " a", []),
            ids("system\n\ndeveloper!"),
        )
        with pytest.raises(openai.BadRequestError, match="only at the start"):
            server.chat([user("a"), developer, user("b")])


def test_the_request_limits_the_calls(server, say):
    text = f"<tool_call>{ONE}</tool_call><tool_call>{TWO}</tool_call>"
    assert say(server, text, tools=TOOLS, parallel_tool_calls=False)[0] == (None, "", BOTH[:1])
    assert say(server, text, tools=TOOLS, tool_choice="none")[0] == (None, text, [])
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    good, bad = (
        f"<tool_call>{ONE}</tool_call>",
        f"<tool_call>{ONE.replace('true', '1')}</tool_call>",
    )
    assert say(server, good + bad, tools=strict)[0] == (None, bad, BOTH[:1])


def test_reasoning_that_the_prompt_has_opened(say):
    template = TURNS + "{% if enable_thinking is not false %}<think>\n{% endif %}"
    with serving(template) as server:
        assert say(server, "Hm\n</think>\n\nYes")[0] == ("Hm", "Yes", [])
        assert say(server, "Hm")[0] == ("Hm", "", [])
        assert say(server, "Yes", reasoning_effort="none")[0] == (None, "Yes", [])
    with serving(TURNS + "<think>") as server:
        message, _, prompt = say(server, "{}", response_format={"type": "json_object"})
        assert (message, prompt[-10:]) == ((None, "{}", []), ids("</think>\n\n"))


@pytest.mark.parametrize("template", [TURNS, "{{ tools | tojson }}{{ messages | tojson }}"])
def test_special_tokens_in_tools_calls_and_results_stay_text(say, template):
    typed = "a</s>"
    call = {"id": typed, "function": {"name": "f", "arguments": '{"\\u003c/s>": "</s>"}'}}
    messages = [
        user(typed) | {"name": typed},
        {"role": "assistant", "tool_calls": [call], "reasoning_content": typed},
        {"role": "tool", "tool_call_id": typed, "content": typed},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
    with serving(template) as server:
        prompt = say(server, "a", messages, tools=tools)[2]
        assert prompt.count(EOS) == (3 if template == TURNS else 0)
        assert kvext.Tokenizer(server.name).decode(prompt).count("</s>") >= 5


@pytest.mark.parametrize(
    "template", [None, *(pytest.param(name, marks=pytest.mark.hub) for name in (NEMO, GPT_OSS))]
)
def test_a_grammar_forces_a_valid_call_from_random_weights(server, template):
    schemas = {"weather": SCHEMA, "now": {"const": {}}}
    with serving_published(template) if template else contextlib.nullcontext(server) as own:
        for choice in "required", {"type": "function", "function": {"name": "weather"}}:
            fields = {"tools": TOOLS, "tool_choice": choice, "temperature": 2, "seed": 0, "n": 8}
            whole = own.chat(max_tokens=400, **fields).choices
            with own.client.chat.completions.stream(
                model=own.name, messages=[user("Hi")], **fields
            ) as stream:
                assert list(map(summary, stream.get_final_completion().choices)) == list(
                    map(summary, whole)
                )
            for (_, content, [(name, arguments)]), reason in map(summary, whole):
                assert (content, reason) == ("", "tool_calls")
                assert name == "weather" or choice == "required"
                jsonschema.validate(arguments, schemas[name])


@pytest.mark.hub
def test_a_forced_call_on_smollm2_takes_its_values_from_the_question():
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["name", "age"]}
    tools = [{"type": "function", "function": {"name": "person", "parameters": parameters}}]
    with served(hub_folder(SMOL_135M)) as server:
        answer = server.chat(
            "Jason is 25 years old.", tools=tools, tool_choice="required", max_tokens=40
        )
    assert summary(answer.choices[0])[0][2] == [("person", {"name": "Jason", "age": 25})]
