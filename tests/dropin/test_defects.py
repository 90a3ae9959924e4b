"""Where onnxruntime-genai 0.18 is wrong or refuses, and what is right."""

import numpy as np
import pytest
import torch

import kvext
from tests.checkpoints import (
    EOS,
    PAD,
    VOCAB,
    finish,
    generate,
    new_generator,
    random_tokens,
    tiny,
)

PROMPT = random_tokens(12)


@pytest.fixture
def checkpoint():
    return tiny("llama")


@pytest.fixture
def model(checkpoint):
    return checkpoint.load()


def force(generator, token):
    generator.set_logits(np.eye(VOCAB)[token])
    generator.generate_next_token()


def test_the_last_generated_token_reaches_the_model_on_an_append(checkpoint, model):
    generator = new_generator(model, PROMPT, min_length=99)
    tokens = generate(generator, 2)
    generator.append_tokens([9])
    checkpoint.assert_exact(generator, [[*tokens, 9]])


@pytest.mark.parametrize("call", ["get_logits", "generate_next_token"])
def test_a_call_after_the_end_leaves_it_done_and_the_next_append_exact(checkpoint, model, call):
    generator = new_generator(model, PROMPT)
    force(generator, EOS)
    getattr(generator, call)()
    assert generator.is_done()
    generator.append_tokens([9])
    checkpoint.assert_exact(generator, [[*PROMPT, 9]])


def test_a_rewind_brings_no_old_token_back(checkpoint, model):
    generator = new_generator(model, PROMPT, min_length=99)
    generator.rewind_to(5)
    checkpoint.assert_exact(generator, [PROMPT[:5]])
    assert generator.token_count() == 5
    assert generate(generator, 1) == [*PROMPT[:5], checkpoint.logits(PROMPT[:5]).argmax()]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0, "top_p": 0.3, "temperature": 3},
        {"top_k": 0, "top_p": 0.5, "temperature": 2},
        {"top_k": 6, "temperature": 2},
        {"top_k": 0, "min_p": 0.2, "temperature": 2},
    ],
    ids=str,
)
def test_resampling_after_a_rewind_has_the_intended_frequencies(checkpoint, model, options):
    expected = (torch.tensor(checkpoint.logits(PROMPT)) / options.get("temperature", 1)).softmax(0)
    ranked, order = expected.sort(descending=True)
    cut = (ranked.cumsum(0) - ranked >= options.get("top_p", 2)) | (
        ranked < options.get("min_p", 0) * ranked[0]
    )
    cut[options["top_k"] or VOCAB :] = True
    expected[order[cut]] = 0
    expected = (expected / expected.sum()).numpy()

    generator, n = new_generator(model, PROMPT, do_sample=True, random_seed=0, **options), 1500
    counts = np.zeros(VOCAB)
    for _ in range(n):
        generator.generate_next_token()
        counts[generator.get_next_tokens()] += 1
        generator.rewind_to(len(PROMPT))
    assert np.count_nonzero(counts) == np.count_nonzero(expected) > 1
    assert (np.abs(counts - n * expected) <= 4 * np.sqrt(n * expected * (1 - expected))).all()


def test_left_padding_is_not_attended(checkpoint, model):
    generator = new_generator(model, [[PAD] * 9 + PROMPT[:3], PROMPT], batch_size=2)
    checkpoint.assert_exact(generator, [PROMPT[:3], PROMPT])


def test_beams_take_two_appends_and_can_be_read_mid_run(checkpoint, model):
    options = {"num_beams": 3, "max_length": 20, "min_length": 20}
    generator = new_generator(model, PROMPT[:5], **options)
    generator.append_tokens(PROMPT[5:])
    checkpoint.assert_exact(generator, [PROMPT] * 3)
    assert generate(generator, 1) == [*PROMPT, checkpoint.logits(PROMPT).argmax()]
    assert finish(generator) == finish(new_generator(model, PROMPT, **options))


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("index", [-1, 1, 2**40])
def test_a_bad_sequence_index_raises(model, num_beams, index):
    with pytest.raises(RuntimeError, match=f"index is {index}, but must be from 0 to 0"):
        new_generator(model, PROMPT, num_beams=num_beams).get_sequence(index)


@pytest.mark.parametrize("token", [VOCAB, -1])
def test_an_id_outside_the_vocabulary_does_not_stay(checkpoint, model, token):
    generator = new_generator(model, PROMPT)
    with pytest.raises(RuntimeError, match=f"id {token} "):
        generator.append_tokens([5, token])
    generator.append_tokens([6])
    checkpoint.assert_exact(generator, [[*PROMPT, 6]])


def test_an_int64_tensor_is_read_as_it_is_and_an_odd_batch_is_refused(checkpoint, model):
    generator = new_generator(model, kvext.Tensor(np.array(PROMPT, np.int64)), batch_size=2)
    with pytest.raises(RuntimeError, match=r"shape \[3\]"):
        generator.append_tokens([5, 6, 7])
    checkpoint.assert_exact(generator, [PROMPT[:6], PROMPT[6:]])


def test_more_than_32_beams_work(checkpoint, model):
    generator = new_generator(model, PROMPT, num_beams=40, num_return_sequences=40, min_length=99)
    generator.generate_next_token()
    expected = [token for token in np.argsort(-checkpoint.logits(PROMPT)) if token != EOS][:40]
    assert [generator.get_sequence(rank)[-1] for rank in range(40)] == expected


def test_set_logits_works_after_a_step_and_after_a_rewind(checkpoint, model):
    generator = new_generator(model, PROMPT)
    force(generator, 7)
    force(generator, 8)
    generator.rewind_to(13)
    force(generator, 9)
    checkpoint.assert_exact(generator, [[*PROMPT, 7, 9]])
