import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import kvext
from tests.checkpoints import (
    NO_EOS,
    PAD,
    assert_close,
    generate,
    longrope,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T

SAMPLED = {"do_sample": True, "random_seed": 4, "repetition_penalty": 1.3, **NO_EOS}
STORED = Path(__file__).parent / "version1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état 1.kv"


@pytest.mark.parametrize(
    "options",
    [SAMPLED, {"num_beams": 3}, {"batch_size": 2, **SAMPLED}, {"speculation": {"ngram_size": 1}}],
    ids=["sampled", "beams", "padded", "speculating"],
)
def test_a_loaded_generator_goes_on_alike_without_a_prefill(checkpoint, each_device, path, options):
    tokens = random_tokens(T - 6)
    rows = [tokens, tokens[:5] + [PAD] * (T - 11)] if "batch_size" in options else tokens
    original = new_generator(checkpoint.load(each_device), rows, **options)
    generate(original, 3)
    logits = original.get_logits()
    original.save(path)
    loaded = kvext.Generator.load(model := checkpoint.load(each_device), path)
    assert np.array_equal(loaded.get_logits(), logits)
    assert model.cache_stats().computed_tokens == 0
    assert generate(loaded, 8) == generate(original, 8)
    assert_close(loaded.get_logits(), original.get_logits())


def test_a_new_process_continues_with_the_same_tokens(checkpoint, path):
    generator = new_generator(checkpoint.load(), [5], **SAMPLED | {"random_seed": -1})
    generate(generator, 3)
    generator.save(path)
    script = """import sys, kvext
g = kvext.Generator.load(kvext.Model(sys.argv[1], "cpu", "float32"), sys.argv[2])
for _ in range(9): g.generate_next_token()
print(g.get_sequence(0).tolist())"""
    printed = subprocess.check_output([sys.executable, "-c", script, checkpoint.folder, path])
    assert json.loads(printed) == generate(generator, 9)


def test_an_empty_generator_and_given_logits_are_saved_too(checkpoint, path):
    generator = new_generator(model := checkpoint.load())
    generator.save(path)
    assert kvext.Generator.load(model, path).token_count() == 0
    generator.append_tokens([5])
    generator.set_logits(np.arange(131))
    generator.save(path)
    assert generate(kvext.Generator.load(model, path), 1) == [5, 130]


def test_the_file_holds_no_kv_that_was_rewound(checkpoint, path):
    generator = new_generator(checkpoint.load(), random_tokens(30))
    generator.rewind_to(3)
    generator.save(path)
    [page] = safetensors.torch.load_file(path)["kv.1"]
    assert page[..., :3, :].all()
    assert not page[..., 3:, :].any()


def test_a_version_1_file_opens_whole():
    """It has an embedding, a compaction, padding and sampling. Never write it again."""
    model = kvext.Model(STORED, "cpu", "float32")
    expected = json.loads((STORED / "expected.json").read_text())
    generator = kvext.Generator.load(model, STORED / "state.safetensors")
    assert [generator.get_sequence(row).tolist() for row in (0, 1)] == expected["saved"]
    generate(generator, 6)
    assert [generator.get_sequence(row).tolist() for row in (0, 1)] == expected["continued"]
    assert model.cache_stats().computed_tokens == 2 * 6


def test_a_version_2_file_opens_whole():
    """It has an adapter, a bias and penalties, on version 1's model. Never write it again."""
    model, folder = kvext.Model(STORED, "cpu", "float32"), STORED.with_name("version2")
    (adapters := kvext.Adapters(model)).load(folder, "any")
    expected = json.loads((folder / "expected.json").read_text())
    generator = kvext.Generator.load(model, folder / "state.safetensors")
    adapters.unload("any")
    assert generator.get_sequence(0).tolist() == expected["saved"]
    assert generate(generator, 6) == expected["continued"]
    assert model.cache_stats().computed_tokens == 6


def test_a_version_3_file_opens_whole():
    """It has int8 K/V, and freed pages in one of its layers. Never write it again."""
    folder = STORED.with_name("version3")
    model = kvext.Model(folder, "cpu", cache_dtype="int8")
    expected = json.loads((folder / "expected.json").read_text())
    generator = kvext.Generator.load(model, folder / "state.safetensors")
    assert generator.get_sequence(0).tolist() == expected["saved"]
    assert generate(generator, 6) == expected["continued"]
    assert model.cache_stats().computed_tokens == 6


def test_loaded_kv_is_never_reused_by_another_generator(checkpoint, path):
    tokens = random_tokens(100)
    new_generator(checkpoint.load(), tokens[:70]).save(path)
    loaded = kvext.Generator.load(model := checkpoint.load(), path)
    for each in loaded.fork(), loaded:
        each.append_tokens(tokens[70:])
    new_generator(model, tokens)
    assert model.cache_stats().computed_tokens == 2 * 30 + 100


def test_saving_and_loading_ignore_torchs_default_device(checkpoint, path):
    generator = new_generator(model := checkpoint.load(), random_tokens(20))
    generator.set_logits(np.arange(131))
    with torch.device("meta"):
        generator.save(path)
        loaded = kvext.Generator.load(model, path)
    assert generate(loaded, 2) == generate(generator, 2)


def test_a_save_removes_a_killed_saves_draft_but_not_a_running_ones(checkpoint, path):
    script = """import os, sys, kvext
m = kvext.Model(sys.argv[1], "cpu")
os.fsync = lambda _: (print(flush=True), input())
kvext.Generator(m, kvext.GeneratorParams(m)).save(sys.argv[2])"""
    generator, pipe = new_generator(checkpoint.load(), [5]), subprocess.PIPE
    command = [sys.executable, "-c", script, checkpoint.folder, path]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        generator.save(path)
        assert len(list(path.parent.iterdir())) == 2
        other.kill()
        other.wait()
    generator.save(path)
    assert list(path.parent.iterdir()) == [path]
    if sys.platform != "win32":  # where a file takes its folder's permissions
        assert path.stat().st_mode & 0o777 == 0o600


def test_another_model_or_precision_is_refused(checkpoint, path, tmp_path):
    new_generator(checkpoint.load(), [5]).save(path)
    tuned = checkpoint.edited(tmp_path / "tuned")
    weights = safetensors.torch.load((tuned.folder / "model.safetensors").read_bytes())
    weights["model.layers.1.mlp.down_proj.weight"][3, 5] += 1e-3
    safetensors.torch.save_file(weights, tuned.folder / "model.safetensors")
    rope = longrope(8, rope_theta=5e4, original_max_position_embeddings=T)
    for other, message in [
        (tiny("llama").load(), "another model"),
        (tuned.load(), "the weights or the config differ"),
        (checkpoint.edited(tmp_path / "rope", rope_parameters=rope).load(), "rope settings differ"),
        (checkpoint.load(dtype="auto"), "with dtype='float32', .* loaded with dtype='auto'"),
        (checkpoint.load(cache_dtype="int8"), "loaded with dtype='float32', cache_dtype='int8'"),
    ]:
        with pytest.raises(ValueError, match=message):
            kvext.Generator.load(other, path)
    assert kvext.Generator.load(checkpoint.edited(tmp_path / "copy").load(), path).token_count()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its checksum does not match"),
        (lambda data: data.replace(b"8192", b"8191"), "its checksum does not match"),
        (lambda data: data[:-100], "damaged, cut short"),
        (lambda data: b"", "damaged, cut short"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"5"'), "version '5'.* upgrade"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "no saved kvext generator"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(checkpoint, path, damage, message):
    new_generator(model := checkpoint.load(), [5]).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        kvext.Generator.load(model, path)
    assert model.cache_stats().used_bytes == 0


def test_a_save_that_fails_leaves_the_old_file(checkpoint, path, monkeypatch):
    generator = new_generator(checkpoint.load(), [5])
    generator.save(path)
    before = path.read_bytes()
    generator.append_tokens([6])

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        generator.save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)
