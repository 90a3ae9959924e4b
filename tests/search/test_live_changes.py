"""Options and grammars that change in a live generator, additive penalties, and fairness."""

import threading
import time

import numpy as np
import pytest

import kvext
from kvext.runtime.frame import Frame
from tests.checkpoints import (
    BOS,
    EOS,
    NO_EOS,
    TOLERANCE,
    finish,
    generate,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound
from tests.test_cuda_step import assert_one_wait_a_step

ADDITIVE = {"presence_penalty": -1.5, "frequency_penalty": 0.75, "logit_bias": {7: 2.5, "9": 2.0}}


def test_penalties_count_generated_tokens_and_not_the_prompt(each_device, tmp_path):
    checkpoint, prompt = tiny("llama"), [7, 7, 7, 9]
    generator = new_generator(model := checkpoint.load(each_device), prompt, **ADDITIVE, **NO_EOS)
    generate(generator, 8), generator.rewind_to(9), generator.save(tmp_path / "state")
    new = generate(kvext.Generator.load(model, tmp_path / "state"), 20)[4:]
    assert max(map(new.count, new)) > 2
    for index, token in enumerate(new):
        scores, counts = (
            checkpoint.logits(prompt + new[:index]),
            np.bincount([0, *new[:index]], minlength=131),
        )
        counts[0] -= 1
        scores = scores + 1.5 * (counts > 0) - 0.75 * counts
        scores[[7, 9, EOS]] += 2.5, 2, -np.inf
        assert scores[token] > scores.max() - TOLERANCE


def test_they_cost_a_gpu_no_more_waits(cuda):
    assert_one_wait_a_step(new_generator(tiny("llama").load(cuda), [5], **ADDITIVE, **NO_EOS))


def test_a_bias_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="logit_bias holds the id 131"):
        new_generator(tiny("llama").load(), logit_bias={131: 1})


@pytest.mark.parametrize("num_beams", [1, 2])
def test_options_change_from_the_next_step_and_more_room_reopens_a_row(num_beams):
    generator = new_generator(
        tiny("llama").load(), [5], max_length=4, num_beams=num_beams, **NO_EOS
    )
    before, twin = finish(generator), generator.fork()
    for options, message in [
        ({"num_beams": 3}, "cannot change"),
        ({"max_length": 3}, "already has 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            generator.set_search_options(**options)
    generator.set_search_options(max_length=6, logit_bias={9: 99})
    assert finish(generator)[4:] == [9, 9]
    assert finish(twin) == before


def test_a_new_seed_starts_its_stream():
    model, sampled = tiny("llama").load(), {"do_sample": True, "random_seed": 3}
    generator = new_generator(model, [5], **NO_EOS)
    generator.set_search_options(**sampled)
    assert (first := generate(generator, 9)) == generate(
        new_generator(model, [5], **sampled, **NO_EOS), 9
    )
    generator.rewind_to(1), generator.set_search_options(random_seed=3)
    assert generate(generator, 9) == first
    generator.set_search_options(max_length=10, logit_bias={5: -np.inf})
    assert generator.is_done()


def text(generator, start):
    return kvext.Tokenizer(talker().folder).decode(finish(generator)[start:])


def test_a_grammar_starts_where_it_is_set_through_rewind_fork_and_save(tmp_path):
    generator = new_generator(model := talker().load(), [5], max_length=30)
    generate(generator, 3)
    generator.set_guidance("regex", "abcdef")
    generate(generator, 2), generator.save(tmp_path / "state")
    assert (
        text(generator.fork(), 4)
        == text(kvext.Generator.load(model, tmp_path / "state"), 4)
        == "abcdef"
    )
    generator.rewind_to(2)
    assert text(generator, 2) == "abcdef"
    generator.rewind_to(3), generator.set_guidance(None), generator.set_search_options(**NO_EOS)
    assert len(finish(generator)) == 30


def test_a_new_turn_after_a_reply_that_was_cut_short_starts_the_grammar_anew(tmp_path):
    generator = new_generator(model := talker().load(), [5])
    generator.set_guidance("json_schema", {"const": "abcdef"})
    generate(generator, 3)
    generator.append_tokens([EOS, BOS, 70]), generator.save(tmp_path / "state")
    assert (
        text(generator, 7) == text(kvext.Generator.load(model, tmp_path / "state"), 7) == '"abcdef"'
    )
    generator.rewind_to(4)
    assert text(generator, 1) == '"abcdef"'


def test_other_threads_get_in_between_a_prefills_chunks_but_not_into_its_generator(monkeypatch):
    checkpoint, model, load, seen = tiny("llama"), tiny("llama").load(), Frame._load, {}
    long = new_generator(model, [5], chunk_size=16)

    def other():
        generator = new_generator(model, [6], **NO_EOS)
        generate(generator, 2), model.release_cache()
        seen["computed"] = model.cache_stats().computed_tokens

    threads = [
        threading.Thread(target=other),
        threading.Thread(target=lambda: seen.update(length=long.token_count())),
    ]

    def slowly(*arguments):
        for thread in threads:
            if not thread.ident:
                thread.start()
        time.sleep(0.002)
        load(*arguments)

    monkeypatch.setattr(Frame, "_load", slowly)
    long.append_tokens(random_tokens(3000))
    for thread in threads:
        thread.join()
    assert seen["computed"] < 3000 < seen["length"]
    checkpoint.assert_exact(long)
    assert_pool_is_sound(model)
