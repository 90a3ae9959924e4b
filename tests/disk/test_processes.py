"""One folder, and processes that share it, fork, exit, are killed, or cannot write."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest

from kvext.disk.folder import Folder
from tests.checkpoints import assert_close, random_tokens, talker, tiny
from tests.disk.folders import N_LEFT, PROMPT, ask, n_computed, page_files, size_of, stalled_disk
from tests.editing.faults import stages, watched
from tests.test_processes import in_a_fork, python

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork"),
]
OTHER = random_tokens(200, seed=1)
NOBODY = 65534
# The start of a script whose writes are still under way when it ends.
SLOW_DISK = """
import sys, time, kvext
from kvext.disk.folder import Folder
write = Folder.write
Folder.write = lambda *given: time.sleep(0.3) or write(*given)
"""


def started(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


@pytest.mark.slow
def test_a_normal_exit_writes_all_that_is_due(tmp_path):
    script = f"""{SLOW_DISK}
kvext.disk.disk_cache._MOST_WAITING_BYTES = 1
model = kvext.Model(sys.argv[1], "cpu", "float32", cache_dir=sys.argv[2])
list(model.generate_many([{PROMPT}], 1, chunk_size=64))
del model
"""
    result = python(script, tiny("llama").folder, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert n_computed(tmp_path) == N_LEFT


@pytest.mark.slow
def test_sigterm_writes_all_that_is_due_and_a_restarted_server_keeps_tenants_apart(tmp_path):
    script = SLOW_DISK + "from kvext.cli.main import main; sys.exit(main())"
    flags = ["--port=0", "--threads=1", "--api-key=a", "--api-key=b", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-c", script, "serve", talker().folder, *flags]

    def n_cached(*tenants):
        counts = []
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
                for key, salt in tenants:
                    response = httpx.post(
                        f"{url}/v1/completions",
                        json={"prompt": PROMPT, "max_tokens": 1, "cache_salt": salt},
                        headers={"Authorization": f"Bearer {key}"},
                        trust_env=False,
                    )
                    counts.append(
                        response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
                    )
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0
            finally:
                process.kill()
        return counts

    assert n_cached(*[("a", salt) for salt in "12345"]) == [0] * 5
    assert n_cached(("a", "5"), ("b", "5"), ("a", "6")) == [200 - N_LEFT, 0, 0]


def test_a_fork_writes_its_own_pages_and_leaves_its_parents_to_the_parent(tmp_path, monkeypatch):
    model, write = tiny("llama").load(cache_dir=tmp_path), Folder.write

    def work():
        Folder.write = lambda *given: time.sleep(0.1) or write(*given)
        model.flush_cache()
        ask(model, OTHER)

    with stalled_disk(monkeypatch):
        ask(model)
        assert exit_code(started(work)) == 0
        assert len(page_files(tmp_path)) == 1
    model.flush_cache()
    assert [n_computed(tmp_path, tokens) for tokens in (PROMPT, OTHER)] == [N_LEFT] * 2


def test_processes_that_share_a_folder_are_exact_and_keep_its_limit_together(tmp_path):
    checkpoint, limit = tiny("llama"), 200_000
    prompts = [PROMPT[:50] + random_tokens(150, seed) for seed in range(8)]
    expected = list(map(checkpoint.logits, prompts))

    def work(seed):
        model = checkpoint.load(cache_dir=tmp_path, max_disk_bytes=limit)
        for index in np.random.default_rng(seed).integers(len(prompts), size=15):
            assert_close(ask(model, prompts[index], chunk_size=64)[0], expected[index])
            model.release_cache()
        assert model.cache_stats().computed_tokens < 15 * 150
        assert not model.core.disk._folder._has_warned

    processes = [started(partial(work, seed)) for seed in range(3)]
    assert list(map(exit_code, processes)) == [0] * 3
    assert (
        checkpoint.load(cache_dir=tmp_path).cache_stats().disk_bytes == size_of(tmp_path) <= limit
    )


@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_write_leaves_a_sound_folder(tmp_path):
    intact, cache_dir, limit = tmp_path / "intact", tmp_path / "cache", 1 << 16
    n_computed(intact, max_disk_bytes=limit)
    model = tiny("llama").load(cache_dir=cache_dir)
    expected = tiny("llama").logits(PROMPT)
    pages = {bytes([number] * 32): np.zeros(4096, np.uint8) for number in range(3)}

    def prepared():
        model.release_cache()
        shutil.rmtree(cache_dir)
        shutil.copytree(intact, cache_dir)
        return partial(Folder(cache_dir, limit).write, pages, None, 0)  # It has to evict.

    def killed(write, stage):
        numbers = iter(range(sys.maxsize))
        watched(write, lambda _: next(numbers) == stage and os.kill(os.getpid(), signal.SIGKILL))

    counts = set()
    for stage in stages(prepared())[::5]:
        assert exit_code(started(partial(killed, prepared(), stage))) in (0, -signal.SIGKILL)
        logits, count = ask(model)
        assert_close(logits, expected)
        counts.add(count)
        model.flush_cache()
        assert model.cache_stats().disk_bytes == size_of(cache_dir), stage
    assert N_LEFT in counts
    assert len(counts) > 1


@pytest.mark.parametrize("most_file_bytes", [0, 30_000])
def test_a_full_disk_fails_no_call_and_leaves_no_half_of_a_file(most_file_bytes, tmp_path):
    import resource

    n_computed(tmp_path)
    files = page_files(tmp_path)

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes, most_file_bytes))
        return [n_computed(tmp_path, tokens) for tokens in (OTHER, OTHER, PROMPT)]

    assert in_a_fork(work) == [200, 200, N_LEFT]
    assert page_files(tmp_path) == files
    assert [n_computed(tmp_path, OTHER) for _ in range(2)] == [200, N_LEFT]


@pytest.mark.parametrize("is_filled", [True, False])
def test_a_read_only_folder_is_read_and_fails_no_call(is_filled):
    with tempfile.TemporaryDirectory() as name:
        cache_dir = Path(name)
        n_computed(cache_dir)
        model = tiny("llama").load(cache_dir=cache_dir)
        if not is_filled:
            shutil.rmtree(cache_dir / "kvext-cache")

        def work():
            for path in cache_dir, *cache_dir.rglob("*"):
                path.chmod(0o500 if path.is_dir() else 0o400)
                if os.getuid() == 0:
                    os.chown(path, NOBODY, NOBODY)
            if os.getuid() == 0:  # who can write to any folder
                os.setuid(NOBODY)
            answers = [ask(model, tokens) for tokens in (PROMPT, OTHER)]
            model.flush_cache()
            return answers, model.core.disk._folder._has_warned

        answers, has_warned = in_a_fork(work)
        assert [count for _, count in answers] == [N_LEFT if is_filled else 200, 200]
        for (logits, _), tokens in zip(answers, (PROMPT, OTHER), strict=True):
            assert_close(logits, tiny("llama").logits(tokens))
        assert (has_warned, len(page_files(cache_dir))) == (True, is_filled)
