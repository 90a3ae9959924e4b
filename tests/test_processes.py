"""kvext in other processes: forked, spawned, or short of address space."""

import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import kvext
from tests.checkpoints import assert_close, new_generator, random_tokens, talker, tiny

PROMPT = random_tokens(200)
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(work()))
    process.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_fork_goes_on_with_its_parents_generator_and_leaves_it_alone(two_threads):
    checkpoint = tiny("llama_tied")
    generator = new_generator(checkpoint.load(), PROMPT)

    def edit():
        generator.rewind_to(3)
        generator.append_tokens([7] * 100)
        return generator.get_logits()[0, 0], checkpoint.load().type

    logits, family = in_a_fork(edit)
    assert_close(logits, checkpoint.logits(PROMPT[:3] + [7] * 100))
    assert family == "llama"
    generator.append_tokens([5])
    checkpoint.assert_exact(generator)


def test_a_fork_waits_for_another_threads_call(two_threads):
    checkpoint, is_over = tiny("llama"), threading.Event()
    generator = new_generator(checkpoint.load(prefix_cache=False), PROMPT)

    def keep_busy():
        while not is_over.is_set():
            generator.rewind_to(1)
            generator.append_tokens(PROMPT[1:])

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        for _ in range(5):
            tokens, logits = in_a_fork(lambda: (generator.get_sequence(0), generator.get_logits()))
            assert_close(logits[0, 0], checkpoint.logits(tokens))
    finally:
        is_over.set()
        thread.join()


def test_ctrl_c_while_a_fork_waits_leaves_the_child_free():
    script = """
import os, signal, sys, threading, time, kvext
model, is_held = kvext.Model(sys.argv[1], "cpu"), threading.Event()
def hold():
    with model.core.runtime.transactions.lock:
        is_held.set()
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=hold).start()
is_held.wait()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(model.cache_stats().used_bytes)
print(os.wait()[1])
"""
    assert python(script, tiny("llama").folder).stdout == "0\n"


def test_a_model_sent_to_a_pool_is_refused_with_a_message():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        sent = pool.apply_async(kvext.GeneratorParams, [tiny("llama").load()])
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            sent.get(60)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_models_run_under_a_limit_on_address_space_unless_their_cap_is_past_it(limit):
    script = f"""
import resource, sys, psutil, kvext
sizes = psutil.Process().memory_info()
used = sizes.vms if resource.{limit} == resource.RLIMIT_AS else sizes.data
resource.setrlimit(resource.{limit}, [used + (4 << 30)] * 2)
for model in [kvext.Model(sys.argv[1], "cpu", max_cache_bytes=n) for n in (None, None, 4 << 30)]:
    kvext.Generator(model, kvext.GeneratorParams(model)).append_tokens([5])
    print("ran")
"""
    done = python(script, tiny("llama").folder)
    assert done.stdout == "ran\nran\n"
    assert "CacheFullError: cannot reserve" in done.stderr
    assert "smaller max_cache_bytes" in done.stderr


@pytest.mark.parametrize("command", [["-m", "kvext"], [Path(sys.executable).with_name("kvext")]])
def test_the_command_starts_either_way(command):
    assert "usage: kvext" in subprocess.check_output(
        [sys.executable, *command, "--help"], text=True
    )


@pytest.mark.parametrize("thread", ["kvext-chat", "kvext-disk"])
def test_an_exit_waits_for_a_thread_that_is_freeing_the_model(thread, tmp_path):
    """A thread that is still freeing tensors when Python exits would abort the process."""
    script = """
import sys, threading, time, kvext
from kvext.disk.folder import Folder
from kvext.scheduling.stepper import Stepper
is_dropped, is_being_freed = threading.Event(), threading.Event()

def held_up(method):
    return lambda *given, **named: is_dropped.wait() and method(*given, **named)

class SlowToFree:
    def __del__(self):
        is_being_freed.set()
        time.sleep(0.3)
        print("freed", "elsewhere" if threading.get_ident() != main else "here")

main = threading.get_ident()
if sys.argv[1] == "kvext-chat":
    Stepper.fail_all = held_up(Stepper.fail_all)
    model = kvext.Model(sys.argv[2], "cpu")
    model.chat("Hi", max_new_tokens=2)
else:
    Folder.write = held_up(Folder.write)
    model = kvext.Model(sys.argv[2], "cpu", cache_dir=sys.argv[3])
    list(model.generate_many([[5] * 40], 1))
model.core.runtime.slow = SlowToFree()
del model
is_dropped.set()
assert is_being_freed.wait(20)
"""
    result = python(script, thread, talker().folder, tmp_path)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "freed elsewhere\n")
