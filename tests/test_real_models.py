import pytest

import kvext
from tests.checkpoints import (
    GRANITE_350M,
    SMOL_135M,
    SMOL_360M,
    assert_close,
    generate,
    mean_kl,
    new_generator,
    real,
)

pytestmark = pytest.mark.hub

MODELS = [
    SMOL_135M,
    pytest.param(SMOL_360M, marks=pytest.mark.slow),
    "openai-community/gpt2",
    pytest.param(GRANITE_350M, marks=pytest.mark.slow),
]
PROSE = (
    "The harbour town woke slowly in winter. Fishermen checked their nets by lamplight, the baker "
    "slid the first loaves from the oven, and a grey cat made its rounds along the quay. By eight "
    "the ferry had left for the islands with the post, two teachers and a crate of oranges. Nobody "
    "expected the storm that the afternoon would bring, least of all the harbour master, who had "
    "tapped the barometer twice and then gone home to lunch."
)


@pytest.mark.parametrize("name", MODELS)
def test_any_mix_of_edits_matches_the_oracle(name):
    checkpoint = real(name)
    model = kvext.Model(name, device="cpu", dtype="float32")
    prose = kvext.Tokenizer(model).encode(PROSE)
    generator = new_generator(model, prose[:50], min_length=999)
    for length, n_appended in [(49, 1), (48, 3), (47, 20), (16, 17), (1, 2), (0, 33)]:
        seen = {}  # by length: all are prefixes of one sequence, so one oracle pass serves
        generator.rewind_to(length)
        if length:
            seen[length] = generator.get_logits()
            generate(generator, 1)
        generator.append_tokens(prose[-n_appended:])
        for _ in range(3):
            seen[generator.token_count()] = generator.get_logits()
            tokens = generate(generator, 1)
        expected = checkpoint.all_logits(tokens)
        for count, logits in seen.items():
            assert_close(logits[0, 0], expected[count - 1])


@pytest.mark.parametrize("name", MODELS)
def test_default_precision_stays_near_the_oracle(name):
    checkpoint = real(name)
    model = checkpoint.load(dtype="auto")
    prose = kvext.Tokenizer(model).encode(PROSE)
    generator, logits = new_generator(model, prose[:40]), []
    for token in prose[40:]:
        generator.append_tokens(token)
        logits.append(generator.get_logits()[0, 0])
    assert mean_kl(checkpoint.all_logits(prose)[40:], logits) < 1e-4
