"""Tool calls as the published templates write them, parsed back. transformers renders them."""

import json
import re

import pytest

from tests.text.published import (
    END_OF_TURN,
    FUNCTIONARY,
    GEMMA_4,
    GPT_OSS,
    LFM_2,
    LFM_2_5,
    LLAMA_3_1,
    MINISTRAL,
    NEMO,
    QWEN_3,
    QWEN_3_5,
    R1_LLAMA,
    R1_QWEN,
    calling,
    message,
    names,
    published,
    result,
    tool,
    written_reply,
)

pytestmark = pytest.mark.hub

ARGUMENTS = {
    "from": "3.10",
    "text": 'It\'s "so", {a: [1]}\n  then é >>> f(x=1) </parameter> </tool_call> [ARGS]',
    "count": 3,
    "exact": False,
    "place": {"near": [1.5, None, True], "name": "Oslo"},
}
TYPES = {"from": "string", "text": "string", "count": "integer", "exact": "boolean"}
PROPERTIES = {
    key: {"type": TYPES.get(key, "object"), "description": "A value."} for key in ARGUMENTS
}
TOOLS = [tool("get-weather", PROPERTIES), tool("now", {})]
PLAIN_TOOLS = [tool("get-weather", {"from": PROPERTIES["from"]})]  # any template can show these
CALLS = [("get-weather", ARGUMENTS), ("now", {})]
USER = message("user", "Hi")

# The templates of the families that kvext runs, and of their fine-tunes, that write calls.
ONE_CALL_A_TURN = [
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    GPT_OSS,
]
READABLE = [
    *ONE_CALL_A_TURN,
    "Apriel-1.6-15b-Thinker-fixed",
    "Bielik-11B-v3.0-Instruct",
    LFM_2_5,
    "MiMo-VL",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen-QwQ-32B",
    "Qwen-Qwen2.5-7B-Instruct",
    QWEN_3,
    "Qwen3-Coder",
    QWEN_3_5,
    R1_LLAMA,
    R1_QWEN,
    "fireworks-ai-llama-3-firefunction-v2",
    "google-gemma-4-31B-it",
    "google-gemma-4-31B-it-interleaved",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "llama-cpp-deepseek-r1",
    "meetkai-functionary-medium-v3.1",
    FUNCTIONARY,
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openbmb-MiniCPM5-1B",
    "unsloth-Apriel-1.5",
    "unsloth-mistral-Devstral-Small-2507",
]
# Other families' templates that happen to share a form with those.
ALSO_READABLE = [
    "MiniMax-M1",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-Nano-v2",
    "Reka-Edge",
    "StepFun3.5-Flash",
]
# These change a list in place for a call, which transformers' sandbox forbids.
UNSAFE = ["Kimi-K2-Instruct", "Kimi-K2-Thinking"]
# These leave it to the caller to write a call into the content.
WITHOUT_CALLS = [
    "HuggingFaceTB-SmolLM3-3B",
    LFM_2,
    "LFM2.5-Instruct",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
]


@pytest.mark.parametrize("name", READABLE + ALSO_READABLE)
def test_the_calls_that_a_template_writes_come_back(name):
    for calls in [CALLS[:1], CALLS[1:]] + ([] if name in ONE_CALL_A_TURN else [CALLS]):
        reply = written_reply(name, calls, TOOLS)
        _, content, parsed = published(name).parse(reply, TOOLS)
        assert (content.strip(), parsed) == ("", calls), reply


@pytest.mark.parametrize("name", [QWEN_3_5, R1_LLAMA, MINISTRAL, GEMMA_4, GPT_OSS])
def test_a_reply_that_ends_in_a_whole_call_is_never_empty(name):
    whole = written_reply(name, [("get-weather", {"from": "Oslo"})], TOOLS)
    cut_short = whole.partition("Oslo")[0]
    for reply in whole.replace("get-weather", "unknown"), cut_short + whole:
        _, content, calls = published(name).parse(reply, TOOLS)
        assert "Oslo" in content + str(calls), reply


@pytest.mark.slow
def test_a_call_in_any_other_form_stays_content():
    others = set(names()) - {*READABLE, *ALSO_READABLE, *WITHOUT_CALLS, *UNSAFE}
    assert len(others) > 20
    for name in sorted(others):
        reply = written_reply(name, [("get-weather", {"from": "Oslo"})], PLAIN_TOOLS)
        _, content, calls = published(name).parse(reply, PLAIN_TOOLS)
        assert ("Oslo" in content, calls) == (True, []), (name, reply)


@pytest.mark.parametrize("name", ["GLM-4.6", "ByteDance-Seed-OSS", "MiniMax-M3"])
def test_an_unknown_form_is_not_mistaken_for_one_with_the_same_tags(name):
    reply = written_reply(QWEN_3, CALLS[1:], TOOLS).partition("</think>")[2].strip()
    assert published(name).parse(reply, TOOLS) == ("", reply, [])
    assert not published(name).text([USER], tools=TOOLS, tool_choice="required").endswith("call>\n")


@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_a_call_that_we_write_for_a_template_comes_back(name):
    own = published(name)
    start = own.text([USER], tools=TOOLS)
    whole = own.text([USER, calling(CALLS), result(0, "rain"), result(1, "noon")], tools=TOOLS)
    reply = END_OF_TURN.split(re.split("<end_of_turn>|\n\nUser:", whole.removeprefix(start))[0])[0]
    _, content, calls = own.parse(reply, TOOLS)
    assert (content.strip(), calls) == ("", CALLS)


@pytest.mark.slow
def test_every_call_and_result_reaches_the_prompt_of_every_template():
    first = calling([("get-weather", {"from": "Oslo"}), ("get-weather", {"from": "Lima"})])
    second = calling([("get-weather", {"from": "Pune"})], "One more.", first_index=2)
    messages = [USER, first, result(1, "drizzle"), result(0, "sleet"), second, result(2, "haze")]
    for name in names():
        text = published(name).text(messages, tools=PLAIN_TOOLS)
        for word in "Oslo", "Lima", "Pune", "drizzle", "sleet", "haze", "Does it.":
            assert word in text, (name, word)
        if name in ONE_CALL_A_TURN:
            assert sorted(["Oslo", "sleet", "Lima", "drizzle"], key=text.index)[1::2] == [
                "sleet",
                "drizzle",
            ]


def xml_call(*pairs):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in pairs)
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


VERSION = {"enum": ["3.9", "3.10"], "type": "string"}
DEFINITIONS = {
    "version": VERSION,
    "a/b": {"$ref": "#/$defs/version"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]},
    # There are 2**40 ways from the first of these to the last.
    **{f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)},
    "d40": {"type": "string"},
}
AUTO_OR_NUMBER = {"oneOf": [{"const": "auto"}, {"type": "integer"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/version"}, "3.20", "3.20"),
        ({"$ref": "#/$defs/a~1b"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/loop/anyOf/1"}, "true", "true"),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({"$ref": "#/$defs/d0"}, "1", "1"),
        ({"$ref": "other.json"}, "1", 1),
        ({"allOf": [{"$ref": "#/$defs/version"}, {"description": "a"}]}, "3.10", "3.10"),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "number"}]}, "3.10", 3.1),
        ({"anyOf": [{"$ref": "#/$defs/version"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/version"}, {"type": "null"}]}, "None", None),
        (AUTO_OR_NUMBER, "5", 5),
        (AUTO_OR_NUMBER, "auto", "auto"),
        ({"const": "007"}, "007", "007"),
        ({"const": "1e3"}, "1e3", "1e3"),
        ({"enum": [1, "2"]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"type": ["string", "null"]}, "3.10", "3.10"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["integer", "null"]}, "7", 7),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "\n a \n", "\n a \n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "[1]", [1]),
        (True, "a", "a"),
    ],
)
def test_the_whole_schema_decides_the_type_of_an_unquoted_argument(schema, text, value):
    tools = [tool("f", {"a": schema}, **{"$defs": DEFINITIONS})]
    [(_, arguments)] = published(QWEN_3_5).parse(f"</think>{xml_call(('a', text))}", tools)[2]
    assert json.dumps(arguments) == json.dumps({"a": value})


@pytest.mark.parametrize(
    "root",
    [
        {"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"a": VERSION}}}},
        {"oneOf": [{"properties": {"b": {"type": "number"}}}, {"properties": {"a": VERSION}}]},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_an_argument_may_be_declared_outside_the_list_of_properties(root):
    parsed = published(QWEN_3_5).parse(xml_call(("a", "3.10")), [tool("f", {}, **root)])
    assert parsed[2] == [("f", {"a": "3.10"})]


STRINGS = [tool("f", {"a": {"type": "string"}, "b": {"type": "string"}})]
EXAMPLE = xml_call(("b", "1"))


@pytest.mark.parametrize(
    "text",
    [
        "a</parameter>b",
        "a\n</parameter>\nb",
        "</parameter>",
        "a\n</function>\nb",
        "<parameter=b>\n1\n</parameter>",
        "a\n</tool_call>\nb",
    ],
)
def test_an_argument_that_holds_tags_comes_back_as_written(text):
    parsed = published("Qwen3-Coder").parse(xml_call(("a", text), ("b", text)), STRINGS)
    assert parsed == ("", "", [("f", {"a": text, "b": text})])


@pytest.mark.parametrize(
    "reply",
    [
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>",
        xml_call(("a", "x\n<parameter=b>\ny")),
        xml_call(("a", "x"), ("a", "y")),
        xml_call(("a", "x")).replace("<parameter=a>", "stray <parameter=a>"),
        xml_call(("a", "x")).replace("</function>", "<parameter=b>\ny\n</function>"),
        f"<tool_call>\n<function=f>\n<parameter=a>\nAn example: {EXAMPLE}",
    ],
)
def test_a_call_with_a_malformed_parameter_stays_content(reply):
    assert published("Qwen3-Coder").parse(f"So: {reply}", STRINGS) == ("", f"So: {reply}", [])


def test_examples_of_calls_inside_an_argument_are_not_calls():
    text = f"{EXAMPLE}\n{EXAMPLE}"
    parsed = published("Qwen3-Coder").parse(xml_call(("a", text)), STRINGS)
    assert parsed == ("", "", [("f", {"a": text})])


ONE = [("f", {"b": "1"})]


@pytest.mark.parametrize(
    ("reply", "parsed"),
    [
        (f"Hm.\n{EXAMPLE}", ("Hm.", "", ONE)),
        (f"Use <tool_call>.\n{EXAMPLE}\n{EXAMPLE}", ("Use <tool_call>.", "", ONE * 2)),
        (f"Say {EXAMPLE}\n</think>\nNo.", (f"Say {EXAMPLE}", "No.", [])),
        (f"Say {EXAMPLE} or", (f"Say {EXAMPLE} or", "", [])),
        (f"Hm.\n{EXAMPLE.replace('=f', '=g')}", ("Hm.", EXAMPLE.replace("=f", "=g"), [])),
        (f"Hm.</think>Use <tool_call>.\n{EXAMPLE}{EXAMPLE}", ("Hm.", "Use <tool_call>.", ONE * 2)),
    ],
)
def test_a_call_that_ends_a_reply_also_ends_its_reasoning(reply, parsed):
    assert published(QWEN_3_5).parse(reply, STRINGS) == parsed


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('[get-weather(city="x")]', [("get-weather", {"city": "x"})]),
        ('send(from="a")', [("send", {"from": "a"})]),
        (
            '[2fa.import(x-id=-1e-3, class = {"a": null}), send(a="b(c=1)", b=\'\\n\')]',
            [
                ("2fa.import", {"x-id": -1e-3, "class": {"a": None}}),
                ("send", {"a": "b(c=1)", "b": "\n"}),
            ],
        ),
        ('[send("a")]', []),
        ("[send(a=open(b=1))]", []),
        ("[send(**{})]", []),
    ],
)
def test_lfm2_may_use_names_that_python_does_not_allow(text, calls):
    tools = [tool(name, {}) for name in ("get-weather", "send", "2fa.import")]
    reply = f"<|tool_call_start|>{text}<|tool_call_end|>"
    assert published(LFM_2).parse(reply, tools) == ("", "" if calls else reply, calls)


def test_functionary_names_the_user_as_a_recipient():
    own = published(FUNCTIONARY)
    assert own.parse("all\nTry\n>>> 1 + 1", []) == ("", "Try\n>>> 1 + 1", [])
    assert own.parse("all\nWait.>>>now\n{}", TOOLS) == ("", "Wait.", CALLS[1:])
    assert own.text([USER], is_guided=True).endswith(">>>all\n")


def test_a_call_of_gpt_oss_to_a_tool_that_it_was_not_given_is_content():
    reply = "<|channel|>analysis to=python code<|message|>print(1)"
    assert published(GPT_OSS).parse(reply, TOOLS) == ("", "print(1)", [])


NOW = '{"name": "now", "arguments": {}}'


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (QWEN_3, f"<think>\nHm\n</think>\n\nWell.\n<tool_call>\n{NOW}\n</tool_call>"),
        (NEMO, f"<think>Hm</think>Well.[TOOL_CALLS] [{NOW}]"),
        (MINISTRAL, "[THINK]Hm[/THINK]Well.[TOOL_CALLS]now[ARGS]{}"),
        (LFM_2_5, "<think>Hm</think><|tool_call_start|>[now()]<|tool_call_end|>Well."),
        (GEMMA_4, "<|channel>thought\nHm<channel|>Well.<|tool_call>call:now{}<tool_call|>"),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Well.<|end|><|start|>assistant<|channel|>commentary to=functions.now"
            "<|constrain|>json<|message|>{}",
        ),
    ],
)
def test_reasoning_and_content_may_stand_beside_a_call(name, reply):
    assert published(name).parse(reply, TOOLS) == ("Hm", "Well.", CALLS[1:])


def test_only_a_whole_reply_of_llama_is_a_call():
    own = published(LLAMA_3_1)
    assert own.parse(f"<|python_tag|>{NOW}", TOOLS) == ("", "", CALLS[1:])
    for text in '{"name": "Ann"}', f"Try {NOW}":
        assert own.parse(text, TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    ("listed", "patterns", "expected"),
    [
        ({}, {"^v": {"type": "string"}}, "3.10"),
        ({"v": {}}, {"^v": {"type": "string"}}, "3.10"),
        ({}, {"^v": {"type": "number"}}, 3.1),
        ({}, {"(": {"type": "number"}, "^v": {"type": "string"}}, "3.10"),
        ({"v": {"type": "number"}}, {"^w": {"type": "string"}}, 3.1),
    ],
)
def test_the_schemas_of_pattern_properties_are_possible_types(listed, patterns, expected):
    tools = [tool("f", listed, patternProperties=patterns)]
    assert published(QWEN_3_5).parse(xml_call(("v", "3.10")), tools)[2] == [("f", {"v": expected})]


def test_a_parameter_that_the_schema_forbids_is_part_of_the_string_before_it():
    def arguments(first, properties, **more):
        reply = xml_call(("a", first), ("z", "b"), ("n", "1"))
        return published(QWEN_3_5).parse(reply, [tool("f", properties, **more)])[2][0][1]

    listed = {"a": {"type": "string"}, "n": {"type": "integer"}}
    closed = {"properties": listed, "additionalProperties": False}
    whole = {"a": "x\n</parameter>\n<parameter=z>\nb", "n": 1}
    split = {"a": "x", "z": "b", "n": 1}
    assert arguments("x", **closed) == whole
    assert arguments("x", {}, **{"$ref": "#/$defs/c", "$defs": {"c": closed}}) == whole
    assert arguments("x", listed) == split
    assert arguments("x", {}, anyOf=[closed, {"properties": listed}]) == split
    assert arguments("x", **closed, patternProperties={"^z": {}}) == split
    numbers = listed | {"a": {"type": "integer"}}
    assert arguments("2", numbers, additionalProperties=False) == split | {"a": 2}
