"""The microbenchmarks run, at a size too small to mean anything."""

import json

import pytest

from benchmarks.micro.__main__ import main
from kvext import ops


def test_they_check_time_and_report_every_contender(each_device, tmp_path):
    main(["--device", each_device, "--size", "tiny", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "micro.json").read_text())["results"]
    assert len({result["work"] for result in results}) == 7
    for result in results:
        assert not result["failures"]
        assert len(result["microseconds"]) >= 2
    assert (tmp_path / "micro.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kernel", ["append", "compact", "decode_attention"])
def test_a_wrong_result_is_never_timed(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, kernel, lambda first, *_: first)
    with pytest.raises(AssertionError):
        main(["--device", "cpu", "--size", "tiny", "--kernels-only", "--output", str(tmp_path)])
