"""The folder's limit and privacy, the writer's memory, and all that can go wrong with the disk."""

import os
import random
import shutil
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from kvext.disk import disk_cache, folder
from kvext.disk.folder import Folder
from tests.checkpoints import assert_close, new_generator, random_tokens, tiny
from tests.disk.folders import (
    N_LEFT,
    PROMPT,
    ask,
    catalog_of,
    n_computed,
    page_files,
    query,
    size_of,
    stalled_disk,
)
from tests.editing.faults import assert_pool_is_sound

PAGE_BYTES = 4096  # of the small llama in float32
DOCUMENTS = [random_tokens(200, seed) for seed in range(1, 6)]
THREE_DOCUMENTS = 175_000  # bytes
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")


def test_the_limit_holds_and_the_least_recently_used_goes_first(tmp_path):
    a, b, c, d, _ = DOCUMENTS
    one, other = (
        tiny("llama").load(cache_dir=tmp_path, max_disk_bytes=THREE_DOCUMENTS) for _ in range(2)
    )
    # The second use of `a` finds it in memory, and counts all the same.
    for model, tokens in (one, a), (other, b), (other, c), (one, a), (other, d):
        ask(model, tokens)
        model.flush_cache()
        assert one.cache_stats().disk_bytes == size_of(tmp_path) <= THREE_DOCUMENTS
    assert [n_computed(tmp_path, tokens) for tokens in (a, c, d)] == [N_LEFT] * 3
    assert n_computed(tmp_path, b) > 150


def test_a_prefix_loses_its_end_first(tmp_path):
    tokens = random_tokens(1000)
    assert n_computed(tmp_path, tokens, max_disk_bytes=THREE_DOCUMENTS) == 1000
    assert 300 < n_computed(tmp_path, tokens, max_disk_bytes=THREE_DOCUMENTS) < 450
    tiny("llama").load(cache_dir=tmp_path, max_disk_bytes=100_000)
    assert size_of(tmp_path) <= 100_000
    assert 600 < n_computed(tmp_path, tokens) < 750


def test_the_default_limit_is_a_tenth_of_the_free_space(tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(free=10 * THREE_DOCUMENTS - size_of(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for tokens in DOCUMENTS:
        n_computed(tmp_path, tokens)
    assert len(page_files(tmp_path)) == 3


def test_a_look_up_and_a_write_do_no_more_work_in_a_folder_ten_times_as_large(
    tmp_path, monkeypatch
):
    instructions, connect = [], sqlite3.connect

    def counting(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.set_progress_handler(lambda: instructions.append(0), 1)
        return connection

    def work(n_files):
        cache_dir = tmp_path / str(n_files)
        filler = Folder(cache_dir, None)
        for _ in range(n_files):
            filler.write({os.urandom(32): np.zeros(8, np.uint8) for _ in range(5)}, None, 0)
        instructions.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            assert [n_computed(cache_dir) for _ in range(2)] == [200, N_LEFT]
        return len(instructions)

    assert 0 < work(300) < 1.2 * work(30)


@on_posix
def test_its_files_are_private_and_it_leaves_the_users_own_alone(tmp_path):
    own = tmp_path / "kvext-cache"
    own.mkdir()
    users = [tmp_path / "pages-000000000001.safetensors", own / "model.safetensors"]
    for path in users:
        path.write_text("mine")
    for path in tmp_path, own:
        path.chmod(0o777)
    umask = os.umask(0)
    try:
        for tokens in DOCUMENTS:
            n_computed(tmp_path, tokens, max_disk_bytes=1 << 16)
        catalog_of(tmp_path).write_text("so that the whole cache is thrown away" * 10)
        n_computed(tmp_path)
    finally:
        os.umask(umask)
    assert [path.read_text() for path in users] == ["mine"] * 2
    ours = [tmp_path, own, catalog_of(tmp_path), *page_files(tmp_path)]
    assert [path.stat().st_mode & 0o777 for path in ours] == [0o777, 0o700, 0o600, 0o600]


@on_posix
def test_another_users_folder_is_neither_read_nor_written(tmp_path, monkeypatch, caplog):
    n_computed(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert [n_computed(tmp_path), n_computed(tmp_path, DOCUMENTS[0])] == [200, 200]
    assert len(page_files(tmp_path)) == 1
    assert "it belongs to another user" in caplog.text


def test_a_stalled_disk_holds_up_no_call_and_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_WAITING_BYTES", 8 * PAGE_BYTES)
    model = tiny("llama").load(cache_dir=tmp_path)
    with stalled_disk(monkeypatch):
        for tokens in DOCUMENTS:
            ask(model, tokens, chunk_size=32)
        writes = model.core.disk._writer.tasks()
        copies = [page for write in writes for page in (write.pages or {}).values()]
        assert sum(page.nbytes for page in copies) == 8 * PAGE_BYTES
        assert not page_files(tmp_path)
    model.flush_cache()
    assert [n_computed(tmp_path, tokens) for tokens in DOCUMENTS] == [N_LEFT] * 5


@pytest.mark.parametrize("n_waiting", [1, 100])
@pytest.mark.parametrize("how", ["evicted", "compacted"])
def test_a_page_that_is_overwritten_before_its_turn_is_written_as_it_was_or_not_at_all(
    how, n_waiting, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk_cache, "_MOST_WAITING_BYTES", n_waiting * PAGE_BYTES)
    model = tiny("llama").load(cache_dir=tmp_path, max_cache_bytes=13 * PAGE_BYTES)
    with stalled_disk(monkeypatch), new_generator(model, PROMPT, chunk_size=16) as generator:
        if how == "compacted":
            generator.compact([0, *range(20, 200)])
        else:
            generator.reset()
            generator.append_tokens(DOCUMENTS[0])
        generator.get_logits()
    model.flush_cache()
    assert n_computed(tmp_path) == (N_LEFT if n_waiting == 100 else 200 - 16)


def test_a_flush_returns_inside_a_call_as_in_a_signals_handler(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_WAITING_BYTES", PAGE_BYTES)
    model = tiny("llama").load(cache_dir=tmp_path)
    model.core.runtime.transactions.run(lambda: (ask(model, chunk_size=16), model.flush_cache()))
    assert n_computed(tmp_path) == N_LEFT


def flip(path, at):
    contents = bytearray(path.read_bytes())
    contents[at] ^= 4
    path.write_bytes(contents)


def swap_two_pages(path):
    contents, size = path.read_bytes(), PAGE_BYTES
    path.write_bytes(contents[: -2 * size] + contents[-size:] + contents[-2 * size : -size])


DAMAGE = {
    "one bit": lambda cache_dir: flip(page_files(cache_dir)[0], -5000),
    "header": lambda cache_dir: flip(page_files(cache_dir)[0], 8),
    "swapped": lambda cache_dir: swap_two_pages(page_files(cache_dir)[0]),
    "cut short": lambda cache_dir: os.truncate(page_files(cache_dir)[0], 9000),
    "no file": lambda cache_dir: page_files(cache_dir)[0].unlink(),
    "catalog's header": lambda cache_dir: flip(catalog_of(cache_dir), 0),
    "catalog cut short": lambda cache_dir: os.truncate(catalog_of(cache_dir), 3000),
    "empty catalog": lambda cache_dir: os.truncate(catalog_of(cache_dir), 0),
    "no catalog": lambda cache_dir: catalog_of(cache_dir).unlink(),
    "another version": lambda cache_dir: query(cache_dir, "PRAGMA user_version = 99"),
    "wrong types": lambda cache_dir: query(cache_dir, "UPDATE pages SET checksum = NULL"),
    "no folder": shutil.rmtree,
}


@pytest.mark.parametrize("is_open", [False, True], ids=["before", "meanwhile"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_then_mends(damage, is_open, tmp_path, caplog):
    n_computed(tmp_path)
    model = is_open and tiny("llama").load(cache_dir=tmp_path)
    DAMAGE[damage](tmp_path)
    model = model or tiny("llama").load(cache_dir=tmp_path)
    logits, count = ask(model)
    assert count > N_LEFT
    assert_close(logits, tiny("llama").logits(PROMPT))
    assert_pool_is_sound(model)
    model.flush_cache()
    assert model.cache_stats().disk_bytes == size_of(tmp_path)
    assert n_computed(tmp_path) == N_LEFT
    assert not caplog.text


def test_pages_that_only_memory_still_has_are_written_again_at_their_next_use(tmp_path):
    model = tiny("llama").load(cache_dir=tmp_path)
    ask(model)
    model.flush_cache()
    shutil.rmtree(tmp_path)
    assert model.cache_stats().disk_bytes == 0
    assert ask(model)[1] == N_LEFT
    model.flush_cache()
    assert n_computed(tmp_path) == N_LEFT


@pytest.mark.parametrize("name", ["gemma3", "phi3_4k", "qwen3_5"])
def test_a_damaged_window_or_snapshot_falls_back_to_an_earlier_one(name, tmp_path):
    checkpoint, tokens = tiny(name), random_tokens(600)
    model = checkpoint.load(cache_dir=tmp_path)
    ask(model, tokens, chunk_size=64)
    model.flush_cache()
    with closing(sqlite3.connect(catalog_of(tmp_path))) as connection, connection:
        connection.execute("UPDATE pages SET checksum = 0 WHERE file = (SELECT max(id) FROM files)")
    assert 8 < n_computed(tmp_path, tokens, checkpoint) <= 600 - 512


@pytest.mark.slow
def test_random_damage_to_the_catalog_never_gives_a_wrong_logit(tmp_path):
    for tokens in PROMPT, DOCUMENTS[0]:
        n_computed(tmp_path / "intact", tokens, max_disk_bytes=THREE_DOCUMENTS)
    used = [at for at, byte in enumerate(catalog_of(tmp_path / "intact").read_bytes()) if byte]
    draws, counts = random.Random(0), set()
    for number in range(50):
        shutil.copytree(tmp_path / "intact", cache_dir := tmp_path / str(number))
        contents = bytearray(catalog_of(cache_dir).read_bytes())
        for at in draws.sample(used, 3):
            contents[at] = draws.randrange(256)
        catalog_of(cache_dir).write_bytes(contents)
        counts.add(n_computed(cache_dir))
    assert {N_LEFT, 200} < counts


def test_a_catalog_that_stays_locked_is_a_miss(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_READER_WAIT", 0.01)
    monkeypatch.setattr(folder, "_WRITER_WAIT", 0.01)
    n_computed(tmp_path)
    with closing(sqlite3.connect(catalog_of(tmp_path), isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert n_computed(tmp_path) == 200
    assert caplog.text.count("database is locked") == 1
    assert n_computed(tmp_path) == N_LEFT


def test_only_one_prompt_waits_for_a_catalog_that_stays_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_READER_WAIT", 0.01)
    monkeypatch.setattr(folder, "_WRITER_WAIT", 0.02)
    n_computed(tmp_path)
    model = tiny("llama").load(cache_dir=tmp_path)
    waits = []
    connect = sqlite3.connect

    def noting_waits(*given, timeout, **more):
        waits.append(timeout)
        return connect(*given, timeout=timeout, **more)

    monkeypatch.setattr(sqlite3, "connect", noting_waits)
    for documents in DOCUMENTS[:3], DOCUMENTS[3:]:
        with closing(connect(catalog_of(tmp_path), isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            waits.clear()
            list(model.generate_many(documents, 1))
            assert waits.count(folder._READER_WAIT) == 1
        model.release_cache()
        assert ask(model)[1] == N_LEFT
        model.flush_cache()
