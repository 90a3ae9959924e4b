import copy

import numpy as np
import pytest
import torch

from kvext.errors import InputError
from tests.checkpoints import (
    PAD,
    RECIPES,
    TOLERANCE,
    Checkpoint,
    assert_close,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    tiny,
)
from tests.editing.machine import edit_at_random

NEWER = [
    "qwen3_yarn",
    "smollm3",
    "granite",
    "granite4",
    "gemma2",
    "gemma3",
    "gemma4",
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
    "lfm2",
    "qwen3_5",
    "qwen3_5_moe",
    "ministral3",
]


@pytest.mark.parametrize("name", RECIPES)
def test_each_family_matches_the_oracle(name, each_device, two_threads):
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


@pytest.mark.parametrize("kind", ["linear", "yarn"])
@pytest.mark.parametrize("name", ["phi3_narrow", "phimoe_plain"])
def test_the_phi_line_takes_the_other_ropes_too(name, kind, tmp_path):
    """transformers' configs refuse these, but its models run them."""
    reference = copy.deepcopy(tiny(name).reference)
    rope = reference.config.rope_parameters
    rope |= {"rope_type": kind, "type": kind, "factor": 4.0, "long_mscale": 1.5}
    del rope["short_factor"], rope["long_factor"]
    reference.model.rotary_emb = type(reference.model.rotary_emb)(reference.config)
    checkpoint = Checkpoint(tiny(name).edited(tmp_path, rope_parameters=rope).folder, reference)
    for length in 30, 50:
        checkpoint.assert_exact(new_generator(checkpoint.load(), random_tokens(length)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["attention", "mamba"]}, r"layer_types\[1\] is 'mamba'.*without Mamba"),
        ({"layer_types": None}, "every layer is Mamba"),
        ({"num_local_experts": 4}, "num_local_experts is 4.*without experts"),
    ],
)
def test_granite_4_with_mamba_or_experts_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny("granite4").edited(tmp_path, **changes).load()


@pytest.mark.parametrize("name", NEWER)
def test_random_edits_and_faults_leave_each_family_exact(name, each_device):
    edit_at_random(
        each_device, 5 if each_device == "cpu" else 2, tiny(name), compacts=name == "ministral3"
    )


@pytest.mark.parametrize("name", NEWER)
def test_each_family_stays_close_in_16_bits_and_when_quantised(name, each_device):
    """A near tie between experts can go another way, so the typical token is what counts."""
    checkpoint, tokens = tiny(name, torch.float16), random_tokens(30)
    expected = checkpoint.all_logits(tokens)
    for quantize, limit in (None, 1e-4), ("int8", 1e-2), ("int4", 0.5):
        generator = new_generator(
            checkpoint.load(each_device, "auto", quantize=quantize), tokens[:22]
        )
        logits = list(generator.get_output("logits")[0])
        generator.append_tokens(tokens[22:])
        logits += list(generator.get_output("logits")[0])
        divergences = list(map(mean_kl, expected, logits))
        assert max(np.median(divergences[:22]), np.median(divergences[22:])) < limit


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4", "granite", "qwen3_5"])
@pytest.mark.filterwarnings("ignore:append_embeddings treats its rows as text")
@torch.no_grad()
def test_appended_embeddings_mean_what_inputs_embeds_does(name, each_device):
    checkpoint, tokens = tiny(name), torch.tensor([[PAD] * 3 + random_tokens(5)])
    model = checkpoint.reference.model
    vectors = model.embed_tokens(tokens)
    vectors[0, :3] = torch.randn(3, vectors.shape[2])
    more = {"per_layer_inputs": model.get_per_layer_inputs(tokens)} if name == "gemma4" else {}
    generator = new_generator(checkpoint.load(each_device))
    generator.append_embeddings(vectors[0, :3].numpy())
    generator.append_tokens(tokens[0, 3:])
    expected = checkpoint.reference(inputs_embeds=vectors, use_cache=False, **more).logits
    assert_close(generator.get_logits()[0, 0], expected[0, -1].numpy())


@pytest.mark.parametrize(
    "name",
    ["gemma2", "gemma4", "qwen3_moe", "gpt_oss", "lfm2", "qwen3_5", "qwen3_5_moe", "ministral3"],
)
def test_a_decode_step_is_one_recording(name, each_device, monkeypatch):
    generator = new_generator(tiny(name).load(each_device), random_tokens(5), min_length=99)
    generate(generator, 3)
    monkeypatch.setattr("kvext.nn.decoder.Decoder.layers", None)
    generate(generator, 3)
    tiny(name).assert_exact(generator)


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
