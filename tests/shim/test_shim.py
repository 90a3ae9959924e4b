"""The CUDA kernels are clean under the sanitizers, and would not be with a fault in them."""

import re

import pytest
import torch

from tests.conftest import use_build
from tests.ops import test_attention, test_compact, test_decoder_kernels, test_tensor_cores
from tests.sanitizers import ROOT
from tests.shim import build
from tests.shim.build import plant, sanitized_pytest

KERNELS = ROOT / "csrc" / "cuda"
BARRIER = "__syncthreads();"
BARRIERS = [
    (path.stem, index)
    for path in sorted(KERNELS.glob("*.cu"))
    for index in range(path.read_text().count(BARRIER))
]
CHECK_OF = {
    "attention": test_attention.test_small_attention_over_two_splits,
    "attention_plain": test_attention.test_small_attention_over_two_splits,
    "attention_mma": test_tensor_cores.test_small_attention_on_tensor_cores,
    "compact": lambda device: test_compact.check_compact(
        device, torch.float16, 24, *test_compact.MOVES["reversal"]
    ),
    "norm": test_decoder_kernels.test_norm_works_in_place_on_each_head,
}


def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized_pytest("sanitized", "tests/ops", "-k", "shim", "-m", "not large")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def assert_caught(variant, kernel, source, monkeypatch):
    device = use_build("shim_experimental" if kernel == "attention_mma" else "shim", monkeypatch)
    CHECK_OF[kernel](device)
    plant(variant, kernel, source)
    build.module(variant)
    monkeypatch.setattr(build, "variant_in_use", variant)
    with pytest.raises(AssertionError):
        CHECK_OF[kernel](device)


@pytest.mark.parametrize(("kernel", "index"), BARRIERS)
def test_the_shim_catches_each_missing_barrier(kernel, index, monkeypatch):
    parts = (KERNELS / f"{kernel}.cu").read_text().split(BARRIER)
    source = BARRIER.join(parts[: index + 1]) + BARRIER.join(parts[index + 1 :])
    assert_caught(f"no_barrier_{kernel}_{index}", kernel, source, monkeypatch)


def test_the_shim_catches_a_copy_that_is_not_waited_for(monkeypatch):
    source = (KERNELS / "attention_mma.cu").read_text()
    assert_caught(
        "early_read", "attention_mma", source.replace("copies<1>", "copies<2>"), monkeypatch
    )


def test_the_shim_catches_a_read_outside_the_pool():
    header = (KERNELS / "attention.cuh").read_text().replace("#pragma once", "")
    unguarded = header.replace("pool.has_page(page)", "page >= 0")
    source = (KERNELS / "attention_plain.cu").read_text()
    plant(
        "sanitized_unguarded",
        "attention_plain",
        source.replace('#include "cuda/attention.cuh"', unguarded),
    )
    test = "tests/ops/test_attention.py::test_a_page_outside_the_pool_is_never_read[shim-next]"
    done = sanitized_pytest("sanitized_unguarded", test)
    assert done.returncode != 0
    assert re.search(r"heap-buffer-overflow.*\nREAD of size 16", done.stdout), done.stdout
