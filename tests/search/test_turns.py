"""What kvext's Engine does beyond onnxruntime-genai's."""

import re

import numpy as np
import pytest

import kvext
from kvext import EngineErrorCode, EngineEventFlags, FinishReason
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    EOS,
    PAGE_BYTES,
    TOLERANCE,
    generate,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound


def begin(request, tokens, count, **settings):
    options = kvext.TurnOptions(request)
    options.set_max_generated_tokens(count)
    options.set_min_generated_tokens(0 if "guidance" in settings else count)
    for name, value in settings.items():
        getattr(options, f"set_{name}")(*value if name == "guidance" else [value])
    return request.begin_turn(tokens, options)


def drained(engine):
    buffer, events = engine.create_event_buffer(64), []
    while engine.has_pending_requests():
        events += engine.run(buffer)
    return events


def tokens_of(events, request=None):
    return [e.token for e in events if e.token is not None and request in (None, e.request)]


@pytest.mark.parametrize("n_pages", [None, 6])
def test_resident_requests_take_more_turns_across_the_switch_in_any_pool(each_device, n_pages):
    checkpoint = tiny("phi3_narrow")
    model = checkpoint.load(each_device, max_cache_bytes=n_pages and n_pages * PAGE_BYTES)
    engine = kvext.Engine(model)
    held = {engine.create_request(): [] for _ in range(4)}
    for turn in range(3):
        for seed, (request, tokens) in enumerate(held.items()):
            if (seed + turn) % 4:
                tokens += (prompt := random_tokens(14 + seed, 10 * turn + seed))
                begin(request, prompt, 4)
        events = drained(engine)
        assert not any(event.error_code for event in events)
        for request, tokens in held.items():
            for token in tokens_of(events, request):
                logits = checkpoint.logits(tokens)
                assert logits[token] > np.delete(logits, EOS).max() - TOLERANCE
                tokens.append(token)
    assert list(map(len, held.values())) == [36, 57, 40, 42]
    for request in held:
        request.close()
    assert model.cache_stats().used_bytes == 0
    assert_pool_is_sound(model)


def test_stop_strings_and_guidance_last_one_turn():
    model = talker().load()
    engine, decode = kvext.Engine(model), kvext.Tokenizer(model).decode
    request = engine.create_request()
    begin(request, [5], 3, guidance=("regex", "abcdef"))
    assert decode(tokens_of(drained(engine))) == "abc"
    begin(request, [5], 9, guidance=("regex", "abcdef"), stop_strings=["zz", "cd"])
    *_, last = events = drained(engine)
    assert (decode(tokens_of(events)), last.finish_reason) == ("abcd", FinishReason.STOP_STRING)
    assert (last.matched_stop_string_index, last.usage.generated_tokens) == (1, 4)
    begin(request, [5], 6)
    assert not re.match("[ae]", decode(tokens_of(drained(engine))))


def test_a_seeded_turn_is_a_generators_alone_or_among_others(each_device):
    model = tiny("llama").load(each_device)
    engine = kvext.Engine(model)
    requests = [engine.create_request() for _ in range(3)]
    for request, seed in zip(requests, (4, 5, 4), strict=True):
        begin(request, [5, 6], 8, do_sample=True, seed=seed)
    events = drained(engine)
    first, second, third = (tokens_of(events, request) for request in requests)
    alone = generate(new_generator(model, [5, 6], do_sample=True, random_seed=4, min_length=99), 8)
    assert second != first == third == alone[2:]


@pytest.mark.parametrize("n_right", [0, 2, 5])
def test_draft_tokens_save_passes_and_change_no_token(each_device, n_right):
    model = tiny("llama").load(each_device, prefix_cache=False)
    expected = generate(new_generator(model, [5, 6], min_length=99), 8)[2:]
    engine = kvext.Engine(model)
    begin(request := engine.create_request(), [5, 6], 8)
    first = list(engine.run(engine.create_event_buffer(1)))
    request.set_draft_tokens([t + (i >= n_right) for i, t in enumerate(expected[1:6])])
    before = model.cache_stats().computed_tokens
    assert tokens_of(first + drained(engine)) == expected
    assert model.cache_stats().computed_tokens - before == 7 + 5 - n_right
    assert engine.get_speculative_stats() == {
        "draft_tokens_proposed": 5,
        "draft_tokens_accepted": n_right,
    }


def test_usage_counts_a_prompt_that_was_already_computed():
    engine, cached = kvext.Engine(tiny("llama").load()), []
    for last in (5, 6):
        begin(request := engine.create_request(), [*random_tokens(40), last], 2)
        cached.append(drained(engine)[-1].usage.cached_prompt_tokens)
        request.close()
    assert cached == [0, 32]


def test_a_turn_that_cannot_fit_fails_alone_and_can_be_rewound():
    engine = kvext.Engine(tiny("llama").load(max_cache_bytes=2 * PAGE_BYTES))
    large, small = engine.create_request(), engine.create_request()
    turn, _ = begin(large, random_tokens(40), 2), begin(small, [5], 2)
    failure, *rest = drained(engine)
    assert (failure.request, failure.error_code) == (large, EngineErrorCode.REQUEST_UNSERVICEABLE)
    assert failure.flags == EngineEventFlags.TURN_FINISHED | EngineEventFlags.FAILED
    assert "max_cache_bytes" in failure.error_message
    large.rewind_to_start_of_turn(turn)
    begin(large, [5], 2)
    assert tokens_of(drained(engine)) == tokens_of(rest, small) != []


def test_a_dropped_request_ends_and_frees_its_pages():
    engine = kvext.Engine(model := tiny("llama").load())
    begin(request := engine.create_request(), random_tokens(20), 50)
    engine.run(engine.create_event_buffer(1))
    del request
    assert not engine.has_pending_requests()
    assert model.cache_stats().used_bytes == 0


def test_a_turn_that_waits_for_its_place_gives_up_its_pages():
    engine = kvext.Engine(tiny("llama").load(max_cache_bytes=4 * PAGE_BYTES))
    begin(old := engine.create_request(), random_tokens(40), 1), drained(engine)
    others = [engine.create_request() for _ in range(32)]
    for seed, request in enumerate(others):
        begin(request, random_tokens(35, seed + 1), 1)
    begin(old, [5], 1)
    assert [event.finish_reason for event in drained(engine)] == [
        FinishReason.MAX_GENERATED_TOKENS
    ] * 33


def test_an_older_prompt_goes_first_whatever_its_adapter():
    engine, adapters = kvext.Engine(model := tiny("llama").load()), kvext.Adapters(model)
    adapters.load(tiny_adapter("llama").folder, "a")
    options = kvext.TurnOptions(first := engine.create_request())
    options.set_active_adapter(adapters, "a")
    (
        first.begin_turn([5, 6, 7], options),
        begin(_later := engine.create_request(), random_tokens(600), 1),
    )
    assert [event.request for event in engine.run(engine.create_event_buffer(9))] == [first]


@pytest.mark.parametrize(
    ("name", "harmless", "restricting"),
    [
        ("temperature", [0, 1], [0.5, 1.5]),
        ("top_k", [0, 1], [2]),
        ("top_p", [0, 1], [0.5]),
        ("min_p", [0], [0.1, 1]),
    ],
)
def test_a_parameter_that_restricts_sampling_needs_do_sample(name, harmless, restricting):
    engine = kvext.Engine(tiny("llama").load())

    def begin_with(**search_options):
        request = engine.create_request()
        options = kvext.TurnOptions(request)
        options.set_search_options(**search_options)
        return request.begin_turn([5], options)

    for value in harmless:
        assert begin_with(**{name: value}) == 1
    for value in restricting:
        with pytest.raises(ValueError, match=f"{name} is {value}.*, but do_sample is false"):
            begin_with(**{name: value})
        assert begin_with(**{name: value}, do_sample=True) == 1
