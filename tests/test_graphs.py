"""Decode steps replayed as CUDA graphs."""

import warnings

import pytest
import torch

from kvext.ops import graph, native
from tests.checkpoints import (
    NO_EOS,
    THRESHOLD,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    tiny,
)


@pytest.fixture
def captures(experimental, monkeypatch):
    made, capture = [], graph.capture
    monkeypatch.setattr(graph, "capture", lambda *arguments: made.append(0) or capture(*arguments))
    return made


def test_edits_the_switch_and_a_growing_pool_between_replays_stay_exact(experimental, captures):
    checkpoint = tiny("phi3_narrow")
    model = checkpoint.load(experimental)
    generator = new_generator(model, random_tokens(THRESHOLD - 4), **NO_EOS)
    for edit in [
        lambda: None,
        lambda: generator.rewind_to(THRESHOLD - 2),
        lambda: generator.append_tokens(random_tokens(3)),
        lambda: new_generator(model, random_tokens(100)),  # moves the pages
        lambda: generator.rewind_to(15),
    ]:
        edit()
        for _ in range(5):
            generate(generator, 1)
            checkpoint.assert_exact(generator)
    assert 2 <= len(captures) <= 3


def test_row_counts_share_a_graph_within_their_bucket(experimental, captures):
    checkpoint = tiny("gpt2")
    model = checkpoint.load(experimental)
    new_generator(model, random_tokens(70))  # so that the pool need not grow
    for n_rows in (4, 3):
        rows = [random_tokens(5, seed) for seed in range(n_rows)]
        generator = new_generator(model, rows, batch_size=n_rows, **NO_EOS)
        generate(generator, 4)
        checkpoint.assert_exact(generator, [generator.get_sequence(row) for row in range(n_rows)])
        generator.close()
    assert len(captures) == 1


def test_a_sixteen_bit_model_decodes_on_tensor_cores_in_a_graph(experimental, captures):
    checkpoint = tiny("llama3", torch.float16)
    generator, logits = (
        new_generator(checkpoint.load(experimental, "auto"), random_tokens(20), **NO_EOS),
        [],
    )
    for _ in range(6):
        tokens = generate(generator, 1)
        logits.append(generator.get_logits()[0, 0])
    assert mean_kl(checkpoint.all_logits(tokens)[20:], logits) < 1e-4
    assert captures


def test_a_greedy_step_takes_the_devices_best_token_and_leaves_the_logits_there(
    each_backend, request
):
    checkpoint = tiny("llama")
    generator = new_generator(checkpoint.load(each_backend), random_tokens(5))
    logits = generator._search.lanes[0].sequences[0].logits
    assert generate(generator, 1)[-1] == checkpoint.logits(random_tokens(5)).argmax()
    assert ("values" in vars(logits)) == (request.node.callspec.params["each_backend"] == "cpu")


@pytest.mark.gpu
def test_a_greedy_step_waits_for_the_gpu_only_to_read_its_token(monkeypatch):
    monkeypatch.setattr(native, "experimental", True)
    generator = new_generator(tiny("llama").load("cuda"), random_tokens(5))
    generate(generator, 4)
    assert not generator.is_done()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            generator.generate_next_token()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1
