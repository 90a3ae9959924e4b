"""Who runs in each step: places, prompts' order, and the size of a chunk."""

import pytest

import kvext
from kvext.arguments import batch_options
from kvext.scheduling.prompts import new_job
from kvext.scheduling.scheduler import Scheduler
from tests.checkpoints import NO_EOS, PAGE_BYTES, random_tokens, tiny
from tests.search.test_turns import begin, drained, tokens_of


def begun(engine, prompts, count):
    requests = [engine.create_request() for _ in prompts]
    for request, prompt in zip(requests, prompts, strict=True):
        begin(request, prompt, count)
    return requests


def run(engine):
    return list(engine.run(engine.create_event_buffer(64)))


def computed_by(model, call):
    before = model.cache_stats().computed_tokens
    result = call()
    return model.cache_stats().computed_tokens - before, result


def test_all_places_open_again_once_a_full_pool_has_emptied():
    engine = kvext.Engine(tiny("llama").load(max_cache_bytes=40 * PAGE_BYTES))
    long = begun(engine, [random_tokens(400, seed) for seed in range(2)], 2)
    assert len(tokens_of(drained(engine))) == 4
    short = begun(engine, [random_tokens(5, seed) for seed in range(32)], 2)
    assert [event.request for event in run(engine)] == short
    del long


@pytest.mark.parametrize("n_steps_before", [0, 1])
def test_a_short_prompt_does_not_wait_for_a_long_one(n_steps_before):
    engine = kvext.Engine(tiny("llama").load())
    [long] = begun(engine, [random_tokens(1600)], 1)
    for _ in range(n_steps_before):
        assert not run(engine)
    [short] = begun(engine, [random_tokens(5, 1)], 1)
    assert [event.request for event in run(engine)] == [short]
    assert [event.request for event in drained(engine)] == [long]


def test_chunks_shrink_only_while_another_request_is_decoding():
    model = tiny("llama").load()
    engine = kvext.Engine(model)
    [decoding] = begun(engine, [[5, 6]], 4)
    run(engine)
    [_long] = begun(engine, [random_tokens(1600)], 1)
    steps = [computed_by(model, lambda: run(engine)) for _ in range(4)]
    assert [n_tokens for n_tokens, _ in steps] == [1 + 128, 1 + 128, 1 + 128, 512]
    assert [len(tokens_of(events, decoding)) for _, events in steps] == [1, 1, 1, 0]


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one():
    engine = kvext.Engine(tiny("llama").load())
    [long] = begun(engine, [random_tokens(1100)], 1)
    short, events = [], []
    for seed in range(1, 7):
        short += begun(engine, [random_tokens(512, seed)], 1)
        events += run(engine)
    assert tokens_of(events, long)


@pytest.mark.parametrize("length", [60, 100, 127, 128])
def test_the_oldest_prompt_gets_half_of_the_prompts_tokens_whatever_else_arrives(length):
    engine = kvext.Engine(tiny("llama").load())
    others = begun(engine, [[5, 6]], 99)  # While this one decodes, prompts get 128 tokens a step.
    run(engine)
    [long] = begun(engine, [random_tokens(640)], 1)
    events = []
    for seed in range(1, 1 + 640 // 64):
        others += begun(engine, [random_tokens(length, seed)], 1)
        events += run(engine)
    assert tokens_of(events, long)


def test_a_prompt_that_was_passed_over_frees_its_pages_when_it_is_dropped():
    engine = kvext.Engine(model := tiny("llama").load())
    requests = begun(engine, [random_tokens(1600), random_tokens(400, 1)], 1)
    run(engine)
    del requests
    assert not engine.has_pending_requests()
    assert model.cache_stats().used_bytes == 0


def with_one_paused():
    """Return a model, an engine, and two turns of 13 pages each. Its 22 pages hold only one."""
    model = tiny("llama").load(max_cache_bytes=22 * PAGE_BYTES, prefix_cache=False)
    engine = kvext.Engine(model)
    first, paused = begun(engine, [random_tokens(193, seed) for seed in range(2)], 15)
    assert [event.request for event in run(engine)] == [first]
    return model, engine, first, paused


def test_a_short_prompt_runs_while_a_long_one_is_paused():
    _, engine, first, _paused = with_one_paused()
    [short] = begun(engine, [random_tokens(5, 9)], 1)
    assert [event.request for event in run(engine)] == [first, short]


def test_a_short_prompt_runs_though_it_arrives_just_after_one_that_does_not_fit():
    _, engine, first, _paused = with_one_paused()
    _long, short = begun(engine, [random_tokens(193, 8), random_tokens(5, 9)], 1)
    assert [event.request for event in run(engine) + run(engine)] == [first, first, short]


def test_a_prompt_that_found_the_pool_full_runs_once_a_pause_has_freed_pages():
    engine = kvext.Engine(tiny("llama").load(max_cache_bytes=8 * PAGE_BYTES))
    first, second = begun(engine, [random_tokens(62, seed) for seed in range(2)], 20)
    [short] = begun(engine, [random_tokens(5, 9)], 1)
    steps = [[event.request for event in run(engine)] for _ in range(5)]
    assert steps == [[first, second]] * 3 + [[first], [first, short]]


def test_short_turns_that_pass_a_paused_one_make_nothing_run_twice_and_do_not_starve_it():
    model, engine, _first, paused = with_one_paused()
    short, events = [], []
    for seed in range(15):
        short += begun(engine, [random_tokens(5, 9 + seed)], 3)
        events += run(engine)
    events += run(engine)
    assert tokens_of(events, paused)  # The first turn ended two steps ago.
    events += drained(engine)
    assert all(len(tokens_of(events, request)) == 3 for request in short)
    assert model.cache_stats().computed_tokens == 2 * (193 + 14) + 15 * (5 + 2)


def test_a_turn_that_lost_its_pages_does_not_resume_in_those_of_the_next_to_be_paused():
    engine = kvext.Engine(tiny("llama").load(max_cache_bytes=12 * PAGE_BYTES))
    requests = begun(engine, [random_tokens(60, seed) for seed in range(3)], 50)
    counts = [len(run(engine)) for _ in range(50)]
    assert counts == [3] * 5 + [2] * 32 + [1] * 13
    assert {event.request for event in drained(engine)} == set(requests[1:])


def test_prompts_of_mixed_lengths_in_a_small_pool_are_seldom_computed_twice():
    model = tiny("llama").load(max_cache_bytes=60 * PAGE_BYTES)
    prompts = [random_tokens(5 + seed * 149 % 400, seed) for seed in range(32)]
    results = model.generate_many(
        [{"prompt": each, "max_new_tokens": 10 + len(each) % 31} for each in prompts], **NO_EOS
    )
    n_needed = sum(map(len, prompts)) + sum(len(result.tokens) - 1 for result in results)
    assert model.cache_stats().computed_tokens < 1.15 * n_needed


def test_a_request_with_many_replies_shares_its_places():
    core = tiny("llama").load().core
    options = batch_options(core, {"max_new_tokens": 9, **NO_EOS})
    scheduler = Scheduler(core.runtime, 32, 0, streams=True)
    many = [new_job(core, options, [5, 6], index) for index in range(32)]
    scheduler.add(many)
    assert [outcome.job for outcome in scheduler.step()] == many
    one = new_job(core, options, [7], 0)
    scheduler.add([one])
    assert {outcome.job for outcome in scheduler.step()} == {one, *many[:31]}
    while len(scheduler):
        scheduler.step()
    assert all(job.reply.tokens == many[0].reply.tokens for job in many)


def test_an_overlay_sets_how_many_turns_run_at_once():
    config = kvext.Config(tiny("llama").folder)
    config.overlay('{"engine": {"dynamic_batching": {"max_batch_size": 3}}}')
    engine = kvext.Engine(kvext.Model(config, "cpu"))
    assert engine.get_capabilities().configured_max_batch_size == 3
    requests = begun(engine, [[5]] * 5, 2)
    assert [event.request for event in run(engine)] == requests[:3]


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ('{"dynamic_batching": {"num_blocks": 9}}', "num_blocks is unknown"),
        ('{"static_batching": {}}', "static_batching is unknown"),
        ('{"dynamic_batching": {"max_batch_size": 0}}', "max_batch_size is 0"),
    ],
)
def test_an_overlay_refuses_what_an_engine_would_ignore(engine, message):
    with pytest.raises(ValueError, match=message):
        kvext.Config(tiny("llama").folder).overlay(f'{{"engine": {engine}}}')
