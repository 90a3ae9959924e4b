from pydoc_data import topics

import numpy as np
import pytest

import kvext
from tests.checkpoints import (
    SMOL_135M,
    THRESHOLD,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    real,
    tiny,
)

FAMILIES = ["llama_biased", "gpt2", "phi4_mini", "phimoe"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("kind", "most_kl"), [("int8", 5e-4), ("int4", 0.1)])
def test_each_family_stays_close_to_float32(name, kind, most_kl):
    """By the median, because any rounding tips the experts that nearly tie."""
    checkpoint = tiny(name)
    model = kvext.Model(checkpoint.folder, dtype="float32", quantize=kind)
    divergences = [
        mean_kl([checkpoint.logits([token])], new_generator(model, [token]).get_logits()[0])
        for token in range(3, 131, 2)
    ]
    assert np.median(divergences) < most_kl


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_an_edited_row_differs_from_a_fresh_one_far_less_than_from_float32(name, kind):
    checkpoint = tiny(name)
    model = kvext.Model(checkpoint.folder, dtype="float32", quantize=kind)
    generator = new_generator(model, random_tokens(THRESHOLD - 4), min_length=99)
    generate(generator, 9)
    generator.rewind_to(20)
    generator.append_tokens(random_tokens(7, seed=1))
    tokens = generate(generator, 5)
    [[edited]], [[fresh]] = generator.get_logits(), new_generator(model, tokens).get_logits()
    exact = checkpoint.logits(tokens)
    assert np.abs(edited - fresh).max() < np.abs(fresh - exact).max() / 50


@pytest.mark.hub
@pytest.mark.parametrize(("kind", "most_kl"), [("int8", 0.002), ("int4", 0.13)])
def test_a_real_model_stays_close_to_float32(kind, most_kl):
    checkpoint = real(SMOL_135M)
    model = kvext.Model(checkpoint.folder, quantize=kind)
    tokens = kvext.Tokenizer(model).encode(" ".join(topics.topics["objects"].split()))[:256]
    logits = new_generator(model, tokens).get_output("logits")[0]
    assert mean_kl(checkpoint.all_logits(tokens)[128:], logits[128:]) < most_kl


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int2"}, ValueError, "'int2', but must be 'int8' or 'int4'"),
        ({"quantize": 4}, TypeError, "quantize must be a string"),
        ({"quantize": "int4", "device": "cuda"}, ValueError, "only on the CPU"),
    ],
)
def test_what_cannot_be_quantised_is_refused_before_anything_is_read(options, error, message):
    with pytest.raises(error, match=message):
        kvext.Model("/no/such/folder", **options)
