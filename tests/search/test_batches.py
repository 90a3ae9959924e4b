import numpy as np
import pytest

from tests.checkpoints import (
    BOS,
    EOS,
    PAD,
    VOCAB,
    finish,
    generate,
    new_generator,
    random_tokens,
    tiny,
)

PROMPTS = [random_tokens(n, seed=n) for n in (5, 20, 1)]


@pytest.fixture
def checkpoint():
    return tiny("llama")


def right_padded(rows):
    return [row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows]


def visible(generator, n_rows):
    return [generator.get_sequence(row).tolist() for row in range(n_rows)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_equals_its_solo_run_and_padding_shows(checkpoint, each_device, side):
    model = checkpoint.load(each_device)
    padded = (
        right_padded(PROMPTS) if side == "right" else [[PAD] * (20 - len(p)) + p for p in PROMPTS]
    )
    options = {"min_length": 99, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    generator = new_generator(model, padded, batch_size=3, **options)
    checkpoint.assert_exact(generator, PROMPTS)
    generate(generator, 4)
    solo = [generate(new_generator(model, prompt, **options), 4) for prompt in PROMPTS]
    assert visible(generator, 3) == [
        shown + row[-4:] for shown, row in zip(padded, solo, strict=True)
    ]


def test_repeated_appends_and_partial_rewinds_count_visible_tokens(checkpoint, each_device):
    generator = new_generator(checkpoint.load(each_device), right_padded(PROMPTS), batch_size=3)
    more = [[7, PAD, 8], [PAD] * 3, [9, PAD, PAD]]
    generator.append_tokens([token for row in more for token in row])
    checkpoint.assert_exact(generator, [[*PROMPTS[0], 7, PAD, 8], PROMPTS[1], [*PROMPTS[2], 9]])
    generator.rewind_to(21)
    checkpoint.assert_exact(generator, [[*PROMPTS[0], 7], PROMPTS[1], [*PROMPTS[2], 9]])
    generator.rewind_to(4)
    assert visible(generator, 3)[2] == [*PROMPTS[2], PAD, PAD, PAD]
    checkpoint.assert_exact(generator, [prompt[:4] for prompt in PROMPTS])


def test_an_append_to_one_row_is_literal_and_pads_no_other(checkpoint):
    generator = new_generator(checkpoint.load(), batch_size=2)
    generator.append_tokens([PAD, 5, PAD], row=1)
    with pytest.raises(ValueError, match="row 0 is empty"):
        generator.generate_next_token()
    generator.append_tokens([6], row=0)
    assert [generator.token_count(row) for row in (0, 1, None)] == [1, 3, 3]
    checkpoint.assert_exact(generator, [[6], [PAD, 5, PAD]])
    generator.rewind_to(2)
    assert visible(generator, 2) == [[6], [PAD, 5]]


def test_a_leading_pad_is_a_token_if_it_is_also_bos(checkpoint, tmp_path):
    checkpoint = checkpoint.edited(tmp_path, pad_token_id=BOS)
    (tmp_path / "generation_config.json").unlink()
    generator = new_generator(checkpoint.load(), [[BOS, 5, BOS], [BOS, 6, 7]], batch_size=2)
    checkpoint.assert_exact(generator, [[BOS, 5], [BOS, 6, 7]])


def test_rows_that_end_apart_show_the_stop_id_then_pads(checkpoint):
    generator = new_generator(checkpoint.load(), [[5], [6]], batch_size=2)

    def step(*tokens):
        generator.set_logits(np.eye(VOCAB)[list(tokens)])
        generator.generate_next_token()
        return generator.get_next_tokens().tolist()

    assert [step(7, 8), step(EOS, 9)] == [[7, 8], [EOS, 9]]
    assert [generator.stop_reason(row) for row in (0, 1)] == ["eos", None]
    assert [step(20, 10), step(20, EOS)] == [[PAD, 10], [PAD, EOS]]
    assert generator.is_done()
    assert visible(generator, 2) == [[5, 7, EOS, PAD], [6, 8, 9, 10]]
    generator.append_tokens([[11], [11]])
    checkpoint.assert_exact(generator, [[5, 7, 11], [6, 8, 9, 10, 11]])


def test_a_finished_row_is_padded_only_as_far_as_the_others_grow(checkpoint):
    generator = new_generator(checkpoint.load(), [[5] * 3, [6] * 3], batch_size=2)
    generator.set_logits(np.eye(VOCAB)[[EOS, EOS]])
    generator.generate_next_token()
    generator.rewind_to(1, row=1)
    for _ in range(4):
        generator.set_logits(np.eye(VOCAB)[[9, 9]])
        generator.generate_next_token()
    assert visible(generator, 2) == [[5, 5, 5, EOS, PAD], [6, 9, 9, 9, 9]]


def test_ragged_rows_each_run_to_max_length(checkpoint):
    generator = new_generator(checkpoint.load(), batch_size=2, max_length=6, min_length=6)
    generator.append_tokens(random_tokens(6), row=0)
    generator.append_tokens(random_tokens(3), row=1)
    finish(generator)
    assert [len(row) for row in visible(generator, 2)] == [6, 6]
    assert [generator.stop_reason(row) for row in (0, 1)] == ["length", "length"]


def test_many_rows_of_one_prompt_prefill_once_and_sample_apart(checkpoint):
    model, options = checkpoint.load(), {"do_sample": True, "random_seed": 3, "min_length": 99}
    generator = new_generator(model, [random_tokens(50)] * 40, batch_size=40, **options)
    assert model.cache_stats().computed_tokens == 50
    generate(generator, 6)
    rows = visible(generator, 40)
    assert len(set(map(tuple, rows))) == 40
    assert rows[0] == generate(new_generator(model, random_tokens(50), **options), 6)
    checkpoint.assert_exact(generator, rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.append_tokens([5, 6, 7]), r"shape \[3\], but must be \[2, length\]"),
        (lambda g: g.append_tokens([[5, 6]] * 3), r"shape \[3, 2\]"),
        (lambda g: g.append_tokens([[5, 6], [7]]), "differ in length"),
        (lambda g: g.append_tokens([5], row=2), "row is 2, but must be from 0 to 1"),
        (lambda g: g.append_tokens([[5] * 3] * 2), "3 tokens to 2: max_length is 4"),
        (lambda g: g.rewind_to(3, row=1), "rewind to 3: row 1 has 2 tokens"),
        (lambda g: g.token_count(-1), "row is -1"),
        (lambda g: g.append_embeddings([[0.0] * 48]), "needs row="),
        (lambda g: g.stream(), "stream needs one row"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(checkpoint, call, message):
    generator = new_generator(checkpoint.load(), [[3, 4], [5, PAD]], batch_size=2, max_length=4)
    with pytest.raises(ValueError, match=message):
        call(generator)
    assert visible(generator, 2) == [[3, 4], [5, PAD]]
