import contextlib
import gc
import signal
import threading

import numpy as np
import pytest

import kvext
from kvext.runtime.frame import Frame
from kvext.search.job import Job
from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, stages, watched
from tests.editing.machine import edit_at_random

SAMPLED = {"do_sample": True, "random_seed": 1}
SLIDING = {"context_overflow": "slide", "max_length": T + 1, "keep_first": 2}
STEP = kvext.Generator.generate_next_token
CASES = {
    "sampled_rows_cross": ({"num_return_sequences": 2, **SAMPLED}, STEP),
    "beams": ({"num_beams": 2}, STEP),
    "speculation": ({"speculation": {"ngram_size": 1}, "repetition_penalty": 0.01}, STEP),
    "sliding_step": (SLIDING, STEP),
    "sliding_append": (SLIDING, lambda g: g.append_tokens([5, 6])),
    "append": ({"chunk_size": 32}, lambda g: g.append_tokens(random_tokens(30))),
    "embeddings": ({}, lambda g: g.append_embeddings(np.ones((2, 48)))),
    "rewind": ({"num_beams": 2}, lambda g: g.rewind_to(20)),
    "compact": ({}, lambda g: g.compact([0, *range(20, T + 1)])),
    "reset": (SAMPLED, lambda g: g.reset()),
    "options": ({}, lambda g: g.set_search_options(**SAMPLED)),
    "append_to_beams": ({"num_beams": 2}, lambda g: g.append_tokens([5, 6])),
    # Compacted K/V cannot be computed again, so an edit that is undone must have kept it.
    "compacted_rewind": ({}, lambda g: g.rewind_to(10)),
    "compacted_compact": ({}, lambda g: g.compact([0, *range(5, 20)])),
    "compacted_append_crosses": ({}, lambda g: g.append_tokens(random_tokens(9))),
    "compacted_sliding_append": (SLIDING, lambda g: g.append_tokens(random_tokens(19))),
    "compacted_speculation": ({"speculation": {"ngram_size": 1}, "repetition_penalty": 0.01}, STEP),
}


def test_random_edits_and_faults_leave_every_generator_exact(each_device):
    edit_at_random(each_device)


def future(generator):
    """All that a caller could tell two states apart by."""
    shown = generator.get_sequence(0).tolist(), generator.stop_reason()
    generator.append_tokens([7])
    return (shown, generate(generator, 2)), generator.get_logits()


# Each case takes seconds, so `make test` runs only these.
QUICK_CASES = {"append", "rewind", "reset", "options", "compacted_rewind"}


@pytest.mark.parametrize(
    "case",
    [case if case in QUICK_CASES else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
)
def test_a_fault_at_any_stage_leaves_a_call_undone_or_done(case):
    options, call = CASES[case]
    model = tiny("phi3_narrow").load()

    def prepared():
        model.release_cache()
        generator = new_generator(model, random_tokens(T), **options, **NO_EOS)
        if case.startswith("compacted"):
            generator.compact([0, 1, *range(12, T - 5)])
        generator.generate_next_token()
        return generator

    undone, generator = future(prepared()), prepared()
    numbers = stages(lambda: call(generator))
    done, outcomes = future(generator), []
    assert done[0] != undone[0]
    for stage in numbers:
        del generator
        generator = prepared()
        has_raised = fails(lambda: call(generator), stage, ERRORS[stage % 3], model)  # noqa: B023
        assert_pool_is_sound(model)
        tokens, logits = future(generator)
        is_done = tokens == done[0]
        assert tokens == (done if is_done or not has_raised else undone)[0], stage
        assert_close(logits, (done if is_done else undone)[1])
        if has_raised:
            outcomes.append(is_done)
    assert outcomes == sorted(outcomes)  # there is one moment at which it takes effect
    assert not outcomes[0]


def test_a_second_ctrl_c_at_any_stage_of_the_undo_leaves_it_to_the_next_call(monkeypatch):
    model = tiny("llama").load()
    generator = new_generator(model, random_tokens(60))
    generator.compact([0, *range(20, 60)])
    expected = future(generator.fork())

    def interrupted_rewind():
        with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
            patch.setattr(Job, "restart", lambda *_: 1 / 0)
            generator.rewind_to(10)

    for stage in stages(interrupted_rewind):
        with monkeypatch.context() as patch:
            patch.setattr(Job, "restart", Job.restart)  # in case the patch's own undo is cut short
            fails(interrupted_rewind, stage, KeyboardInterrupt, model)
        tokens, logits = future(generator.fork())
        assert tokens == expected[0], stage
        assert_close(logits, expected[1])
        assert_pool_is_sound(model)


def test_a_compaction_that_was_undone_is_exact_when_it_is_made_again(monkeypatch):
    model = tiny("llama").load(prefix_cache=False)
    generator, plain = (new_generator(model, random_tokens(60)) for _ in range(2))
    kept = [0, *range(20, 60)]
    with monkeypatch.context() as patch:
        patch.setattr(Job, "restart", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generator.compact(kept)
    generator.compact(kept)
    plain.compact(kept)
    assert_close(future(generator)[1], future(plain)[1])


def test_ctrl_c_while_another_thread_is_let_in_leaves_the_model_free():
    model = tiny("llama").load(prefix_cache=False)
    generator = new_generator(model, [5], chunk_size=16)
    model.core.runtime.transactions._waiting_threads.add(0)  # a thread that never takes its turn

    def append():
        generator.append_tokens(random_tokens(20))

    for stage in stages(append):
        generator.rewind_to(1)
        fails(append, stage, KeyboardInterrupt, model)
        assert generator.token_count() in (1, 21)
    tiny("llama").assert_exact(generator)
    assert_pool_is_sound(model)


def test_beams_go_on_after_a_refused_append_as_if_it_had_not_been_tried():
    def beams():
        model = tiny("llama").load(prefix_cache=False, max_cache_bytes=18 * PAGE_BYTES)
        generator = new_generator(model, random_tokens(160), num_beams=3, **NO_EOS)
        generate(generator, 3)
        return model, generator

    (model, generator), (plain_model, plain) = beams(), beams()
    with pytest.raises(kvext.CacheFullError):
        generator.append_tokens(random_tokens(300))
    assert generate(generator, 3) == generate(plain, 3)
    assert model.cache_stats() == plain_model.cache_stats()


def test_ctrl_c_in_a_long_prefill_answers_within_a_chunk(monkeypatch):
    model, load = tiny("llama").load(), Frame._load
    generator = new_generator(model, [5], chunk_size=64)

    def pressed(*arguments):
        load(*arguments)
        if model.cache_stats().computed_tokens > 64:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Frame, "_load", pressed)
        with pytest.raises(KeyboardInterrupt):
            generator.append_tokens(random_tokens(4000))
    assert model.cache_stats().computed_tokens <= 1 + 2 * 64
    assert generator.token_count() == 1
    tiny("llama").assert_exact(generator)


def test_generators_may_be_collected_and_closed_at_every_stage_of_a_step():
    checkpoint, model = tiny("llama"), tiny("llama").load()
    generator = new_generator(model, random_tokens(20), chunk_size=16)
    others = [generator.fork() for _ in range(400)]
    for other in others[::20]:
        other.append_tokens(random_tokens(20, seed=1))

    def finalise(_):
        if others:
            others.pop().close() if len(others) % 3 else others.pop()

    watched(lambda: generator.append_tokens(random_tokens(60, seed=2)), finalise)
    assert not others
    del other
    gc.collect()
    checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)
    assert model.cache_stats().used_bytes == 5 * model.core.runtime.storage.page_bytes


def test_two_threads_on_one_generator_never_corrupt_it():
    checkpoint, model = tiny("phi3_narrow"), tiny("phi3_narrow").load()
    generator, errors = new_generator(model, random_tokens(T - 5), **NO_EOS), []

    def edit(seed):
        try:
            for count in range(1, 60):
                generator.append_tokens(random_tokens(count % 7 + 1, seed))
                generator.generate_next_token()
                generator.fork().rewind_to(1)
                generator.rewind_to(T - 5)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=edit, args=[seed]) for seed in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
    assert generator.get_sequence(0).tolist() == random_tokens(T - 5)
    checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)
