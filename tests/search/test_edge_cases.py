"""Tokens that look like padding, special stop strings, undoing, and costs that must not grow."""

import json

import numpy as np
import pytest

import kvext
from kvext.cache.pool import PagePool
from kvext.cache.rows import Rows
from kvext.search.guidance import Guide
from kvext.search.search import Search
from kvext.text.stream import TextStream
from tests.checkpoints import (
    EOS,
    NO_EOS,
    PAGE_BYTES,
    SMOL_135M,
    VOCAB,
    assert_close,
    generate,
    hub_folder,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound, fails, stages


@pytest.mark.parametrize(
    ("second", "real"),
    [
        ([[EOS, 7, 8], [EOS, 9, EOS]], [[EOS, 7, 8], [EOS, 9]]),
        ([[EOS, 7, 8], [EOS, EOS, 9]], [[EOS, 7, 8], [EOS, 9]]),
        ([[7, 8, 9], [EOS, EOS, 9]], [[7, 8, 9], [9]]),
        ([[EOS], [EOS]], [[EOS], [EOS]]),
    ],
)
def test_pad_ids_that_begin_every_row_of_a_later_append_are_tokens(second, real, tmp_path):
    checkpoint = tiny("llama").edited(tmp_path, pad_token_id=EOS)
    (tmp_path / "generation_config.json").unlink()
    generator = new_generator(checkpoint.load(), [[EOS, 5], [EOS, 6]], batch_size=2)
    generator.append_tokens(second)
    checkpoint.assert_exact(generator, [[5, *real[0]], [6, *real[1]]])


def test_unpadded_rows_are_taken_literally_at_any_lengths(each_device):
    checkpoint, options = (
        tiny("llama"),
        {"batch_size": 2, "num_return_sequences": 2, "do_sample": True},
    )
    generator = new_generator(checkpoint.load(each_device), **options)
    generator.append_tokens([[0, 5, 0], [6]], padded=False)
    generator.append_tokens([[], [0, 0]], padded=False)
    checkpoint.assert_exact(generator, [[0, 5, 0]] * 2 + [[6, 0, 0]] * 2)
    with pytest.raises(ValueError, match="for each of the 2 rows"):
        generator.append_tokens([[5]], padded=False)


@pytest.mark.parametrize(
    ("stop", "text", "n_taken"),
    [("<s>", "ab", 3), ("b<s>c", "a", 4), (["s", "<s>x"], "abcd", 5), ("bc", "a", 4)],
)
def test_a_stop_string_may_spell_a_special_token(stop, text, n_taken, monkeypatch):
    model = talker().load()
    generator = new_generator(model, [5])
    step, script = Search.begin_step, iter(kvext.Tokenizer(model).encode("ab<s>cd"))

    def scripted(search):
        search.set_logits(np.eye(VOCAB, dtype=np.float32)[next(script)])
        return step(search)

    monkeypatch.setattr(Search, "begin_step", scripted)
    shown = "".join(generator.stream(5, stop))
    assert (shown, generator.token_count() - 1) == (text, n_taken)


@pytest.mark.hub
@pytest.mark.parametrize("more", [{}, {"x-guidance": {"whitespace_flexible": True}}])
def test_a_schemas_whitespace_is_bounded(more):
    model = kvext.Model(hub_folder(SMOL_135M), device="cpu")
    params, tokenizer = kvext.GeneratorParams(model), kvext.Tokenizer(model)
    params.set_guidance(
        "json_schema", {"type": "array", "items": {"const": 1}, "maxItems": 1} | more
    )
    generator = kvext.Generator(model, params)
    generator.append_tokens([5000])
    loves_space = np.zeros(model.vocab_size, np.float32)
    loves_space[tokenizer.encode(" ")] = 9
    while not generator.is_done() and generator.token_count() < 99:
        generator.set_logits(loves_space)
        generator.generate_next_token()
    assert json.loads(tokenizer.decode(generator.get_sequence(0)[1:])) in ([], [1])


def test_a_refused_append_leaves_compacted_beams_as_they_were():
    def compacted():
        model = tiny("llama").load(max_cache_bytes=8 * PAGE_BYTES)
        generator = new_generator(model, random_tokens(40), num_beams=3, **NO_EOS)
        generator.compact([0, *range(20, 40)])
        generate(generator, 3)
        return generator

    tried, untried = compacted(), compacted()
    with pytest.raises(kvext.CacheFullError):
        tried.append_tokens(random_tokens(200))
    assert generate(tried, 2) == generate(untried, 2)
    assert_close(tried.get_logits(), untried.get_logits())


def test_ctrl_c_at_any_stage_of_a_refused_append_leaves_it_undone():
    checkpoint = tiny("llama")
    model = checkpoint.load(max_cache_bytes=2 * PAGE_BYTES)
    generator = new_generator(model, random_tokens(20))

    def refused():
        with pytest.raises(kvext.CacheFullError):
            generator.append_tokens(random_tokens(30))

    for stage in stages(refused):
        fails(refused, stage, KeyboardInterrupt)
        assert generator.get_sequence(0).tolist() == random_tokens(20)
        assert_pool_is_sound(model)
    generator.append_tokens([5])
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 0.1}])
def test_a_repetition_penalty_of_zero_is_off(each_device, options):
    """semantic-kernel passes 0 when it wants no penalty."""
    model = tiny("llama").load(each_device)
    zero, off = (
        generate(new_generator(model, [5, 6, 7], repetition_penalty=value, **options, **NO_EOS), 12)
        for value in (0, 1)
    )
    assert zero == off
    assert not set(zero[3:]) <= {5, 6, 7}


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or method(*a))
    return calls


def test_a_guided_step_reads_only_the_newest_token(monkeypatch):
    model = talker().load()
    params = kvext.GeneratorParams(model)
    params.set_search_options(context_overflow="slide", max_length=8, **NO_EOS)
    params.set_guidance("regex", "(ab)+")
    generator = kvext.Generator(model, params)
    generator.append_tokens([5])
    generate(generator, 2)
    whole = calls_of(monkeypatch, Guide, "_catch_up")
    assert kvext.Tokenizer(model).decode(generate(generator, 30)[-4:]) == "abab"
    assert not whole


@pytest.mark.parametrize("token", [None, b"\xff", b"\xe2", "\ufffd".encode()], ids=repr)
def test_a_stream_decodes_a_bounded_run_whatever_came_before(token):
    tokens, sizes = [b"a", *[token] * 500, *(bytes([b]) for b in "é😀".encode())], []

    def decode(ids):
        sizes.append(len(ids))
        return b"".join(tokens[i] or b"" for i in ids).decode(errors="replace")

    stream = TextStream(decode)
    text = "".join(map(stream.add, range(len(tokens))))
    assert max(sizes) < 40
    assert text == decode(range(len(tokens)))


def test_a_refused_edit_of_one_row_touches_no_other_row_or_fork(monkeypatch):
    generator = new_generator(tiny("llama").load(), [[5, 6]] * 9, batch_size=9, max_length=9)
    recounts, undone = (
        calls_of(monkeypatch, PagePool, "recount"),
        calls_of(monkeypatch, Rows, "restore"),
    )
    with pytest.raises(ValueError, match="max_length is 9"):
        generator.append_tokens([5] * 9, row=3)
    assert (len(recounts), len(undone)) == (0, 1)
