"""The microbenchmarks run, at a size too small to mean anything."""

import json
import time

import numpy as np
import pytest
import torch

import kvext
from benchmarks import step_profile, trees
from benchmarks.micro.__main__ import main
from benchmarks.peers.engines import Genai
from benchmarks.quantized_files import bytes_of_a_step
from kvext import ops
from tests.checkpoints import tiny


def test_they_check_time_and_report_every_contender(each_device, tmp_path):
    main(["--device", each_device, "--size", "tiny", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "micro.json").read_text())["results"]
    assert len({result["work"] for result in results}) == 15
    for result in results:
        assert not result["failures"]
        assert len(result["microseconds"]) >= 2 or result["work"] == "decode step, 9 rows"
    # More rows choose more experts. Beside those, each adds only its own K/V.
    one, three, nine, _ = (
        r["n_bytes"] for r in results if r["case"].get("model") == "experts-tiny"
    )
    kv_bytes, expert_bytes = 64 * 4 * 128, 3 * 32 * 96 * 2
    n_more, n_left = divmod(nine - one - 8 * kv_bytes, expert_bytes)
    assert (0 < n_more <= 14, n_left, three < nine) == (True, 0, True)
    assert (tmp_path / "micro.png").read_bytes().startswith(b"\x89PNG")


def test_a_quantised_step_is_timed_and_counts_its_own_bytes(each_device, tmp_path):
    options = f"--device {each_device} --size tiny --work step --model llama-tiny --quantize int4"
    main([*options.split(), "--output", str(tmp_path)])
    step, rows, *_ = json.loads((tmp_path / "micro.json").read_text())["results"]
    assert step["case"]["weights"] == rows["case"]["weights"] == "int4"
    assert step["n_bytes"] < step["peer_bytes"]["transformers"]
    assert step["microseconds"].keys() == {"kvext", "transformers"}


@pytest.mark.parametrize("name", ["llama_wide", "qwen3_wide"], ids=["tied", "untied"])
def test_a_step_counts_each_matrix_in_whole_panels_and_no_embedding(name):
    matrices = [m for m in tiny(name).reference.modules() if isinstance(m, torch.nn.Linear)]
    n_weights = sum(-(-m.out_features // 32) * 32 * m.in_features for m in matrices)
    assert bytes_of_a_step(Genai(kvext, kvext.Model(tiny(name).folder, "cpu"))) == 4 * n_weights


def test_a_tree_and_a_chain_are_timed_on_equal_work():
    lines = trees.compare(tiny("llama").load(), list(range(3, 43)), 1, time.perf_counter)
    assert [n_computed for *_, n_computed in lines] == ["16", "16", "0"]


def test_a_steps_profile_counts_every_weight_once():
    engine = Genai(kvext, kvext.Model(tiny("llama_wide").folder, "cpu"))
    engine.start(20)
    engine.append(np.arange(3, 9, dtype=np.int32))
    engine.step()
    stages = step_profile.timed_step(engine)
    assert sum(n_bytes for _, n_bytes, _, _ in stages) == bytes_of_a_step(engine)
    assert all(0 <= waiting <= seconds for *_, seconds, waiting in stages)


def test_results_before_a_failure_are_kept(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(ops, "compact", lambda *_: None)
    with pytest.raises(AssertionError):
        main(["--device", "cpu", "--size", "tiny", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "micro.json").read_text())["results"]
    kinds_of_attention = [f"{kind} attention" for kind in ("decode", "int8", "ragged")]
    assert [result["work"] for result in results] == [*kinds_of_attention, "append"]
    assert "| append |" in capsys.readouterr().out


@pytest.mark.parametrize("kernel", ["append", "compact", "decode_attention", "paged_attention"])
def test_a_wrong_result_is_never_timed(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, kernel, lambda first, *_, **_options: first)
    with pytest.raises(AssertionError):
        main(["--device", "cpu", "--size", "tiny", "--kernels-only", "--output", str(tmp_path)])
