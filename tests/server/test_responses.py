"""`/v1/responses`, through the official client, which checks each field's type."""

import itertools
import json

import openai
import pydantic
import pytest

from kvext.scheduling.scheduler import Scheduler
from kvext.server import response_store
from tests.server.serving import CITY, THINKER, call_text, refusal, served, user, with_template

TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
REPLY = f"Hm</think>Well.{call_text('Oslo')}{call_text('Rome')}"


@pytest.fixture(scope="module")
def server():
    with served(with_template(THINKER), "--api-key=a", "--api-key=b", key="a") as own:
        own.http.headers["x-api-key"] = "a"
        yield own


def summary(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_it_answers_as_a_chat_completion_does(server):
    fields = {"temperature": 1, "extra_body": {"seed": 3, "ignore_eos": True}}
    chat = server.chat(
        [{"role": "system", "content": "Be"}, user("Hi")], reasoning_effort="none", **fields
    )
    response = server.respond(
        instructions="Be", max_output_tokens=8, reasoning={"effort": "none"}, **fields
    )
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat.usage.prompt_tokens,
        8,
    )


def test_a_stream_has_each_items_events_in_order(server, monkeypatch):
    server.script(monkeypatch, REPLY)
    whole = server.respond(tools=TOOLS)
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert summary(whole) == [("reasoning", "Hm"), ("message", "Well."), *calls]
    assert whole.usage.output_tokens_details.reasoning_tokens == len("Hm")

    events = list(server.respond(tools=TOOLS, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    call = "output_item.added {0}.delta {0}.done output_item.done".format("function_call_arguments")
    expected = [text.format("reasoning_text"), text.format("output_text"), call, call]
    kinds = [kind for kind, _ in itertools.groupby(event.type for event in events)]
    assert " ".join(kinds).replace("response.", "") == " ".join(
        ["created in_progress", *expected, "completed"]
    )
    final = events[-1].response
    assert summary(final) == summary(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Well."

    with server.client.responses.stream(model=server.name, input="Hi", tools=TOOLS) as stream:
        assert summary(stream.get_final_response()) == summary(whole)


def test_sent_items_and_a_previous_response_give_the_chats_prompt(server, monkeypatch):
    prompts = server.script(monkeypatch, REPLY)
    first = server.respond(tools=TOOLS, instructions="Only now")
    calls = first.output[2:]
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        for call in calls
    ]
    server.respond([user("Hi"), *first.output, *outputs], tools=TOOLS)
    server.respond(outputs, tools=TOOLS, previous_response_id=first.id)

    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    message = server.chat(tools=tools, max_tokens=999).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "rain"} for c in message.tool_calls
    ]
    server.chat([user("Hi"), message, *results], tools=tools)
    assert prompts[1] == prompts[2] == prompts[4]
    assert "Only now" in prompts[0]
    assert prompts[1].count("rain") == 2


def test_a_response_is_stored_for_its_key_alone_and_within_a_bound(server, monkeypatch):
    def is_found(response, client=server.client):
        try:
            client.responses.create(input="b", previous_response_id=response.id, store=False)
        except openai.BadRequestError as error:
            return {"previous_response_not_found": False}[error.code]
        return True

    prompts = server.script(monkeypatch, "Hm</think>Yes")
    monkeypatch.setattr(response_store, "MOST_BYTES", 2000)
    first = list(server.respond("a" * 500, stream=True))[-1].response
    assert is_found(first)
    assert prompts[-1].endswith("<s>assistant:(Hm)Yes</s><s>user:b</s><s><think>")
    assert not is_found(first, server.client.with_options(api_key="b"))
    assert not is_found(server.respond(store=False))
    second = server.respond("a" * 500)
    assert is_found(first)
    server.respond("a" * 500)
    assert (is_found(first), is_found(second)) == (True, False)


def test_a_typed_result_may_follow_reasoning_when_there_are_tools(server, monkeypatch):
    class Answer(pydantic.BaseModel):
        wet: bool

    server.script(monkeypatch, 'Hm</think>{"wet": true}')
    response = server.client.responses.parse(
        model=server.name, input="Hi", tools=TOOLS, text_format=Answer
    )
    assert response.output_parsed == Answer(wet=True)


def test_a_named_tool_is_called(server):
    closing = {"logit_bias": {str(3 + ord('"')): 100}}
    choice = {"type": "function", "name": "weather"}
    response = server.respond(tools=TOOLS, tool_choice=choice, extra_body=closing)
    assert summary(response) == [("weather", {"city": ""})]


def test_a_failure_ends_the_stream_with_an_error(server, monkeypatch):
    monkeypatch.setattr(Scheduler, "step", lambda self: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(server.respond(stream=True))
    text = server.http.post("/v1/responses", json={"input": "a", "stream": True}).text
    assert json.loads(text.rpartition("data: ")[2])["response"]["status"] == "failed"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "is empty"),
        ({"input": [{"role": "user"}]}, "input.0.content is missing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [user([{"type": "input_file"}])]}, "'input_file'"),
        ({"input": [user([{"type": "input_image", "file_id": "a"}])]}, "input.0.content.0.file_id"),
        ({"tools": [{"type": "web_search", "filters": {}}]}, "web_search"),
        ({"background": True}, "background is True"),
        ({"conversation": "a"}, "does not support conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include.0 is"),
        ({"text": {"verbosity": "low"}}, "text.verbosity is 'low'"),
        ({"truncation": "auto"}, "truncation is 'auto'"),
        ({"input": "a" * 9000}, "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, message):
    response = server.http.post("/v1/responses", json={"input": "a"} | fields)
    assert message in refusal(response, 400)
