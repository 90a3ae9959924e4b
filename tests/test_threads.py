"""More threads than this machine may have."""

import numpy as np
import pytest
import torch

from kvext import Model
from kvext.cli.main import main
from kvext.ops.cpu import CpuBackend
from kvext.system import allowance
from tests import random_models
from tests.checkpoints import generate, new_generator, random_tokens, talker, tiny


@pytest.fixture(autouse=True)
def _restores_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("qwen2", None), ("qwen2", "int4"), ("gpt_oss", None), ("qwen3_5", "int8")],
)
def test_any_number_of_threads_gives_the_same_logits(name, quantize):
    model, found = tiny(name).load(dtype="auto", quantize=quantize, prefix_cache=False), []
    for n_threads in 1, 3, 7, 32:
        torch.set_num_threads(n_threads)
        generator = new_generator(model, random_tokens(150), num_beams=3, min_length=999)
        generate(generator, 3)
        found.append(generator.get_logits())
    assert all(np.array_equal(found[0], other) for other in found[1:])


@pytest.mark.slow
@pytest.mark.parametrize("n_kv_heads", [32, 8])
def test_each_hot_stage_of_a_phi3_mini_step_has_work_for_32_threads(
    n_kv_heads, tmp_path, monkeypatch
):
    monkeypatch.setattr(random_models, "FOLDER", tmp_path)
    changes = {"num_hidden_layers": 1, "vocab_size": 1024, "num_key_value_heads": n_kv_heads}
    model = Model(random_models.write("phi3", random_models.PHI3_MINI | changes), "cpu")
    torch.set_num_threads(32)
    generate(new_generator(model, random_tokens(5 if n_kv_heads == 32 else 256)), 2)
    *_, frame = model.core.runtime._frames.values()
    # Five matrices, and attention. The other stages only pass over one token's activations.
    assert sum(count >= 32 for count in frame._recorder.task_counts()) == 6


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("n_tokens", [1, 16, 128])
def test_a_small_matrix_has_work_for_as_many_threads_as_it_has_panels(quantize, n_tokens):
    backend = CpuBackend(torch.float16, n_threads=16, quantize=quantize)
    matrix = backend.matrix(torch.randn(16 * 32, 128).bfloat16(), None)
    recorder = backend.recorder()
    out, x = torch.empty(n_tokens, 16 * 32), torch.randn(n_tokens, 128)
    recorder.linear(out, x, *matrix)
    backend.replay(recorder)
    assert recorder.task_counts()[-1] >= 16


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/job", {"job/cpu.max": "250000 100000\n", "cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_command_keeps_to_a_containers_quota_unless_told(
    line, files, expected, tmp_path, monkeypatch
):
    for name, text in (files | {"cgroup": line}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(allowance, "_PROCESS", tmp_path)
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path)
    command = ["generate", str(talker().folder), "a", "--max-new-tokens=1"]
    for flags, n_threads in ([], expected), (["--threads=5"], 5):
        torch.set_num_threads(8)
        assert main(command + flags) == 0
        assert torch.get_num_threads() == n_threads
    assert main([*command, "--threads=0"]) == 1
