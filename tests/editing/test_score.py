import numpy as np
import pytest
import torch

from tests.checkpoints import NO_EOS, assert_close, generate, new_generator, random_tokens
from tests.checkpoints import THRESHOLD as T


def expected(checkpoint, prefix, tokens):
    return [
        torch.tensor(checkpoint.logits(prefix + tokens[:i])).log_softmax(0)[token]
        for i, token in enumerate(tokens)
    ]


@pytest.mark.parametrize(
    ("length", "cost"), [(5, 9), (T - 9, 9), (T - 3, 3 + T + 6), (T, T + 9), (T + 1, 9)]
)
def test_each_token_is_scored_in_its_own_regime(checkpoint, model, length, cost):
    prefix, tokens = random_tokens(length), random_tokens(10, seed=1)
    generator = new_generator(model, prefix)
    before = model.cache_stats()
    scores, after = generator.score(tokens), model.cache_stats()
    assert scores.dtype == np.float32
    assert_close(scores, expected(checkpoint, prefix, tokens))
    assert after.computed_tokens - before.computed_tokens == cost
    assert after.used_bytes == before.used_bytes


def test_scoring_changes_nothing_and_ignores_the_options(checkpoint, model):
    options = {"do_sample": True, "random_seed": 1, "repetition_penalty": 2, "max_length": 12}
    scored, plain = (new_generator(model, [5, 6], **options, **NO_EOS) for _ in range(2))
    prefix, tokens = generate(scored, 4), random_tokens(20)
    assert_close(scored.score(tokens), expected(checkpoint, prefix, tokens))
    assert scored.score([]).shape == (0,)
    assert generate(scored, 4) == generate(plain, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([5],), "2 rows, so score needs row="),
        (([5], 1), "row 1 is empty"),
        (([131], 0), "id 131"),
        (([[5, 6], [7, 8]], 0), "must be one row"),
        (([5] * 8192, 0), "8192 tokens after 1: the model's context holds 8192"),
    ],
)
def test_what_cannot_be_scored_is_named(checkpoint, arguments, message):
    generator = new_generator(checkpoint.load(), batch_size=2)
    generator.append_tokens([5], row=0)
    with pytest.raises(ValueError, match=message):
        generator.score(*arguments)
