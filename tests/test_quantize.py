import gc
from pydoc_data import topics
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import kvext
from kvext.ops.blocks import Role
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
    model = checkpoint.load(quantize=kind)
    divergences = [
        mean_kl([checkpoint.logits([token])], new_generator(model, [token]).get_logits()[0])
        for token in range(3, 131, 2)
    ]
    assert np.median(divergences) < most_kl


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_an_edited_row_differs_from_a_fresh_one_far_less_than_from_float32(name, kind, each_device):
    checkpoint = tiny(name)
    model = checkpoint.load(each_device, quantize=kind)
    generator = new_generator(model, random_tokens(THRESHOLD - 4), min_length=99)
    generate(generator, 9)
    generator.rewind_to(20)
    generator.append_tokens(random_tokens(7, seed=1))
    tokens = generate(generator, 5)
    [[edited]], [[fresh]] = generator.get_logits(), new_generator(model, tokens).get_logits()
    exact = checkpoint.logits(tokens)
    assert np.abs(edited - fresh).max() < np.abs(fresh - exact).max() / 50


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(
    ("stored", "most_kl"),
    [(torch.float32, 1e-6), (torch.float16, 1e-4), (torch.bfloat16, 2e-3)],
    ids=str,
)
@pytest.mark.slow
def test_cuda_runs_the_blocks_that_the_cpu_does_and_keeps_them_small(cuda, kind, stored, most_kl):
    checkpoint, tokens = tiny("llama_tied", stored), random_tokens(24)
    on_cpu = new_generator(checkpoint.load(quantize=kind), tokens).get_output("logits")[0]
    sizes = []
    for quantize in (None, kind):
        gc.collect()
        before = torch.cuda.memory_allocated()
        model = checkpoint.load(cuda, "auto", quantize=quantize)
        sizes.append(torch.cuda.memory_allocated() - before)
        generator = new_generator(model, tokens[:20])
        logits = list(generator.get_output("logits")[0])  # through cuBLAS
        for token in tokens[20:]:
            generator.append_tokens(token)
            logits.append(generator.get_logits()[0, 0])
        del model, generator
    assert mean_kl(on_cpu[:20], logits[:20]) < most_kl
    assert mean_kl(on_cpu[20:], logits[20:]) < most_kl
    assert sizes[1] < sizes[0] * {"int8": 1.4, "int4": 1.15}[kind] / stored.itemsize


def test_quantised_weights_go_to_a_gpu_only_when_it_is_named(cuda):
    folder = tiny("llama").folder
    assert kvext.Model(folder).device_type == "CUDA"
    assert kvext.Model(folder, quantize="int8").device_type == "CPU"
    assert kvext.Model(folder, cuda, quantize="int8").device_type == "CUDA"


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_state_from_the_first_int4_goes_on_as_a_fresh_pass(is_compacted, tmp_path, monkeypatch):
    checkpoint, tokens, path = tiny("llama"), random_tokens(40), tmp_path / "state"
    with monkeypatch.context() as patch:
        patch.setattr("kvext.saving.generators._INT4_METHOD", None)
        patch.setattr(
            "kvext.ops.blocks.Role",
            Mock(wraps=Role, **{**Role.__members__, "SENSITIVE": None}),
        )
        old = new_generator(checkpoint.load(quantize="int4"), tokens)
        longer = old.fork()
        longer.append_tokens([5, 6])
        longer.compact([*range(40), 41] if is_compacted else range(42))
        longer.save(path)
    model = checkpoint.load(quantize="int4", prefix_cache=False)
    fresh = new_generator(model, tokens).get_logits()
    assert np.abs(old.get_logits() - fresh).max() > 0.05
    (loaded := kvext.Generator.load(model, path)).rewind_to(40)
    assert np.array_equal(loaded.get_logits(), fresh)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_prefill_in_integers_stays_near_steps_of_one_token(kind, instruction_set):
    checkpoint, tokens = tiny("qwen2"), random_tokens(150)
    model = checkpoint.load(dtype="auto", quantize=kind, prefix_cache=False)
    fresh, stepped = (new_generator(model, tokens, chunk_size=n).get_logits() for n in (0, 1))
    assert np.abs(stepped - fresh).max() < np.abs(fresh - checkpoint.logits(tokens)).max() / 10


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(("kind", "most_kl"), [("int8", 0.002), ("int4", 0.08)])
def test_a_real_model_stays_close_to_float32(kind, most_kl):
    checkpoint = real(SMOL_135M)
    model = checkpoint.load(dtype="auto", quantize=kind)
    tokens = kvext.Tokenizer(model).encode(" ".join(topics.topics["objects"].split()))[:256]
    logits = new_generator(model, tokens).get_output("logits")[0]
    assert mean_kl(checkpoint.all_logits(tokens)[128:], logits[128:]) < most_kl


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int2"}, ValueError, "'int2', but must be 'int8' or 'int4'"),
        ({"quantize": 4}, TypeError, "quantize must be a string"),
    ],
)
def test_what_cannot_be_quantised_is_refused_before_anything_is_read(options, error, message):
    with pytest.raises(error, match=message):
        kvext.Model("/no/such/folder", **options)
