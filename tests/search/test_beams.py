import pytest
import torch

from kvext.runtime.storage import PageStorage
from tests.checkpoints import (
    EOS,
    PAD,
    THRESHOLD,
    finish,
    generate,
    new_generator,
    random_tokens,
    tiny,
)

STOPS = [EOS, *range(3, 9)]  # enough that beams often finish


def beam_search(checkpoint, prompt, num_beams, max_length, length_penalty, early_stopping):
    """The textbook algorithm, on the oracle's logits."""

    def score(beam):
        return beam[0] / len(beam[1]) ** length_penalty

    live, finished = [(0.0, prompt)], []
    while len(live[0][1]) < max_length:
        offers = [
            (total + step, tokens, token)
            for total, tokens in live
            for token, step in enumerate(
                torch.tensor(checkpoint.logits(tokens)).log_softmax(0).tolist()
            )
        ]
        offers.sort(reverse=True)
        finished += [
            (total, tokens) for total, tokens, token in offers[:num_beams] if token in STOPS
        ]
        finished = sorted(finished, key=score, reverse=True)[:num_beams]
        live = [(total, [*tokens, t]) for total, tokens, t in offers if t not in STOPS][:num_beams]
        if len(finished) == num_beams and (
            early_stopping or score(offers[0]) <= score(finished[-1])
        ):
            return [tokens for _, tokens in finished]
    return [tokens for _, tokens in sorted(finished + live, key=score, reverse=True)[:num_beams]]


@pytest.fixture
def checkpoint(tmp_path):
    return tiny("phi3_narrow").edited(tmp_path, eos_token_id=STOPS)


def results(generator, count):
    return [generator.get_sequence(index).tolist() for index in range(count)]


@pytest.mark.parametrize("early_stopping", [True, False])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 8.0])
def test_a_batch_of_beam_searches_across_the_threshold_matches_the_textbook(
    checkpoint, each_device, length_penalty, early_stopping
):
    prompts = [random_tokens(THRESHOLD - 4, seed) for seed in range(3)]
    options = {
        "num_beams": 3,
        "max_length": THRESHOLD + 16,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
    }
    generator = new_generator(
        checkpoint.load(each_device), prompts, batch_size=3, num_return_sequences=2, **options
    )
    finish(generator)
    expected = [beam for p in prompts for beam in beam_search(checkpoint, p, **options)[:2]]
    assert results(generator, 6) == expected
    assert len({len(beam) for beam in expected}) > 1
    with pytest.raises(ValueError, match="index is 6"):
        generator.get_sequence(6)


def test_a_padded_prompt_searches_as_it_would_alone(checkpoint):
    model, options = checkpoint.load(), {"num_beams": 3, "num_return_sequences": 3}
    generator = new_generator(
        model, [[20, PAD, PAD], [21, 22, 23]], batch_size=2, max_length=14, **options
    )
    alone = new_generator(model, [20], max_length=12, **options)
    finish(generator), finish(alone)
    assert results(generator, 3) == [[20, PAD, PAD, *beam[1:]] for beam in results(alone, 3)]


def test_beams_share_the_prompt_and_copy_at_most_a_page_each(each_device, monkeypatch):
    copies, copy = [], PageStorage.copy
    monkeypatch.setattr(PageStorage, "copy", lambda *arguments: copies.append(copy(*arguments)))
    model = tiny("llama").load(each_device)
    generator = new_generator(
        model, random_tokens(100), num_beams=4, num_return_sequences=4, min_length=999
    )
    assert generator.get_logits().shape[0] == len(generator.get_next_tokens()) == 4
    assert model.cache_stats().computed_tokens == 100
    for _ in range(5):
        copies.clear()
        generator.generate_next_token()
        tiny("llama").assert_exact(generator, results(generator, 4))
        assert len(copies) < 4
    assert model.cache_stats().used_bytes == (6 + 4) * 4096


def test_reading_mid_search_and_appending_in_pieces_change_nothing(checkpoint):
    model, options = checkpoint.load(), {"num_beams": 3, "max_length": 25}
    generator = new_generator(model, [20, 21], **options)
    generator.append_tokens([22])
    while not generator.is_done():
        generate(generator, 1)
    assert results(generator, 1) == beam_search(checkpoint, [20, 21, 22], 3, 25, 1, True)[:1]


def test_an_edit_goes_on_from_the_best_beam(checkpoint):
    model = checkpoint.load()
    generator = new_generator(model, [20, 21], num_beams=3, max_length=30)
    best = generate(generator, 8)
    generator.append_tokens([22])
    checkpoint.assert_exact(generator, [[*best, 22]] * 3)
    assert finish(generator) == beam_search(checkpoint, [*best, 22], 3, 30, 1, True)[0]
    generator.rewind_to(2)
    assert finish(generator) == beam_search(checkpoint, [20, 21], 3, 30, 1, True)[0]
    generator.reset()
    assert (generator.token_count(), model.cache_stats().used_bytes) == (0, 0)


def test_finished_results_survive_padding_and_a_rewind_past_them(tmp_path):
    model = tiny("phi3_narrow").edited(tmp_path, eos_token_id=list(range(2, 131, 13))).load()
    options = {"batch_size": 2, "num_beams": 3, "num_return_sequences": 3, "max_length": 30}
    generator = new_generator(model, [random_tokens(5)] * 2, **options)
    finish(generator)
    found = results(generator, 3)
    generator.append_tokens([[PAD], [7]])
    assert (results(generator, 3), generator.stop_reason(0)) == (found, "eos")
    assert generator.token_count(0) > max(map(len, found))
    generator.rewind_to(generator.token_count(0), row=0)
    assert results(generator, 1) == found[:1]


def test_sampled_beams_vary_with_the_seed_and_stay_within_top_k():
    checkpoint, runs = tiny("llama"), set()
    for seed in (0, 0, 1):
        options = {"do_sample": True, "top_k": 5, "random_seed": seed, "min_length": 99}
        tokens = generate(new_generator(checkpoint.load(), [20], num_beams=2, **options), 8)
        logits = torch.tensor(checkpoint.all_logits(tokens)[:-1]).index_fill(
            1, torch.tensor(EOS), -99
        )
        assert (logits.topk(5).indices == torch.tensor(tokens[1:])[:, None]).any(1).all()
        runs.add(tuple(tokens))
    assert len(runs) == 2


def test_more_results_than_beams_are_refused(checkpoint):
    with pytest.raises(ValueError, match=r"num_return_sequences is 3, .* num_beams, which is 2"):
        new_generator(checkpoint.load(), num_beams=2, num_return_sequences=3)
