"""Chats of several threads and tasks share steps, and one that is given up frees its pages."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvext
from kvext.scheduling import chat_calls, scheduler
from tests.checkpoints import NO_EOS, talker
from tests.editing.faults import assert_pool_is_sound, fails, stages

# With these options a reply never ends, so only cancelling it can free its pages.
ENDLESS = {"context_overflow": "slide", "max_length": 64, "guidance": ("regex", "a{9}b{9}.*x")}
ENDLESS["logit_bias"] = {3 + ord("a"): 99}


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_comes_to_rest(model):
    wait_until(lambda: not model._background._worker.is_alive())
    assert model.cache_stats().used_bytes == 0
    assert_pool_is_sound(model)


@pytest.fixture
def batch_sizes(monkeypatch):
    """Hold the first step back until eight calls have come, and list the jobs in each step."""
    sizes = []
    submitted = threading.Semaphore(0)
    submit, step = kvext.model.Background.submit, scheduler.step

    def counting_submit(*arguments):
        submit(*arguments)
        submitted.release()

    def recording_step(runtime, jobs, chunking):
        if not sizes:
            assert all(submitted.acquire(timeout=30) for _ in range(8))
        sizes.append(len(jobs))
        return step(runtime, jobs, chunking)

    monkeypatch.setattr(kvext.model.Background, "submit", counting_submit)
    monkeypatch.setattr(scheduler, "step", recording_step)
    return sizes


def test_threads_and_tasks_share_steps_and_get_their_own_replies(request):
    model = talker().load()
    options = {"max_new_tokens": 12, **NO_EOS}
    questions = [letter * 3 for letter in "abcdefgh"]
    alone = [model.chat(question, **options).tokens for question in questions]
    sizes = request.getfixturevalue("batch_sizes")

    async def in_tasks():
        return await asyncio.gather(*(model.achat(each, **options) for each in questions[4:]))

    with ThreadPoolExecutor(4) as pool:
        in_threads = pool.map(lambda each: model.chat(each, **options), questions[:4])
        later = asyncio.run(in_tasks())
        assert [reply.tokens for reply in [*in_threads, *later]] == alone
    assert max(sizes) == 8
    assert len(sizes) < 2 * 12


def test_the_event_loop_runs_while_a_prompt_is_encoded_and_while_a_step_is_taken(monkeypatch):
    async def main():
        loop = asyncio.get_running_loop()

        def only_if_the_loop_answers(function):
            def call(*arguments, **keywords):
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(10)
                return function(*arguments, **keywords)

            return call

        for module, name in (chat_calls, "chat_prompt"), (scheduler, "step"):
            monkeypatch.setattr(module, name, only_if_the_loop_answers(getattr(module, name)))
        return await talker().load().achat("Hi", max_new_tokens=3, **NO_EOS)

    assert len(asyncio.run(main()).tokens) == 3


def test_leaving_the_loop_cancels_a_stream_that_is_still_held():
    model = talker().load()
    for text in (stream := model.stream_chat("Hi", **ENDLESS)):  # noqa: B007
        assert model.cache_stats().used_bytes
        break
    assert_comes_to_rest(model)
    assert (stream.reply.text, stream.reply.stop_reason) == (text, None)
    with pytest.raises(RuntimeError, match="serves one loop"):
        list(stream)


def test_dropping_or_closing_a_stream_cancels_it():
    model = talker().load()
    assert next(model.stream_chat("Hi", **ENDLESS)) == "a"
    assert_comes_to_rest(model)

    stream = model.stream_chat("Hi", **ENDLESS)
    assert next(stream) == "a"
    threading.Timer(0.01, stream.close).start()
    assert "".join(stream) == stream.reply.text[1:]
    assert_comes_to_rest(model)


@pytest.mark.parametrize("how", ["break", "aclose", "cancel", "the loop ends"])
def test_a_task_that_gives_up_frees_its_pages(how):
    model = talker().load()
    stream = model.astream_chat("Hi", **ENDLESS)

    async def main():
        if how == "cancel":
            task = asyncio.create_task(model.achat("Hi", **ENDLESS))
            await asyncio.to_thread(wait_until, lambda: model.cache_stats().used_bytes)
            task.cancel()
        elif how == "break":
            async for _ in stream:
                break
        else:
            assert await anext(stream) == "a"
        if how == "aclose":
            await stream.aclose()
        if how != "the loop ends":
            await asyncio.to_thread(assert_comes_to_rest, model)

    asyncio.run(main())
    assert_comes_to_rest(model)


def test_ctrl_c_at_any_point_of_a_chat_leaves_the_model_ready():
    model = talker().load()
    expected = model.chat("Hi", max_new_tokens=2).tokens
    # Encoding changes no state, so the faults start where the request is submitted.
    n_encoding = max(stages(lambda: model.stream_chat("Hi", max_new_tokens=2)))
    numbers = [n for n in stages(lambda: model.chat("Hi", max_new_tokens=2)) if n > n_encoding]
    assert len(numbers) > 30
    for stage in numbers:
        try:
            fails(lambda: model.chat("Hi", max_new_tokens=2), stage, KeyboardInterrupt, model)
        except RuntimeError as error:
            # At one point of `Thread.start`, Python itself turns Ctrl-C into this error.
            if str(error) != "release unlocked lock":
                raise
        assert model.chat("Hi", max_new_tokens=2).tokens == expected
    gc.collect()
    assert model.cache_stats().used_bytes == 0


def test_a_failure_reaches_its_caller_and_spoils_no_later_call(monkeypatch):
    model = talker().load(max_cache_bytes=2 * talker().load().core.runtime.storage.page_bytes)
    with pytest.raises(kvext.CacheFullError):
        model.chat("a" * 40)
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.chat("Hi")
    assert len(model.chat("Hi", max_new_tokens=2, **NO_EOS).tokens) == 2
    assert_comes_to_rest(model)


def test_a_model_that_has_chatted_is_freed():
    model = talker().load()
    model.chat("Hi", max_new_tokens=2)
    assert_comes_to_rest(model)
    core = weakref.ref(model.core)
    del model
    gc.collect()
    assert core() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_process_forks_and_exits_in_the_middle_of_a_stream():
    script = f"""
import os, sys, kvext
model = kvext.Model({str(talker().folder)!r}, "cpu")
expected = model.chat("Hi", max_new_tokens=4).tokens
stream = model.stream_chat("Hi", **{ENDLESS!r})
next(stream)
if not os.fork():
    assert model.chat("Hi", max_new_tokens=4).tokens == expected
    try:
        list(stream)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "forked process" in done.stdout


def test_leaving_a_loop_cancels_a_stream_that_next_has_read_from():
    model = talker().load()
    stream = model.stream_chat("Hi", **ENDLESS)
    next(stream)
    for _ in stream:
        break
    with pytest.raises(RuntimeError, match="serves one loop"):
        next(stream)
    assert_comes_to_rest(model)

    async def leave():
        stream = model.astream_chat("Hi", **ENDLESS)
        await anext(stream)
        async for _ in stream:
            break
        with pytest.raises(RuntimeError, match="serves one loop"):
            await anext(stream)
        await asyncio.to_thread(assert_comes_to_rest, model)

    asyncio.run(leave())
