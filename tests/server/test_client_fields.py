"""What real clients send to `/v1/chat/completions`, and the flags that name and speed a model."""

import json
import logging
import pathlib

import jsonschema
import pydantic
import pytest

from kvext.runtime.runtime import Runtime
from kvext.text.guided_schemas import for_guidance
from tests.checkpoints import EOS, talker
from tests.server.serving import (
    CITY,
    THINKER,
    TURNS,
    call_text,
    ids,
    refusal,
    served,
    user,
    with_template,
)

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
WET = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}


def format_of(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}


@pytest.fixture(scope="module")
def server():
    with served(talker().folder) as own:
        yield own


@pytest.fixture(scope="module")
def thinker():
    with served(with_template(THINKER + "{{ mood }}")) as own:
        yield own


def test_hints_and_labels_change_nothing(server):
    cache = {"cache_control": {"type": "ephemeral"}}
    part = {"type": "text", "text": "Hi", "id": "lc_1", **cache}
    noted = user([part]) | {"provider_specific_fields": {"a": 1}, "id": "m1", **cache}
    hints = {"prompt_cache_retention": "24h", "verbosity": "medium", "store": True, **cache}
    hints |= {"prediction": {"type": "content", "content": "a"}, "reasoning_effort": "minimal"}
    assert server.chat([noted], extra_body=hints).choices == server.chat().choices


def test_reasoning_and_template_variables_reach_the_prompt(thinker, monkeypatch):
    prompts = thinker.script(monkeypatch, "a")
    thinker.chat([user("a"), {"role": "assistant", "content": "b", "reasoning": "Hm"}, user("c")])
    assert "assistant:(Hm)b" in prompts[-1]
    for effort, ending in ("minimal", "<s>"), ("xhigh", "<think>"):
        thinker.chat(reasoning_effort=effort)
        assert prompts[-1].endswith(ending)
    plain, spelt = (
        thinker.chat(extra_body={"chat_template_kwargs": {"mood": mood}})
        for mood in ("calm", "</s>")
    )
    assert prompts[-2].endswith("calm")
    assert spelt.usage.prompt_tokens == plain.usage.prompt_tokens  # It is four characters.


@pytest.mark.parametrize(
    ("effort", "level"), [("minimal", "low"), ("xhigh", "high"), ("max", "max")]
)
def test_an_effort_that_the_template_lacks_is_its_nearest_level(monkeypatch, effort, level):
    with served(with_template(TURNS + "{{ reasoning_effort or 'max' }}")) as server:
        prompts = server.script(monkeypatch, "a")
        server.chat(reasoning_effort=effort)
    assert prompts[0].endswith(f"<s>{level}")


def test_ignore_eos_generates_up_to_the_limit(server):
    ending = {"logit_bias": {str(EOS): 100}}
    assert server.chat(**ending).usage.completion_tokens == 0
    assert server.chat(**ending, extra_body={"ignore_eos": True}).usage.completion_tokens == 8


def test_a_repetition_penalty_of_zero_is_off(server):
    assert server.chat(extra_body={"repetition_penalty": 0}).choices == server.chat().choices


def test_a_final_message_is_continued_even_in_its_reasoning(thinker, monkeypatch):
    prompts = thinker.script(monkeypatch, "so</think>Yes")
    messages = [user("a"), {"role": "assistant", "content": "<think>Well, "}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    message = thinker.chat(messages, max_tokens=99, extra_body=extra).choices[0].message
    assert prompts == ["<s>user:a</s><s>assistant:<think>Well, "]
    assert (message.reasoning_content, message.content) == ("so", "Yes")


def test_our_own_call_that_was_cut_short_can_be_sent_back(server, monkeypatch):
    prompts = server.script(monkeypatch, '{"name": "weather", "arguments": {"city": "Oslo"}}')
    message = server.chat(tools=TOOLS, tool_choice="required", max_tokens=45).choices[0].message
    [call] = message.tool_calls
    assert call.function.arguments == '{"city": "Os'
    result = {"role": "tool", "tool_call_id": call.id, "content": "bad JSON"}
    server.chat([user("Hi"), message, result], tools=TOOLS)
    assert json.dumps({"INVALID_JSON": call.function.arguments}) in prompts[-1]


def test_a_schema_from_pydantic_is_served_unless_strict_asks_for_the_impossible(server):
    class Upload(pydantic.BaseModel):
        path: pathlib.Path
        id: pydantic.UUID4
        data: bytes
        tags: set[str]

    schema = Upload.model_json_schema()
    short = {"logit_bias": {str(ids('"')[0]): 100, str(ids("]")[0]): 50}, "max_tokens": 400}
    [choice] = server.chat(response_format=format_of(schema), **short).choices
    assert Upload.model_validate_json(choice.message.content).id.version == 4
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    [choice] = server.chat(tools=tools, tool_choice="required", **short).choices
    assert Upload.model_validate_json(choice.message.tool_calls[0].function.arguments).tags == {""}
    body = {"messages": [user("a")], "response_format": format_of(schema, strict=True)}
    assert "uniqueItems" in refusal(server.http.post(CHAT, json=body), 400)


@pytest.mark.parametrize(("schema", "has_more"), [(WET, False), ({"type": "object"}, True)])
def test_an_object_has_only_the_keys_that_it_lists_if_it_lists_any(server, schema, has_more):
    eager = {"logit_bias": {str(ids(",")[0]): 100, str(ids('"')[0]): 50, str(ids("}")[0]): -100}}
    [choice] = server.chat(response_format=format_of(schema), max_tokens=150, **eager).choices
    assert ("," in choice.message.content) == has_more


def test_one_combined_object_leaves_the_others_closed():
    combined = WET | {"anyOf": [CITY]}
    schema = for_guidance("a", {"properties": {"a": combined, "b": WET}}, is_strict=True)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"a": {"wet": True, "city": "Oslo"}})
    assert not is_valid({"b": {"wet": True, "city": "Oslo"}})
    assert not is_valid({"c": 1})


def test_a_pattern_that_looks_ahead_is_ignored_unless_the_schema_is_strict(server):
    for strict, status in (False, 200), (True, 400):
        form = format_of({"type": "string", "pattern": "^(?!a).*$"}, strict=strict)
        body = {"messages": [user("a")], "max_tokens": 1, "response_format": form}
        assert server.http.post(CHAT, json=body).status_code == status


def test_a_stop_string_applies_only_to_the_content(thinker, monkeypatch):
    thinker.script(monkeypatch, f"a.b</think>c{call_text('St. Ives')}d.e")
    [choice] = thinker.chat(stop=".", tools=TOOLS, max_tokens=200).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("a.b", "cd")
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "St. Ives"}


def test_a_format_does_not_push_a_model_into_a_call(each_device):
    """These weights want neither a call nor JSON, but of the two they would rather call."""
    fields = {"tools": TOOLS, "response_format": format_of({"const": 1}), "max_tokens": 200}
    with served(talker().folder, f"--device={each_device}") as server:
        bias = {str(ids("<")[0]): 100, str(EOS): 100}
        [choice] = server.chat(**fields, logit_bias=bias).choices
    assert (json.loads(choice.message.content), choice.message.tool_calls) == (1, None)


def test_a_model_has_its_served_names_and_its_length():
    flags = "--served-model-name=a", "--served-model-name=b", "--max-length=300"
    with served(talker().folder, *flags) as server:
        cards = [(card.id, card.max_model_len) for card in server.client.models.list()]
        assert cards == [("a", 300), ("b", 300)]
        assert server.chat(model="b").model == "b"
        assert server.name not in refusal(server.http.get("/v1/models/c"), 404)


@pytest.mark.parametrize("flag", ["--ngram-size=1", "--draft-model={}"])
def test_speculation_gives_the_same_text_in_fewer_passes(server, monkeypatch, flag):
    fields = {
        "max_tokens": 60,
        "logit_bias": {"70": 9, "71": 9},
        "extra_body": {"ignore_eos": True},
    }
    runtimes = []
    forward = Runtime.forward
    monkeypatch.setattr(Runtime, "forward", lambda *all: runtimes.append(all[0]) or forward(*all))
    if "draft" in flag:
        del fields["logit_bias"]  # The draft model knows nothing of it.
    expected = server.chat(**fields).choices
    with served(talker().folder, flag.format(talker().folder)) as speculating:
        runtimes.clear()
        assert speculating.chat(**fields).choices == expected
    assert runtimes.count(runtimes[0]) < 45


def test_each_request_has_one_log_line_without_its_text(caplog):
    caplog.set_level(logging.INFO, "kvext.requests")
    with served(talker().folder, "--served-model-name=m") as server:
        server.chat("secret", model="m", extra_body={"ignore_eos": True})
        server.http.post(f"{CHAT}?secret", json={"messages": "secret"})
        server.http.get("/a%0Ab")
    lines = [record.getMessage().split() for record in caplog.records]
    assert [" ".join(line[:4] + line[5:]) for line in lines] == [
        f"127.0.0.1 POST {CHAT} 200 model=m prompt=14 cached=0 new=8",
        f"127.0.0.1 POST {CHAT} 400",
        "127.0.0.1 GET /a%0Ab 404",
    ]
