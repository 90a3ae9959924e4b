"""Prefix reuse, eviction and the cap."""

import gc
import sys

import numpy as np
import psutil
import pytest
import torch

import kvext
from kvext.system import allowance
from tests.checkpoints import NO_EOS, PAGE_BYTES, generate, new_generator, random_tokens, tiny
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import assert_pool_is_sound
from tests.pretend import device as pretend
from tests.pretend.tensors import memory


def cost(model, tokens, checkpoint=None):
    before = model.cache_stats().computed_tokens
    with new_generator(model, tokens) as generator:
        if checkpoint:
            checkpoint.assert_exact(generator)
    return model.cache_stats().computed_tokens - before


def test_a_new_or_rewound_generator_picks_up_full_pages(checkpoint, model):
    tokens = random_tokens(100)
    assert [cost(model, tokens[:n], checkpoint) for n in (100, 100, 64, 70)] == [100, 4, 1, 6]
    assert cost(model, [*tokens[:20], 3, *tokens[21:]], checkpoint) == 100 - 16
    generator = new_generator(model, tokens)
    generator.rewind_to(45)
    before = model.cache_stats().computed_tokens
    generator.append_tokens(tokens[45:])
    assert model.cache_stats().computed_tokens - before == 4
    checkpoint.assert_exact(generator)


def test_reuse_can_be_turned_off(checkpoint):
    model = checkpoint.load(prefix_cache=False)
    assert [cost(model, random_tokens(64)) for _ in range(2)] == [64, 64]


def test_pages_are_never_reused_across_regimes(checkpoint, model):
    lengths = [T, T + 1, T, T + 1]
    assert [cost(model, random_tokens(n), checkpoint) for n in lengths] == [T, T + 1, 8, 9]


def test_pages_after_embeddings_or_a_compaction_are_not_matched_by_ids(checkpoint, model):
    tokens = random_tokens(100)
    compacted = new_generator(model, tokens)
    compacted.compact([*range(20), *range(30, 100)])
    compacted.append_tokens(tokens)
    visible = compacted.get_sequence(0)
    assert cost(model, visible, checkpoint) == len(visible) - 16

    logits = []
    for value in 1, -1:
        generator = new_generator(model)
        generator.append_embeddings(np.full((16, 48), value))
        generator.append_tokens(tokens[:20])
        logits.append(generator.get_logits())
    assert np.abs(logits[0] - logits[1]).max() > 0.1


def test_the_least_recently_used_pages_are_evicted_first(checkpoint):
    model = checkpoint.load(max_cache_bytes=7 * PAGE_BYTES)
    first, second, third = (random_tokens(48, seed) for seed in range(3))
    order = [first, second, first, third, first, second]
    assert [cost(model, tokens, checkpoint) for tokens in order] == [48, 48, 1, 48, 1, 32]


def test_idle_pages_take_a_quarter_of_what_is_available_at_the_time(checkpoint, monkeypatch):
    monkeypatch.setattr("kvext.runtime.runtime._BYTES_BETWEEN_MEASUREMENTS", 32 * PAGE_BYTES)
    model = checkpoint.load()
    seeds = iter(range(100))
    for n_available in 256, 512:  # Another program has ended in between.
        monkeypatch.setattr(
            allowance,
            "available",
            lambda n=n_available: n * PAGE_BYTES - model.cache_stats().reserved_bytes,
        )
        for _ in range(16):
            cost(model, random_tokens(256, next(seeds)))
        n_pages = model.cache_stats().reserved_bytes // PAGE_BYTES
        assert n_available // 4 <= n_pages <= n_available // 4 + 16


@pytest.mark.skipif(not pretend.IS_NEEDED, reason="it sets the pretend device's memory")
def test_idle_pages_take_a_quarter_of_a_gpus_free_memory(checkpoint, cuda, monkeypatch):
    model = checkpoint.load(cuda)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (32 * PAGE_BYTES, memory.total))
    prompts = [random_tokens(64, seed) for seed in range(8)]
    assert [cost(model, tokens) for tokens in prompts] == [64] * 8
    assert [cost(model, prompts[index]) for index in (7, 6, 0)] == [1, 1, 64]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no cgroups")
@pytest.mark.parametrize(
    ("line", "folder", "file", "key"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/gone", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_available_memory_is_what_a_container_has_left(
    tmp_path, monkeypatch, line, folder, file, key
):
    (tmp_path / "cgroup").write_text(f"{line}\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / file).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 3000\n{key} 1500\n{key}_thp 7\n")
    monkeypatch.setattr(allowance, "_PROCESS", tmp_path)
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path)
    assert allowance.available() == 3500


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS gives no such figure")
def test_available_memory_is_what_psutil_finds_outside_a_container(tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "_PROCESS", tmp_path)
    assert allowance.available() == pytest.approx(psutil.virtual_memory().available, rel=0.05)


def test_a_full_pool_names_the_sizes_and_leaves_every_generator_usable(checkpoint, each_device):
    model = checkpoint.load(each_device, max_cache_bytes=6 * PAGE_BYTES + 5)
    first, second = (new_generator(model, random_tokens(48, seed), **NO_EOS) for seed in range(2))
    sizes = f"{PAGE_BYTES} more bytes, but {6 * PAGE_BYTES} are in use of the {6 * PAGE_BYTES}"
    with pytest.raises(kvext.CacheFullError, match=sizes):
        first.append_tokens([5])
    with pytest.raises(kvext.CacheFullError):
        generate(second, 2)
    checkpoint.assert_exact(first)
    first.rewind_to(10)
    generate(second, 3)
    for generator in first, second:
        checkpoint.assert_exact(generator)
    assert model.cache_stats().reserved_bytes <= 6 * PAGE_BYTES
    assert_pool_is_sound(model)


@pytest.mark.parametrize("options", [{}, {"context_overflow": "slide", "max_length": 64}])
def test_a_refused_crossing_or_slide_keeps_the_kv(checkpoint, options):
    model = checkpoint.load(max_cache_bytes=3 * PAGE_BYTES)
    generator, twin = (
        new_generator(each, random_tokens(T - 4), **options) for each in (model, checkpoint.load())
    )
    for each in generator, twin:
        each.compact(range(6, T - 4))  # so that computing it again would show
    before = model.cache_stats()
    with pytest.raises(kvext.CacheFullError, match=f"{2 * PAGE_BYTES} are in use"):
        generator.append_tokens(random_tokens(50 if options else 20))
    assert model.cache_stats() == before
    for each in generator, twin:
        each.append_tokens([5])
    np.testing.assert_array_equal(generator.get_logits(), twin.get_logits())
    assert_pool_is_sound(model)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/gone", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_caps_the_pool(checkpoint, tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{100 * PAGE_BYTES}\n")
    monkeypatch.setattr("kvext.system.allowance._PROCESS", tmp_path)
    monkeypatch.setattr("kvext.system.allowance._CGROUPS", tmp_path)
    generator = new_generator(model := checkpoint.load(), [5])
    with pytest.raises(kvext.CacheFullError, match="that the container's memory limit allows"):
        generator.append_tokens(random_tokens(1600))
    assert model.cache_stats().computed_tokens == 1
    checkpoint.assert_exact(generator)


def test_a_prompt_past_the_machines_memory_is_refused_before_it_runs(checkpoint, monkeypatch):
    monkeypatch.setattr(allowance, "_machine_bytes", lambda: 100 * PAGE_BYTES)
    model = checkpoint.load(max_cache_bytes=1 << 40)
    with pytest.raises(kvext.CacheFullError, match="that the machine's memory allows"):
        new_generator(model, random_tokens(200 * 16))
    assert model.cache_stats().computed_tokens == 0


def test_rows_with_a_common_prefix_are_refused_before_any_runs(checkpoint):
    model = checkpoint.load(max_cache_bytes=100 * PAGE_BYTES)
    rows = [random_tokens(32) + random_tokens(1200, seed) for seed in (1, 2)]
    with pytest.raises(kvext.CacheFullError):
        new_generator(model, rows, batch_size=2)
    assert model.cache_stats().computed_tokens == 0


def test_a_cap_under_one_page_is_refused(checkpoint):
    with pytest.raises(ValueError, match=f"max_cache_bytes is 100, .* takes {PAGE_BYTES}"):
        checkpoint.load(max_cache_bytes=100)


def test_release_cache_keeps_what_generators_hold(checkpoint, model):
    dropped, kept = (new_generator(model, random_tokens(60, seed), **NO_EOS) for seed in range(2))
    dropped.close()
    model.release_cache()
    stats = model.cache_stats()
    assert stats.reserved_bytes == stats.used_bytes == 4 * PAGE_BYTES
    generate(kept, 6)
    checkpoint.assert_exact(kept)
    assert cost(model, random_tokens(60, seed=1), checkpoint) == 60 - 48


def test_release_cache_lowers_resident_memory():
    model = tiny("phi3_128k").load()
    generator = new_generator(model, [random_tokens(300, s) for s in range(40)], batch_size=40)
    held = model.cache_stats().used_bytes
    generator.close()
    before = psutil.Process().memory_info().rss
    model.release_cache()
    assert before - psutil.Process().memory_info().rss > 0.9 * held > 30e6


@pytest.fixture
def room_for(cuda, monkeypatch):
    """Leaves the GPU that many more bytes."""

    def leave(n_bytes):
        gc.collect()
        if pretend.IS_NEEDED:
            monkeypatch.setattr(memory, "total", memory.used + n_bytes)
        else:
            torch.cuda.empty_cache()
            ballast.append(
                torch.empty(torch.cuda.mem_get_info()[0] - n_bytes, dtype=torch.uint8, device=cuda)
            )

    ballast = []
    yield leave
    ballast.clear()
    torch.cuda.empty_cache()


def test_a_cap_that_is_most_of_the_free_memory_can_be_reached(room_for):
    n_pages = (900 << 20) // PAGE_BYTES
    model = tiny("llama").load("cuda", max_cache_bytes=n_pages * PAGE_BYTES)
    room_for(1 << 30)
    generator = new_generator(model, random_tokens(5))
    for share in (0.1, 0.4, 0.7, 1):
        model.core.runtime.storage.grow(int(n_pages * share))
    assert model.cache_stats().reserved_bytes == n_pages * PAGE_BYTES
    generator.append_tokens([7])
    tiny("llama").assert_exact(generator)


@pytest.mark.parametrize("cap", [1 << 20, 1 << 50])
def test_a_small_cap_or_one_past_the_device_reserves_only_what_is_used(cuda, cap):
    model = tiny("llama").load(cuda, max_cache_bytes=cap)
    new_generator(model, random_tokens(20))
    assert model.cache_stats().reserved_bytes == 2 * PAGE_BYTES


def test_a_pool_at_the_ceiling_of_memory_evicts_without_asking_for_more_each_time(
    cuda, monkeypatch
):
    checkpoint, attempts = tiny("llama"), []
    model = checkpoint.load(cuda)
    cost(model, random_tokens(8 * 16))

    def refuse(*_):
        attempts.append(None)
        raise kvext.CacheFullError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(model.core._backend, "grow_block", refuse)
        for seed in range(1, 9):
            cost(model, random_tokens(20, seed), checkpoint)
    assert len(attempts) == 1
    # It asks again once there is nothing left to evict.
    cost(model, random_tokens(12 * 16, 9), checkpoint)
    assert_pool_is_sound(model)


def test_four_documents_that_are_asked_about_in_turn_are_all_reused(checkpoint):
    model = checkpoint.load()
    documents = [random_tokens(3008, seed) for seed in range(4)]
    for question in [5], [6]:
        list(model.generate_many([each + question for each in documents], 1, batch_size=1))
    assert model.cache_stats().computed_tokens == 4 * 3008 + 8
