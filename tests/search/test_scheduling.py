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
