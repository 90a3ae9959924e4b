"""Several generators step or append in one pass, and each gets what it would alone."""

import itertools
import threading

import numpy as np
import pytest

import kvext
from kvext.errors import InputError, TerminatedError
from kvext.runtime.frame import Frame
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    EOS,
    NO_EOS,
    PAD,
    PAGE_BYTES,
    VOCAB,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, stages

SAMPLED = {"do_sample": True, "random_seed": 1}


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass."""
    sizes = []
    run = Frame.run

    def counted(frame, step, *more):
        sizes.append(len(step.tokens))
        return run(frame, step, *more)

    monkeypatch.setattr(Frame, "run", counted)
    return sizes


def only(token):
    return np.eye(VOCAB, dtype=np.float32)[token] * 100


def one_of_each_kind(model):
    """Return generators that differ in all that a generator can, each with its number of rows."""
    prompt = random_tokens(T - 3)

    def started(**options):
        return new_generator(model, prompt, **NO_EOS | options)

    adapters = kvext.Adapters(model)
    adapters.load(tiny_adapter("phi3_narrow").folder, "a")
    adapted = started()
    adapted.set_active_adapter(adapters, "a")
    guided = started(**SAMPLED)
    guided.set_guidance("regex", "[a-z]{30}")
    forced = started()
    forced.set_guidance("regex", "abc[a-z]def[a-z]{30}", enable_ff_tokens=True)
    given = started()
    given.set_logits(only(77))
    compacted = started()
    compacted.compact([0, *range(9, len(prompt))])
    ended = started(min_length=0)
    ended.set_logits(only(EOS))
    ended.generate_next_token()
    batch = new_generator(model, [prompt[:9], [PAD] * 5 + prompt[:4]], batch_size=2)
    batch.set_logits([only(5), only(EOS)])
    return {
        started(): 1,
        adapted: 1,
        started(num_return_sequences=2, temperature=2.0, **SAMPLED): 2,
        started(num_beams=3, num_return_sequences=3): 3,
        started(speculation={"ngram_size": 1}, repetition_penalty=0.01): 1,
        started(speculation={"draft_model": talker().load()}): 1,
        started(context_overflow="slide", max_length=T + 2, keep_first=2): 1,
        guided: 1,
        forced: 1,
        given: 1,
        compacted: 1,
        ended: 1,
        batch: 2,
    }


def shown(generator, n_rows=1):
    sequences = [generator.get_sequence(row).tolist() for row in range(n_rows)]
    return sequences, generator.get_next_tokens().tolist(), generator.stop_reason()


def test_generators_of_every_kind_get_what_they_would_alone(each_device):
    model = talker().load(each_device)
    together = one_of_each_kind(model)
    alone = one_of_each_kind(talker().load(each_device))

    def step(count):
        for _ in range(count):
            model.generate_next_tokens(list(together))
            for generator in alone:
                generator.generate_next_token()
            assert [*itertools.starmap(shown, together.items())] == [
                *itertools.starmap(shown, alone.items())
            ]

    def assert_same_outputs():
        for ours, theirs in zip(together, alone, strict=True):
            assert_close(ours.get_logits(), theirs.get_logits())
            assert_close(ours.get_output("logits"), theirs.get_output("logits"))

    step(6)
    tokens = [random_tokens(1 + index % 4, index) for index in range(len(alone) - 1)]
    tokens.append([[5, 6, 7], [8, PAD, PAD]])
    model.append_tokens(list(together), tokens)
    for generator, own in zip(alone, tokens, strict=True):
        generator.append_tokens(own)
    assert_same_outputs()
    step(3)
    assert_same_outputs()
    assert_pool_is_sound(model)


@pytest.mark.parametrize("name", ["phi3_narrow", "gemma3", "qwen3_5"])
def test_forks_take_one_pass_for_a_step_and_one_for_an_append(name, each_device, passes):
    checkpoint = tiny(name)
    model = checkpoint.load(each_device)
    root = new_generator(model, random_tokens(20), **NO_EOS)
    forks = [root.fork() for _ in range(5)]
    passes.clear()
    model.append_tokens(iter(forks), [random_tokens(1 + seed, seed) for seed in range(5)])
    for _ in range(3):
        model.generate_next_tokens(forks)
    assert passes == [15, 5, 5]  # The first step has the append's logits.
    for fork in forks:
        checkpoint.assert_exact(fork)


def test_equal_prompts_are_computed_once_for_each_adapter():
    checkpoint = tiny("llama")
    model = checkpoint.load(prefix_cache=False)
    adapters = kvext.Adapters(model)
    adapters.load(tiny_adapter("llama").folder, "a")
    generators = [new_generator(model) for _ in range(4)]
    for generator in generators[2:]:
        generator.set_active_adapter(adapters, "a")
    model.append_tokens(generators, np.tile(random_tokens(40), (4, 1)))
    assert model.cache_stats().computed_tokens == 80
    for index, generator in enumerate(generators):
        (checkpoint if index < 2 else tiny_adapter("llama")).assert_exact(generator)


@pytest.mark.parametrize("last", [5, 6], ids=["equal", "with a common prefix"])
def test_the_kv_of_a_file_reaches_no_other_generator(last, tmp_path):
    model = tiny("llama").load(prefix_cache=False)
    prompt = random_tokens(40)
    new_generator(model, prompt).save(tmp_path / "state")
    loaded = kvext.Generator.load(model, tmp_path / "state")
    fresh = new_generator(model)
    model.append_tokens([loaded, fresh], [[5], [*prompt, last]])
    assert model.cache_stats().computed_tokens == 40 + 1 + 41


def test_no_pass_is_longer_than_any_generators_chunk_size(passes):
    model = tiny("llama").load()
    generators = [new_generator(model, chunk_size=size) for size in (0, 9, 7)]
    model.append_tokens(generators, [random_tokens(10, seed) for seed in range(3)])
    assert passes == [7, 7, 7, 7, 2]


def test_no_generators_is_no_work(passes):
    model = tiny("llama").load()
    model.generate_next_tokens([])
    model.append_tokens([], [])
    assert not passes


def test_a_bad_generator_is_named_and_none_changes():
    model = tiny("llama").load()
    good = new_generator(model, [5, 6], **SAMPLED)
    closed = good.fork()
    closed.close()
    cancelled = good.fork()
    cancelled.set_runtime_option("terminate_session", "1")
    full = new_generator(model, [5], max_length=2, **NO_EOS)
    full.generate_next_token()
    cases = [
        (good, InputError, r" is generators\[0\] again"),
        (new_generator(tiny("llama").load(), [5]), InputError, " belongs to another model"),
        (model, TypeError, " must be a kvext.Generator, not Model"),
        (closed, InputError, " is closed"),
        (cancelled, TerminatedError, ": the session is terminated"),
        (full, InputError, ": cannot .* max_length"),
    ]
    for bad, error, message in cases:
        with pytest.raises(error, match=r"^generators\[1\]" + message):
            model.generate_next_tokens([good, bad])
        with pytest.raises(error, match=r"^generators\[1\]" + message):
            model.append_tokens([good, bad], [[7], [8]])
    with pytest.raises(InputError, match=r"generators\[1\]: cannot generate: .* is empty"):
        model.generate_next_tokens([good, new_generator(model)])
    with pytest.raises(TypeError, match="generators must be a list of generators, not Generator"):
        model.generate_next_tokens(good)
    assert generate(good, 5) == generate(new_generator(model, [5, 6], **SAMPLED), 5)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[5]], "must hold ids for each of the 2 generators"),
        (itertools.repeat([5]), "must hold ids for each of the 2 generators"),
        ([[5], [6, VOCAB]], rf"tokens\[1\] holds the id {VOCAB} at index 1"),
        ([[5], []], r"generators\[1\]: tokens is empty"),
        ([[5], [[6], [7]]], r"generators\[1\]: tokens has shape \[2, 1\]"),
    ],
)
def test_bad_tokens_are_named_and_none_is_appended(tokens, message):
    model = tiny("llama").load()
    generators = [new_generator(model, [5]) for _ in range(2)]
    with pytest.raises(InputError, match=message):
        model.append_tokens(generators, tokens)
    assert [each.token_count() for each in generators] == [1, 1]


def test_a_set_is_refused_because_it_would_pair_generators_and_tokens_at_random():
    model = tiny("llama").load()
    generators = [new_generator(model, [5]) for _ in range(2)]
    with pytest.raises(TypeError, match="generators must be a list, not a set"):
        model.append_tokens(set(generators), [6, 7])
    with pytest.raises(TypeError, match="tokens must be a list, not a set"):
        model.append_tokens(generators, {6, 7})
    assert [each.token_count() for each in generators] == [1, 1]


def test_a_generator_that_can_choose_no_token_takes_back_the_others_tokens():
    model = talker().load()
    good = new_generator(model, [5, 6], **SAMPLED)
    stuck = new_generator(model, [5])
    stuck.set_guidance("regex", "a")
    stuck.set_logits(np.where(only(7), 0, -np.inf))
    with pytest.raises(InputError, match=r"^generators\[1\]: "):
        model.generate_next_tokens([good, stuck])
    assert generate(good, 5) == generate(new_generator(model, [5, 6], **SAMPLED), 5)


def test_a_full_pool_refuses_all_though_each_would_fit_alone():
    checkpoint = tiny("llama")
    model = checkpoint.load(max_cache_bytes=5 * PAGE_BYTES)
    generators = [new_generator(model, random_tokens(32, seed), **NO_EOS) for seed in range(2)]
    model.generate_next_tokens(generators)
    before = list(map(shown, generators))
    with pytest.raises(kvext.CacheFullError):
        model.generate_next_tokens(generators)
    with pytest.raises(kvext.CacheFullError):
        model.append_tokens(generators, [[5], [6]])
    assert list(map(shown, generators)) == before
    assert_pool_is_sound(model)
    generators.pop().close()
    model.generate_next_tokens(generators)
    checkpoint.assert_exact(generators[0])


def test_another_threads_call_on_any_of_the_generators_waits_for_the_end(monkeypatch):
    model = tiny("llama").load()
    first, second, bystander = (new_generator(model, [5], chunk_size=4) for _ in range(3))
    seen = {}

    def read(generator):
        seen[generator] = generator.token_count(), model.cache_stats().computed_tokens

    threads = [threading.Thread(target=read, args=[each]) for each in (second, bystander)]
    run = Frame.run

    def run_and_start(*arguments):
        for thread in threads:
            if not thread.ident:
                thread.start()
        return run(*arguments)

    monkeypatch.setattr(Frame, "run", run_and_start)
    model.append_tokens([first, second], [random_tokens(400, seed) for seed in range(2)])
    for thread in threads:
        thread.join()
    assert seen[second] == (401, 803)
    assert seen[bystander][0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("appends", [False, True], ids=["step", "append"])
def test_a_fault_at_any_stage_leaves_all_undone_or_all_done(appends):
    model = tiny("llama").load()

    def prepared():
        kinds = SAMPLED, {"num_beams": 2}
        generators = [new_generator(model, random_tokens(15), **own, **NO_EOS) for own in kinds]
        model.generate_next_tokens(generators)
        return generators

    def call():
        if appends:
            model.append_tokens(generators, [[5, 6], [7]])
        else:
            model.generate_next_tokens(generators)

    def future():
        model.generate_next_tokens(generators)
        return list(map(shown, generators))

    generators = prepared()
    undone = future()
    generators = prepared()
    numbers = stages(call)
    done = future()
    for stage in numbers[::4]:  # test_faults.py tries every stage, with one generator.
        generators = prepared()
        has_raised = fails(call, stage, ERRORS[stage % 3], model)
        assert_pool_is_sound(model)
        assert future() in ([undone, done] if has_raised else [done]), stage
