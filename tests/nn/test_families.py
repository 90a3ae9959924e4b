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
def test_each_family_matches_the_oracle(name, each_device):
    checkpoint = tiny(name)
    generator = new_generator(checkpoint.load(each_device), random_tokens(45), min_length=99)
    checkpoint.assert_exact(generator)
    generate(generator, 3)
    generator.append_tokens(random_tokens(4, seed=1))
    checkpoint.assert_exact(generator)
    generator.rewind_to(30)
    checkpoint.assert_exact(generator)
    generator.append_tokens(random_tokens(20, seed=2))
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("name", RECIPES)
def test_a_wrong_position_would_show(name):
    tokens = random_tokens(30)
    positions = torch.arange(30)[None]
    positions[0, -1] += 1
    with torch.no_grad():
        moved = tiny(name).reference(
            torch.tensor([tokens]), position_ids=positions, attention_mask=torch.ones(1, 30)
        )
    assert np.abs(moved.logits[0, -1].numpy() - tiny(name).logits(tokens)).max() > 20 * TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_stored_type_loads_at_both_precisions(dtype, each_device, request):
    checkpoint, tokens = tiny("llama", dtype), random_tokens(30)
    checkpoint.assert_exact(new_generator(checkpoint.load(each_device), tokens))

    generator, logits = new_generator(checkpoint.load(each_device, "auto"), tokens[:20]), []
    for token in tokens[20:]:
        generator.append_tokens(token)
        logits.append(generator.get_logits()[0, 0])
    # CUDA's activations are of the stored type, and bfloat16 has three bits fewer than float16.
    coarse = dtype == torch.bfloat16 and request.node.callspec.params["each_device"] != "cpu"
    assert mean_kl(checkpoint.all_logits(tokens)[20:], logits) < (2e-3 if coarse else 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("length", [33, 65, 129])
def test_a_prompt_one_token_past_a_tile_is_right(each_device, dtype, length):
    checkpoint, tokens = tiny("llama3", torch.float16), random_tokens(length)
    logits = new_generator(checkpoint.load(each_device, dtype), tokens).get_logits()[0]
    assert mean_kl([checkpoint.logits(tokens)], logits) < 1e-4
