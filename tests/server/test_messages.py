"""`/v1/messages`, through Anthropic's client, which checks each field's type."""

import itertools

import anthropic
import pytest

from kvext.scheduling.scheduler import Scheduler
from tests.server.serving import CITY, THINKER, TURNS, call_text, served, user, with_template

TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
REPLY = f"Hm</think>Well.{call_text('Oslo')}{call_text('Rome')}"


@pytest.fixture(scope="module")
def server():
    with served(with_template(THINKER), "--api-key=a", key="a") as own:
        yield own


def summary(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(block.type, getattr(block, keys[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def answered(server, messages="Hi", **fields):
    """Return a message, which streaming must give too."""
    whole = server.message(messages, **fields)
    messages = [user(messages)] if isinstance(messages, str) else messages
    usual = {"model": server.name, "max_tokens": 200, "messages": messages}
    with server.anthropic.messages.stream(**usual | fields) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_it_answers_and_counts_as_a_chat_completion_does(server):
    system = "A long story. " * 5
    extra = {"temperature": 0, "ignore_eos": True}
    chat = server.chat(
        [{"role": "system", "content": system}, user("Hi")],
        reasoning_effort="none",
        extra_body=extra,
    )
    label = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    blocks = [label, {"type": "text", "text": system}]
    message = answered(server, system=blocks, max_tokens=8, extra_body=extra)
    assert summary(message) == ([("text", chat.choices[0].message.content)], "max_tokens", None)
    usage = message.usage
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (80, 8)
    counted = server.anthropic.messages.count_tokens(
        model=server.name, system=system, messages=[user("Hi")]
    )
    assert usage.input_tokens + 80 == chat.usage.prompt_tokens == counted.input_tokens


def test_only_the_line_of_a_billing_label_is_left_out(server, monkeypatch):
    prompts = server.script(monkeypatch, "a")
    server.message(system="x-anthropic-billing-header: cch=1;\nBe brief")
    assert prompts[0].startswith("<s>system:Be brief</s>")


def test_thinking_text_and_calls_are_blocks_that_go_back_into_the_chats_prompt(server, monkeypatch):
    prompts = server.script(monkeypatch, REPLY)
    fields = {"tools": TOOLS, "thinking": THINKING}
    first = answered(server, **fields)
    calls = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Rome"})]
    assert summary(first) == ([("thinking", "Hm"), ("text", "Well."), *calls], "tool_use", None)

    results = [
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "rain"},
        {
            "type": "tool_result",
            "tool_use_id": first.content[3].id,
            "content": "no",
            "is_error": True,
        },
        {"type": "text", "text": "So?"},
    ]
    server.message(
        [user("Hi"), {"role": "assistant", "content": first.content}, user(results)], **fields
    )
    ours = prompts[-1]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    message = server.chat(tools=tools, max_tokens=999).choices[0].message
    results = [{"role": "tool", "content": text} for text in ("rain", "Error: no")]
    server.chat([user("Hi"), message, *results, user("So?")], tools=tools)
    assert ours == prompts[-1]

    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(answered(server, tool_choice=choice, **fields))[0][2:] == calls[:1]


def test_a_stream_has_anthropics_events(server, monkeypatch):
    server.script(monkeypatch, "Hm</think>Yes")
    events = list(server.message(thinking=THINKING, stream=True))
    kinds = [e.delta.type if e.type == "content_block_delta" else e.type for e in events]
    assert " ".join(kind for kind, _ in itertools.groupby(kinds)) == (
        "message_start content_block_start thinking_delta signature_delta content_block_stop "
        "content_block_start text_delta content_block_stop message_delta message_stop"
    )


def test_there_is_no_thinking_unless_it_is_asked_for(server, monkeypatch):
    prompts = server.script(monkeypatch, "Yes")
    assert summary(answered(server)) == ([("text", "Yes")], "end_turn", None)
    assert "<think>" not in prompts[0]
    with served(with_template(TURNS + "<think>")) as always:
        always.script(monkeypatch, "Hm</think>Yes")
        assert summary(answered(always))[0] == [("text", "Yes")]
        assert summary(answered(always, thinking={"type": "adaptive"}))[0][0] == ("thinking", "Hm")


def test_a_stop_sequence_is_named(server, monkeypatch):
    server.script(monkeypatch, "one, two; three")
    message = answered(server, stop_sequences=["x", ";"])
    assert summary(message) == ([("text", "one, two")], "stop_sequence", ";")


def test_the_reply_goes_on_from_a_last_assistant_message(server, monkeypatch):
    prompts = server.script(monkeypatch, " is 4.")
    message = answered(server, [user("2+2"), {"role": "assistant", "content": "It"}])
    assert (prompts[0], message.content[0].text) == ("<s>user:2+2</s><s>assistant:It", " is 4.")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_that_is_cut_short_can_be_sent_back(server, monkeypatch, choice):
    server.script(monkeypatch, '{"name": "weather", "arguments": {"city": "Oslo"}}')
    whole = answered(server, tools=TOOLS, tool_choice=choice)
    assert summary(whole) == ([("tool_use", {"city": "Oslo"})], "tool_use", None)
    for limit in 3, 36:
        cut = answered(server, tools=TOOLS, tool_choice=choice, max_tokens=limit)
        assert cut.stop_reason == "max_tokens"
        turns = [user("Hi"), {"role": "assistant", "content": cut.content}, user("Go on")]
        assert server.message(turns, tools=TOOLS).content


def test_a_format_holds_the_text(server):
    form = {"type": "json_schema", "schema": {"enum": ["only this"]}}
    assert answered(server, output_config={"format": form}).content[0].text == '"only this"'


def test_errors_and_models_have_anthropics_shape(server, monkeypatch):
    def error_of(kind, call):
        with pytest.raises(kind) as caught:
            call()
        assert caught.value.body["type"] == "error"
        return caught.value.body["error"]["type"]

    stranger = server.anthropic.with_options(api_key="b")
    assert error_of(anthropic.AuthenticationError, stranger.models.list) == "authentication_error"
    assert error_of(anthropic.NotFoundError, lambda: server.message(model="a")) == "not_found_error"
    [model] = server.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == (server.name, 8192)
    monkeypatch.setattr(Scheduler, "step", lambda self: 1 / 0)
    assert error_of(anthropic.APIError, lambda: list(server.message(stream=True))) == "api_error"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": [user([{"type": "document", "source": {}}])]}, "'document'"),
        ({"messages": [user([{"type": "thinking", "thinking": "a"}])]}, "must be assistant"),
        ({"messages": [user("a" * 9000)]}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type is 'bash_20250124'"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "name is missing"),
        ({"container": "a"}, "does not support container"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message):
        server.message(extra_body=fields)
