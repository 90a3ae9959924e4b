import numpy as np
import pytest
import torch

from tests.checkpoints import (
    RECIPES,
    TOLERANCE,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    tiny,
)


@pytest.mark.parametrize("name", RECIPES)
def test_each_family_matches_the_oracle(name, each_backend):
    checkpoint = tiny(name)
    generator = new_generator(checkpoint.load(each_backend), random_tokens(45), min_length=99)
    checkpoint.assert_exact(generator)
    generate(generator, 3)
    generator.append_tokens(random_tokens(4, seed=1))
    checkpoint.assert_exact(generator)
    generator.rewind_to(30)
    generator.append_tokens(random_tokens(20, seed=2))
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("name", RECIPES)
def test_a_wrong_position_would_show(name):
    tokens = random_tokens(45)
    swapped = [*tokens[:-3], tokens[-2], tokens[-3], tokens[-1]]
    assert np.abs(tiny(name).logits(tokens) - tiny(name).logits(swapped)).max() > 20 * TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_stored_type_loads_at_both_precisions(dtype, each_backend, request):
    checkpoint, tokens = tiny("llama", dtype), random_tokens(30)
    checkpoint.assert_exact(new_generator(checkpoint.load(each_backend), tokens))

    generator, logits = new_generator(checkpoint.load(each_backend, "auto"), tokens[:20]), []
    for token in tokens[20:]:
        generator.append_tokens(token)
        logits.append(generator.get_logits()[0, 0])
    # CUDA's activations are of the stored type, and bfloat16 has three bits fewer than float16.
    coarse = dtype == torch.bfloat16 and request.node.callspec.params["each_backend"] != "cpu"
    assert mean_kl(checkpoint.all_logits(tokens)[20:], logits) < (2e-3 if coarse else 1e-4)
