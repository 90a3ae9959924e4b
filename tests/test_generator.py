import copy
import gc
import pickle
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

import kvext
from kvext.runtime.frame import Frame
from tests.checkpoints import (
    EOS,
    NO_EOS,
    PAGE_BYTES,
    VOCAB,
    assert_close,
    finish,
    generate,
    new_generator,
    random_tokens,
    tiny,
)


@pytest.fixture
def checkpoint():
    return tiny("llama")


@pytest.fixture
def model(checkpoint, each_device):
    return checkpoint.load(each_device)


def state(generator):
    return (
        generator.get_sequence(0).tolist(),
        generator.get_next_tokens().tolist(),
        generator.is_done(),
        generator.get_logits().tolist(),
    )


def test_any_mix_of_append_generate_and_rewind_is_exact(checkpoint, device):
    generator = new_generator(checkpoint.load(device), random_tokens(40), **NO_EOS)
    for seed, length in enumerate([33, 32, 31, 16, 1, 0]):
        generate(generator, 2)
        checkpoint.assert_exact(generator)
        generator.rewind_to(length)
        assert generator.token_count() == length
        if length:
            checkpoint.assert_exact(generator)
            generate(generator, 1)
        generator.append_tokens(random_tokens([1, 5, 18][seed % 3], seed))
        checkpoint.assert_exact(generator)


@pytest.mark.parametrize("chunk_size", [0, 1, 37])
def test_long_prompts_are_exact_in_any_chunks(checkpoint, model, chunk_size):
    generator = new_generator(model, random_tokens(1020), chunk_size=chunk_size, **NO_EOS)
    checkpoint.assert_exact(generator)
    generate(generator, 8)  # across a change in the page table's width
    checkpoint.assert_exact(generator)


def test_greedy_search_takes_the_oracles_best_token(checkpoint, model):
    tokens = generate(new_generator(model, random_tokens(5), **NO_EOS), 30)
    logits = checkpoint.all_logits(tokens)[4:-1]
    logits[:, EOS] = -np.inf
    assert tokens[5:] == logits.argmax(1).tolist()


def test_results_have_onnxruntime_genais_types_and_are_copies(model):
    prompt = np.array(random_tokens(4))
    generator = new_generator(model, prompt)
    before = state(generator)
    results = generator.get_logits(), generator.get_sequence(0), generator.get_next_tokens()
    assert [(r.shape, r.dtype) for r in results] == [
        ((1, 1, VOCAB), np.float32),
        ((4,), np.int32),
        ((1,), np.int32),
    ]
    assert results[2] == prompt[-1]
    for array in (*results, prompt):
        array[:] = 0
    assert state(generator) == before


@pytest.mark.parametrize(
    "tokens",
    [
        (5, 6, 7),
        [[5, 6, 7]],
        np.array([5, 0, 6, 0, 7], np.int64)[::2],
        np.frombuffer(bytes([5, 6, 7]), np.uint8),
        torch.tensor([5, 6, 7]),
    ],
    ids=["tuple", "nested", "strided", "read_only", "torch"],
)
def test_any_integer_container_can_be_appended(checkpoint, tokens):
    generator = new_generator(checkpoint.load(), tokens)
    generator.append_tokens(np.int16(8))
    assert generator.get_sequence(0).tolist() == [5, 6, 7, 8]


@pytest.fixture
def stops_early(checkpoint, tmp_path):
    """A model whose stop id is its third greedy token after `prompt`."""
    prompt = random_tokens(6)
    free = generate(new_generator(checkpoint.load(), prompt, **NO_EOS), 3)
    assert free[-1] not in free[6:-1]
    return checkpoint.edited(tmp_path, eos_token_id=[EOS, free[-1]]).load(), prompt, free


def test_end_of_sequence_is_reported_but_not_stored(checkpoint, stops_early):
    model, prompt, free = stops_early
    generator = new_generator(model, prompt)
    assert finish(generator) == free[:-1]
    assert generator.get_next_tokens() == free[-1]
    before = state(generator)
    generator.generate_next_token()
    assert state(generator) == before
    generator.append_tokens([9, free[-1]])
    assert not generator.is_done()
    checkpoint.assert_exact(generator)


def test_min_length_holds_off_every_stop_id(stops_early):
    model, prompt, free = stops_early
    assert finish(new_generator(model, prompt, min_length=8)) == free[:-1]
    assert len(finish(new_generator(model, prompt, min_length=9, max_length=20))) >= 9


def test_a_rewind_reopens_a_finished_generator(stops_early):
    model, prompt, free = stops_early
    generator = new_generator(model, prompt)
    for length in (len(finish(generator)), 6):
        generator.rewind_to(length)
        assert not generator.is_done()
        assert finish(generator) == free[:-1]


def test_max_length_includes_the_prompt_and_keeps_the_last_token(checkpoint, model):
    generator = new_generator(model, random_tokens(5), max_length=8, **NO_EOS)
    assert len(finish(generator)) == 8
    checkpoint.assert_exact(generator)
    full = new_generator(model, random_tokens(8), max_length=8)
    assert not full.is_done()
    for stuck in (generator, full):
        with pytest.raises(RuntimeError, match="max_length, which is 8"):
            stuck.generate_next_token()


def test_seeds_repeat_reset_restarts_them_and_a_rewind_draws_anew(model):
    options = {"do_sample": True, "random_seed": 7, **NO_EOS}
    generator = new_generator(model, [5], **options)
    first = generate(generator, 12)
    assert generate(new_generator(model, [5], **options), 12) == first
    generator.rewind_to(1)
    assert generate(generator, 12) != first
    generator.reset()
    assert (generator.token_count(), generator.is_done()) == (0, False)
    generator.append_tokens([5])
    assert generate(generator, 12) == first


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.append_tokens([3, VOCAB]), ValueError, "id 131 at index 1.* 0 to 130"),
        (lambda g: g.append_tokens([-1]), RuntimeError, "id -1 "),
        (lambda g: g.append_tokens([2**32 + 5]), ValueError, "id 4294967301 "),
        (lambda g: g.append_tokens([2**70]), ValueError, "vocabulary"),
        (lambda g: g.append_tokens([1.0]), TypeError, "integer token ids, not float64"),
        (lambda g: g.append_tokens(torch.ones(2).bfloat16()), TypeError, "integer token ids"),
        (lambda g: g.append_tokens([True]), TypeError, "not bool"),
        (lambda g: g.append_tokens("hello"), TypeError, "encode it first"),
        (lambda g: g.append_tokens(None), TypeError, "integer token ids"),
        (lambda g: g.append_tokens([[3, 4], [5, 6]]), ValueError, r"shape \[2, 2\]"),
        (lambda g: g.append_tokens([]), ValueError, "empty"),
        (lambda g: g.append_tokens([3] * 11), ValueError, "11 tokens to 20: max_length is 30"),
        (lambda g: g.rewind_to(21), ValueError, "rewind to 21: the sequence has 20 tokens"),
        (lambda g: g.rewind_to(-1), ValueError, "length is -1"),
        (lambda g: g.rewind_to(2.0), TypeError, "length must be an integer"),
        (lambda g: g.get_sequence(1), ValueError, "index is 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(checkpoint, call, error, message):
    model = checkpoint.load()
    generator = new_generator(model, random_tokens(20), max_length=30)
    before = state(generator), model.cache_stats()
    with pytest.raises(error, match=message):
        call(generator)
    assert (state(generator), model.cache_stats()) == before


@pytest.mark.parametrize("method", ["generate_next_token", "get_logits", "get_next_tokens"])
def test_an_empty_generator_asks_for_an_append(checkpoint, method):
    generator = new_generator(checkpoint.load())
    with pytest.raises(ValueError, match="append_tokens first"):
        getattr(generator, method)()
    generator.append_tokens([4])
    checkpoint.assert_exact(generator)


def test_an_interrupted_append_is_undone(checkpoint, model, monkeypatch):
    generator = new_generator(model, random_tokens(20), chunk_size=16)
    before, used = state(generator), model.cache_stats().used_bytes
    load, calls = Frame._load, iter(range(99))

    def interrupted(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        load(*arguments)

    monkeypatch.setattr(Frame, "_load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generator.append_tokens(random_tokens(70))
    assert (state(generator), model.cache_stats().used_bytes) == (before, used)
    generator.append_tokens(random_tokens(30, seed=1))
    checkpoint.assert_exact(generator)


def test_a_rewind_returns_its_pages_and_runs_one_token_again(checkpoint, each_device):
    model = checkpoint.load(each_device, prefix_cache=False)
    generator = new_generator(model, random_tokens(100), **NO_EOS)
    assert model.cache_stats().used_bytes == 7 * PAGE_BYTES
    generator.rewind_to(32)
    stats = model.cache_stats()
    assert (stats.used_bytes, stats.computed_tokens) == (2 * PAGE_BYTES, 100)
    generator.get_logits()
    generator.generate_next_token()
    assert model.cache_stats().computed_tokens == 101
    generator.rewind_to(10)
    generator.append_tokens(random_tokens(90))
    after = model.cache_stats()
    assert (after.computed_tokens, after.reserved_bytes) == (191, stats.reserved_bytes)


def test_closing_and_collecting_return_the_pages(model):
    with new_generator(model, random_tokens(20)) as closed:
        dropped = new_generator(model, random_tokens(40, seed=1))
        assert model.cache_stats().used_bytes == 5 * PAGE_BYTES
    assert model.cache_stats().used_bytes == 3 * PAGE_BYTES
    del dropped
    assert model.cache_stats().used_bytes == 0
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        closed.token_count()


def test_a_generator_outlives_its_model(checkpoint):
    with torch.inference_mode():
        generator = new_generator(checkpoint.load(), [5, 6])
    gc.collect()
    generate(generator, 3)
    checkpoint.assert_exact(generator)


def test_generators_on_threads_give_their_serial_results(checkpoint, model):
    def run(seed):
        generator = new_generator(model, random_tokens(30, seed), **NO_EOS)
        results[seed] = generate(generator, 40), generator.get_logits()[0, 0]

    results = {}
    threads = [threading.Thread(target=run, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3
    for tokens, logits in results.values():
        assert_close(logits, checkpoint.logits(tokens))


def test_a_decode_steps_allocations_do_not_grow_with_the_context(checkpoint):
    model = checkpoint.load()

    def allocated(context):
        generator = new_generator(model, random_tokens(context), **NO_EOS)
        generate(generator, 3)
        tracemalloc.start()
        generator.generate_next_token()
        python_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with torch.profiler.profile(profile_memory=True) as profile:
            generator.generate_next_token()
            torch.empty(1)  # The step may allocate nothing, so this shows that the profiler counts.
        return python_peak, sum(max(e.self_cpu_memory_usage, 0) for e in profile.events())

    short, long = allocated(100), allocated(8004)
    assert long[0] < short[0] + 1000  # a copy of the page table alone would be 2000
    assert long[1] == short[1] > 0


def test_an_empty_generator_is_small_whatever_its_max_length(checkpoint, tmp_path):
    model = checkpoint.edited(tmp_path, max_position_embeddings=2**24).load()
    before = psutil.Process().memory_info()
    generators = [new_generator(model, max_length=2**24) for _ in range(10)]
    after = psutil.Process().memory_info()
    assert max(after.rss - before.rss, after.vms - before.vms) < 5e6
    assert model.cache_stats().reserved_bytes == 0
    assert generators[0].token_count() == 0


def test_a_full_pool_leaves_the_generator_usable(checkpoint):
    model = checkpoint.load(max_cache_bytes=3 * PAGE_BYTES)
    generator = new_generator(model, random_tokens(20), chunk_size=16)
    with pytest.raises(kvext.CacheFullError, match=f"needs {2 * PAGE_BYTES} more bytes"):
        generator.append_tokens(random_tokens(40))
    generator.append_tokens(random_tokens(28))
    assert generator.token_count() == 48
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_is_refused(checkpoint, duplicate):
    model = checkpoint.load()
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(new_generator(model))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)


@pytest.mark.gpu
def test_a_decode_step_on_cuda_allocates_the_same_at_any_context(checkpoint):
    model = checkpoint.load("cuda")

    def allocated(context):
        generator = new_generator(model, random_tokens(context), **NO_EOS)
        generate(generator, 3)
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        generator.generate_next_token()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before

    assert allocated(100) == allocated(8004)
