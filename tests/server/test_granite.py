"""Whole tool loops on Granite 4's real weights, with the official clients and `model.chat`."""

import json

import pydantic
import pytest

import kvext
from tests.checkpoints import hub_folder
from tests.server.serving import CITY, served, user

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Lima?"
RESULT = json.dumps({"sky": "foggy", "celsius": 17})
ABOUT = {"name": "get_weather", "description": "Get a city's current weather"}
TOOLS = [{"type": "function", "function": ABOUT | {"parameters": CITY}}]


class Weather(pydantic.BaseModel):
    sky: str
    celsius: int


@pytest.fixture(scope="module")
def server():
    with served(hub_folder(GRANITE), "--dtype=auto", "--temperature=0") as own:
        yield own


def test_a_chat_completion_calls_a_tool_and_reuses_its_prompt(server):
    first = server.chat(QUESTION, tools=TOOLS, max_tokens=60)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Lima"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = server.chat([user(QUESTION), message, result], tools=TOOLS, max_tokens=60)
    assert "foggy" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_a_forced_call_ends_its_last_string_where_a_free_one_does(server):
    [choice] = server.chat(QUESTION, tools=TOOLS, tool_choice="required", max_tokens=60).choices
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Lima"}'


def test_responses_give_a_call_and_then_a_typed_result(server):
    tools = [{"type": "function", **ABOUT, "parameters": CITY, "strict": True}]
    fields = {"model": server.name, "tools": tools, "text_format": Weather, "max_output_tokens": 60}
    first = server.client.responses.parse(input=QUESTION, **fields)
    [call] = first.output
    assert (call.name, call.parsed_arguments) == ("get_weather", {"city": "Lima"})
    output = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with server.client.responses.stream(
        input=[output], previous_response_id=first.id, **fields
    ) as stream:
        assert stream.get_final_response().output_parsed == Weather(sky="foggy", celsius=17)


def test_messages_call_a_tool_and_go_on_from_a_begun_reply(server):
    tools = [ABOUT | {"input_schema": CITY}]
    with server.anthropic.messages.stream(
        model=server.name, max_tokens=60, messages=[user(QUESTION)], tools=tools
    ) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Lima"})
    turns = [
        user(QUESTION),
        {"role": "assistant", "content": first.content},
        user([{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]),
        {"role": "assistant", "content": "The sky in Lima is"},
    ]
    second = server.message(turns, tools=tools, stop_sequences=["."])
    assert "foggy" in second.content[0].text
    assert second.content[0].text.startswith(" ")
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", ".")


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_chat_in_python_runs_the_same_loop(quantize):
    model = kvext.Model(hub_folder(GRANITE), "cpu", quantize=quantize)
    fields = {"tools": TOOLS, "max_new_tokens": 60}
    first = model.chat(QUESTION, **fields)
    [call] = first.tool_calls
    assert (first.text, call.name, call.arguments) == ("", "get_weather", {"city": "Lima"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = model.chat([user(QUESTION), first.message, result], schema=Weather, **fields)
    assert Weather.model_validate_json(second.text) == Weather(sky="foggy", celsius=17)
