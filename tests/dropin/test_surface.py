import json
import threading

import numpy as np
import pytest
import torch

import kvext as og
from kvext.ops import devices
from kvext.runtime.frame import Frame
from tests.checkpoints import (
    PAD,
    THRESHOLD,
    VOCAB,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    tiny,
)


@pytest.fixture
def config():
    return og.Config(tiny("llama").folder)


def test_overlays_accumulate_and_a_model_keeps_what_it_was_given(config):
    config.overlay('{"search": {"max_length": 50, "top_k": 3}, "model": {"eos_token_id": [4, 5]}}')
    config.overlay('{"search": {"top_k": 9}, "model": {"context_length": 60}}')
    model = og.Model(config)
    config.overlay('{"search": {"top_k": 1}}')
    options = og.GeneratorParams(model).get_search_options()
    assert (options["max_length"], options["top_k"]) == (50, 9)
    with pytest.raises(ValueError, match="context holds 60"):
        new_generator(model, max_length=61)
    generator = new_generator(model, [7])
    generator.set_logits(np.eye(VOCAB)[5])
    generator.generate_next_token()
    assert generator.stop_reason() == "eos"


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ("", "not valid JSON"),
        ('{"serch": {}}', "did you mean search"),
        ('{"search": {"max_lenght": 5}}', "did you mean max_length"),
        ('{"model": {"decoder": {"session_option": {}}}}', "did you mean session_options"),
        ('{"search": {"top_p": 2}}', "top_p is 2"),
        ('{"model": {"eos_token_ids": 5}}', "did you mean eos_token_id"),
    ],
)
def test_a_bad_overlay_is_named(config, overlay, message):
    with pytest.raises(RuntimeError, match=message):
        config.overlay(overlay)


def test_an_overlay_cannot_outgrow_the_context(config):
    config.overlay('{"search": {"max_length": 9000}}')
    with pytest.raises(ValueError, match="max_length is 9000"):
        og.Model(config)


def test_providers_choose_the_device(config, monkeypatch):
    asked = []
    monkeypatch.setattr(
        devices, "choose_device", lambda name: asked.append(name) or torch.device("cpu")
    )
    for change in [
        lambda: None,
        config.clear_providers,
        lambda: config.append_provider("CUDAExecutionProvider"),
        lambda: config.set_provider_option("cuda", "device_id", "1"),
        lambda: config.append_provider("cpu"),
        config.clear_providers,
    ]:
        change()
        og.Model(config)
    assert asked == ["auto", "cpu", "cuda", "cuda:1", "cuda:1", "cpu"]


def test_another_provider_is_refused_by_name(config):
    for call in (
        config.append_provider,
        lambda name: og.register_execution_provider_library(name, ""),
    ):
        with pytest.raises(RuntimeError, match="provider is 'dml'"):
            call("dml")
    session = {"provider_options": [{"dml": {}}]}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    with pytest.raises(RuntimeError, match="provider is 'dml'"):
        og.Model(config)
    assert og.Model(config, device="cpu").device_type == "CPU"


def test_audio_can_be_named_but_not_used():
    assert (og.Audios | None).__args__[0] is og.Audios
    for use in (og.Audios, og.Audios.open):
        with pytest.raises(RuntimeError, match="kvext lacks onnxruntime-genai's Audios"):
            use("argument")


def test_set_logits_lasts_one_step_and_any_edit_discards_it():
    checkpoint, given = tiny("llama"), np.eye(VOCAB, dtype=np.float32)[9]
    generator = new_generator(checkpoint.load(), [5, 6])
    for change in (
        generator.generate_next_token,
        lambda: generator.append_tokens(7),
        lambda: generator.rewind_to(4),
    ):
        generator.set_logits(given)
        assert np.array_equal(generator.get_logits()[0, 0], given)
        change()
        checkpoint.assert_exact(generator)
    assert generator.get_sequence(0).tolist() == [5, 6, 9, 7]


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (np.zeros(VOCAB - 1), "must hold 1 rows of 131"),
        (np.full(VOCAB, -np.inf), "no finite value"),
        (np.where(np.arange(VOCAB) == 3, np.nan, 0), "holds nan"),
    ],
)
def test_bad_logits_are_refused(logits, message):
    generator = new_generator(tiny("llama").load(), [5, 6])
    with pytest.raises(ValueError, match=message):
        generator.set_logits(logits)
    tiny("llama").assert_exact(generator)


def test_get_output_gives_every_position_of_the_last_pass_in_its_own_regime(each_device):
    checkpoint = tiny("phi3_narrow")
    model, rows = checkpoint.load(each_device), [random_tokens(THRESHOLD), [7, 8]]
    padded = [rows[0], [PAD, *rows[1]] + [PAD] * (THRESHOLD - 3)]
    generator = new_generator(model, padded, batch_size=2, chunk_size=17, min_length=99)
    assert model.cache_stats().computed_tokens == THRESHOLD + 2
    expected = np.zeros((2, THRESHOLD, VOCAB))
    expected[0], expected[1, 1:3] = map(checkpoint.all_logits, rows)
    assert_close(generator.get_output("logits"), expected)
    generator.generate_next_token()
    assert_close(generator.get_output("logits"), expected)
    rows = [[*row, token] for row, token in zip(rows, generator.get_next_tokens(), strict=True)]
    generator.generate_next_token()
    assert_close(generator.get_output("logits")[:, 0], list(map(checkpoint.logits, rows)))
    with pytest.raises(ValueError, match="must be 'logits'"):
        generator.get_output("attentions")


def test_another_thread_terminates_a_prefill_within_a_chunk(monkeypatch):
    checkpoint = tiny("llama")
    model = checkpoint.load()
    generator, load = new_generator(model, [5], chunk_size=16, min_length=999), Frame._load

    def terminate_meanwhile(*arguments):
        thread = threading.Thread(
            target=generator.set_runtime_option, args=["terminate_session", "1"]
        )
        thread.start()
        thread.join()
        load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Frame, "_load", terminate_meanwhile)
        with pytest.raises(RuntimeError, match="terminated"):
            generator.append_tokens(random_tokens(500))
    assert (model.cache_stats().computed_tokens, generator.token_count()) == (1 + 16, 1)
    assert generator.stop_reason() == "cancelled"
    for call in (
        generator.generate_next_token,
        generator.is_done,
        lambda: generator.append_tokens(5),
    ):
        with pytest.raises(RuntimeError, match="terminated"):
            call()
    generator.set_runtime_option("terminate_session", "0")
    generate(generator, 2)
    checkpoint.assert_exact(generator)
    assert generator.stop_reason() is None
