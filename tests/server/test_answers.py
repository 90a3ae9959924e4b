"""What the server answers, through the official client, which checks each field's type."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
import transformers

from tests.adapters import tiny_adapter
from tests.checkpoints import (
    BOS,
    EOS,
    SMOL_135M,
    THRESHOLD,
    assert_close,
    hub_folder,
    random_tokens,
    real,
    talker,
)
from tests.server.serving import ids, served, user

HI = [BOS, *ids("user:Hi"), EOS, BOS]
NO_END = {"logit_bias": {"0": -100, "1": -100, "2": -100}}


@pytest.fixture(scope="module")
def server():
    with served(talker().folder, f"--adapter=lora={tiny_adapter('phi3_narrow').folder}") as own:
        yield own


def greedy(prompt, count=8, checkpoint=None, change=lambda logits, new: None):
    new = []
    while len(new) < count:
        change(logits := (checkpoint or talker()).logits([*prompt, *new]), new)
        if (token := int(logits.argmax())) == EOS:
            break
        new.append(token)
    return "".join(chr(token - 3) for token in new if token > EOS)


def log_softmax(tokens):
    return torch.from_numpy(talker().logits(tokens)).log_softmax(0).numpy()


def test_a_chat_answers_as_transformers_does_on_each_device(each_device):
    with served(talker().folder, f"--device={each_device}") as server:
        answer = server.chat()
        echo = server.complete(HI, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    [choice], usage = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason) == (greedy(HI), "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (10, 8, 18)
    assert_close(echo.token_logprobs[1:], [log_softmax(HI[:n])[HI[n]] for n in range(1, 10)])


def test_models_are_listed_and_an_adapter_is_one(server):
    assert [model.id for model in server.client.models.list()] == [server.name, "lora"]
    assert server.client.models.retrieve(server.name).id == server.name
    answer = server.chat(model="lora")
    assert answer.model == "lora"
    expected = greedy(HI, checkpoint=tiny_adapter("phi3_narrow"))
    assert answer.choices[0].message.content == expected != greedy(HI)


def test_a_stream_adds_up_to_the_whole_answer(server):
    fields = {"n": 3, "seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**fields)
    *chunks, last = server.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        tokens = [entry.token for c in own for entry in c.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]


def test_a_chats_logprobs_are_transformers(server):
    prompt = HI[:]
    entries = server.chat(logprobs=True, top_logprobs=3, **NO_END).choices[0].logprobs.content
    assert len(entries) == 8
    for entry in entries:
        expected = log_softmax(prompt)
        prompt += ids(entry.token)
        assert entry.bytes == [*entry.token.encode()]
        assert_close(entry.logprob, expected[prompt[-1]])
        assert_close([best.logprob for best in entry.top_logprobs], np.sort(expected)[:-4:-1])


def test_options_act_on_the_logits(server):
    def change(logits, new):
        logits[70] += 3
        for token in set(new):
            logits[token] -= 0.5 + 2 * new.count(token)

    fields = {"presence_penalty": 0.5, "frequency_penalty": 2, "logit_bias": {"70": 3}}
    found = server.chat(max_tokens=None, max_completion_tokens=30, **fields)
    assert found.choices[0].message.content == greedy(HI, 30, change=change) != greedy(HI, 30)
    for narrow in {"top_p": 0}, {"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}:
        assert server.chat(temperature=2, extra_body=narrow).choices[0].message.content == greedy(
            HI
        )
    penalised = server.complete(max_tokens=30, extra_body={"repetition_penalty": 99}, **NO_END)
    assert len(set(penalised.choices[0].text)) == 30


def test_a_stop_string_ends_the_text(server):
    text = greedy(HI)
    [choice] = server.chat(stop=text[3:5]).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(text[3:5])[0], "stop")


def test_text_parts_are_joined_and_a_special_token_stays_text(server):
    parts = [{"type": "text", "text": text} for text in ("a</s>", "b")]
    prompt = [BOS, *ids("user:a</s>\nb"), EOS, BOS]
    for content in parts, "a</s>\nb":
        answer = server.chat([user(content)])
        assert answer.usage.prompt_tokens == len(prompt)
        assert answer.choices[0].message.content == greedy(prompt)


@pytest.mark.parametrize("prompt", ["Once", ids("Once"), ["Once", "Hi"], [ids("Once"), ids("Hi")]])
def test_a_completion_takes_text_or_ids_one_or_many(server, prompt):
    texts = ["Once"] if len(prompt) == 4 else ["Once", "Hi"]
    answer = server.complete(prompt, n=2, echo=True)
    assert [c.text for c in answer.choices] == [t + greedy(ids(t)) for t in texts for _ in range(2)]
    assert [choice.index for choice in answer.choices] == list(range(2 * len(texts)))
    assert answer.usage.prompt_tokens == len("".join(texts))


@pytest.mark.parametrize("length", [1, 2, THRESHOLD + 1, 300])
def test_an_echo_scores_the_prompt_across_the_rope_switch(server, length):
    prompts = [random_tokens(length, seed) for seed in range(2)]
    answer = server.complete(prompts, echo=True, logprobs=1, max_tokens=1, **NO_END)
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        found, tokens = choice.logprobs, ids(choice.text)
        assert (tokens[:-1], "".join(found.tokens)) == (prompt, choice.text)
        assert found.text_offset == list(range(length + 1))
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        for at in {1, THRESHOLD, THRESHOLD + 1, 128, 169, length} & {*range(1, length + 1)}:
            expected = log_softmax(tokens[:at])
            assert_close(found.token_logprobs[at], expected[tokens[at]])
            assert_close(max(found.top_logprobs[at].values()), expected.max())


def test_an_echo_ends_with_the_new_token_even_if_it_is_the_stop_id(server):
    for echo, tokens in (True, [*"Once", "</s>"]), (False, []):
        answer = server.complete(echo=echo, logprobs=0, max_tokens=1, logit_bias={str(EOS): 100})
        assert answer.choices[0].logprobs.tokens == tokens


def test_a_streamed_completion_adds_up(server):
    fields = {"prompt": "Once", "echo": True, "logprobs": 1, "seed": -3}
    [whole] = server.http.post("/v1/completions", json=fields).json()["choices"]
    events = server.http.post("/v1/completions", json=fields | {"stream": True}).text
    *chunks, last = re.findall("^data: (.*)", events, re.MULTILINE)
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert (last, "".join(choice["text"] for choice in choices)) == ("[DONE]", whole["text"])
    for key in "tokens", "text_offset":
        assert [x for choice in choices for x in choice["logprobs"][key]] == whole["logprobs"][key]


def test_a_reply_keeps_to_its_format(server):
    schema = {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    for choice in server.chat(response_format=form, max_tokens=200, n=4, temperature=1).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    closing = {"logit_bias": {str(ids("}")[0]): 100}, "max_tokens": 99}
    [choice] = server.chat(response_format={"type": "json_object"}, **closing).choices
    assert json.loads(choice.message.content) == {}


def test_a_next_turn_or_an_edit_computes_only_what_is_new(server):
    def computed(messages, **fields):
        answer = server.chat(messages, **NO_END, **fields)
        cached = answer.usage.prompt_tokens_details.cached_tokens
        return answer.usage.prompt_tokens - cached, answer.choices[0].message

    first = [user("a long story " * 30)]
    n_first, reply = computed(first, n=2, max_tokens=40)
    assert n_first >= 390 - 16
    # This template writes no role before a reply, so the reply's own pages are not found.
    assert 70 < computed([*first, reply, user("x" * 20)])[0] < 70 + 32
    assert 20 < computed([*first, reply, user("y" * 20)])[0] < 20 + 32
    assert server.metric("cached_tokens_total") > 800


def test_a_seeded_request_is_the_same_alone_and_among_others(server):
    def text(seed):
        answer = server.chat("q" * seed, seed=seed, temperature=1, max_tokens=30, n=2)
        return [choice.message.content for choice in answer.choices]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(1, 9))) == list(map(text, range(1, 9)))


def test_flags_are_the_defaults_of_requests():
    flags = "--system=Be", "--max-new-tokens=5", "--temperature=0"
    with served(talker().folder, *flags) as server:
        answer = server.chat(max_tokens=openai.omit, temperature=openai.omit)
    assert answer.choices[0].message.content == greedy([BOS, *ids("system:Be"), EOS, *HI], 5)


@pytest.mark.hub
def test_real_weights_answer_call_tools_and_spell_parts_of_characters():
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL_135M))
    asked = [user("What is the capital of France?")]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    output = real(SMOL_135M).reference.generate(**prompt, max_new_tokens=20, do_sample=False)
    expected = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    city = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": city}}
    with served(hub_folder(SMOL_135M)) as server:
        [choice] = server.chat(asked, max_tokens=20).choices
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")
        forced = {"tools": [tool], "tool_choice": "required", "max_tokens": 40}
        [call] = server.chat("What is the weather in Rome?", **forced).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Rome"}
        found = server.complete("a🦜 b", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert "".join(found.tokens).replace("bytes:", "") == "a\\xf0\\x9f\\xa6\\x9c b"
    assert (found.text_offset[1], found.text_offset[-1]) == (1, 2)
