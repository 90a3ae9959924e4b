"""Each of many prompts has its own options; log-probabilities; scoring many pairs."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch

import kvext
from kvext.scheduling.in_order import results_in_order
from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import assert_pool_is_sound


def log_softmax(logits):
    return torch.tensor(logits).log_softmax(-1).numpy()


def test_each_prompt_equals_its_own_generator(each_device):
    model = talker().load(each_device)
    own = [
        {},
        {"max_new_tokens": 3},
        {"do_sample": True, "random_seed": 7, "temperature": 2.0},
        {"repetition_penalty": 0.01, "speculation": {"ngram_size": 1}},
        {"speculation": {"draft_model": talker().load(each_device)}},
        {"no_repeat_ngram_size": 1, "max_length": 20},
    ]
    prompts = [{"prompt": random_tokens(T - 30 + n, n), **options} for n, options in enumerate(own)]
    results = list(model.generate_many(prompts, 12, chunk_size=7, **NO_EOS))
    for prompt, result in zip(prompts, results, strict=True):
        options = {
            k: v for k, v in prompt.items() if k not in ("prompt", "max_new_tokens", "speculation")
        }
        alone = generate(
            new_generator(model, prompt["prompt"], **options, **NO_EOS), len(result.tokens)
        )
        assert prompt["prompt"] + result.tokens == alone
    assert [len(result.tokens) for result in results] == [12, 3, 12, 12, 12, 5]
    assert_pool_is_sound(model)


def test_grammars_stops_and_messages_are_each_prompts_own(each_device):
    prompts = [
        "a",
        {"prompt": "a", "guidance": ("regex", "[0-9]{3}"), "stop": None},
        {"prompt": "a", "stop": "y"},
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "guidance": ("json_schema", {"const": 12}),
        },
        {"prompt": "<s>user:Hi</s><s>", "guidance": None, "stop": None},
        {"messages": [{"role": "user", "content": "Hi"}], "guidance": None, "stop": None},
    ]
    results = list(
        talker().load(each_device).generate_many(prompts, 9, "z", guidance=("regex", "wxyz"))
    )
    assert [r.text for r in results[:3:2]] == ["wxy", "wx"]
    assert re.fullmatch("[0-9]{3}", results[1].text)
    assert (results[3].text, results[3].stop_reason) == ("12", "eos")
    assert results[4] == results[5]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"batch_size": 2}, "one for the whole batch"),
        ({"num_beams": 2}, "num_beams is 2"),
        ({"guidance": ("regex", "(")}, "the regex is not valid"),
        ({"speculation": {"size": 1}}, "'size' is not a speculative option"),
        ({"messages": []}, 'either "prompt" or "messages"'),
    ],
)
def test_a_bad_option_names_its_prompt(own, message):
    results = talker().load().generate_many(["a", {"prompt": "a", **own}], 2)
    next(results)
    with pytest.raises(ValueError, match=rf"prompts\[1\]: .*{message}"):
        next(results)


def test_logprobs_are_of_the_raw_logits(each_device):
    checkpoint = tiny("llama")
    prompts = [[5, 6], {"prompt": [7], "logprobs": 0}, {"prompt": [7], "logprobs": None}]
    options = {"do_sample": True, "temperature": 3, "random_seed": 0, "repetition_penalty": 2}
    first, second, third = checkpoint.load(each_device).generate_many(
        prompts, 5, logprobs=3, **options, **NO_EOS
    )
    expected = log_softmax(checkpoint.all_logits([5, 6, *first.tokens])[1:-1])
    assert_close(first.logprobs, expected[range(5), first.tokens])
    for found, row in zip(first.top_logprobs, expected, strict=True):
        assert list(found) == np.argsort(-row)[:3].tolist()
        assert_close(list(found.values()), row[list(found)])
    assert (len(second.logprobs), second.top_logprobs) == (5, [{}] * 5)
    assert third.logprobs is third.top_logprobs is None


@pytest.mark.parametrize("n_pages", [None, 7])
def test_score_many_matches_the_oracle_across_the_switch_in_any_pool(each_device, n_pages):
    checkpoint = tiny("phi3_narrow")
    model = checkpoint.load(each_device, max_cache_bytes=n_pages and n_pages * PAGE_BYTES)
    pairs = [
        (random_tokens(n, n), random_tokens(k, k)) for n in (3, T - 2, T + 1) for k in (0, 1, 5)
    ]
    for (context, tokens), scores in zip(pairs, model.score_many(iter(pairs)), strict=True):
        expected = [
            log_softmax(checkpoint.logits(context + tokens[:i]))[t] for i, t in enumerate(tokens)
        ]
        assert_close(scores, expected)
    assert model.cache_stats().used_bytes == 0


def test_a_context_is_computed_once_and_a_bad_pair_raises_in_its_turn():
    model = talker().load(prefix_cache=False)
    scores = model.score_many([*(("a context", x) for x in ("one", "two", "three")), ("", "x")])
    assert [len(next(scores)) for _ in range(3)] == [3, 3, 5]
    assert model.cache_stats().computed_tokens == 9 + 2 + 2 + 4
    with pytest.raises(ValueError, match=r"pairs\[3\]: the context is empty"):
        next(scores)


def test_hidden_states_are_the_final_normed_ones(each_device):
    checkpoint, rows = tiny("llama"), [random_tokens(20), [5, 6]]
    generator = new_generator(checkpoint.load(each_device), batch_size=2)
    generator.append_tokens(rows, padded=False)
    states = generator.get_output("hidden_states")
    assert states.shape == (2, 20, 48)
    for found, tokens in zip(states, rows, strict=True):
        with torch.no_grad():
            expected = checkpoint.reference.model(torch.tensor([tokens])).last_hidden_state[0]
        assert_close(found[: len(tokens)], expected.numpy())
    assert not states[1, 2:].any()


def test_the_models_sizes():
    model = tiny("llama").load()
    assert (model.vocab_size, model.context_length) == (131, 8192)


def test_a_bad_prompt_or_an_engine_keeps_no_model_waiting_for_the_collector():
    gc.disable()
    try:
        model = talker().load()
        runtime = weakref.ref(model.core.runtime)
        prompts = enumerate([{"prompt": "a", "max_new_tokens": 9}, "", {"prompt": 5}])
        assert len(list(results_in_order(model.core, model.core.defaults, prompts))) == 3
        kvext.Engine(model)
        del model
        assert runtime() is None
    finally:
        gc.enable()
