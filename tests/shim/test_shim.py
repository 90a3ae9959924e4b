"""The CUDA kernels are clean under the sanitizers, and would not be with a fault in them."""

import re

import pytest
import torch

from tests.conftest import use_build
from tests.ops import (
    test_attention,
    test_choose,
    test_compact,
    test_decoder_kernels,
    test_fusion,
    test_tensor_cores,
)
from tests.pretend import device as pretend
from tests.sanitizers import ROOT
from tests.shim import build
from tests.shim.build import plant, sanitized_pytest

KERNELS = ROOT / "csrc" / "cuda"
BARRIER = "__syncthreads();"
# A header's barriers are removed from a kernel that includes it.
USER_OF = {"linear.cuh": "linear.cu"}
BARRIERS = [
    (path.name, index)
    for path in sorted(KERNELS.glob("*.cu*"))
    for index in range(path.read_text().count(BARRIER))
]
CHECK_OF = {
    "attention": test_attention.test_small_attention_over_several_splits,
    "attention_plain": test_attention.test_splits_of_several_chunks,
    "attention_mma": test_tensor_cores.test_splits_of_several_chunks_on_tensor_cores,
    "choose": test_choose.test_small_choices_by_several_warps,
    "compact": lambda device: test_compact.check_compact(
        device, torch.float16, 24, *test_compact.MOVES["reversal"]
    ),
    "launches": test_fusion.test_small_fused_step,
    "linear": test_fusion.test_small_fused_step,
    "norm": test_decoder_kernels.test_a_norm_of_several_warps,
}


def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized_pytest("sanitized", "tests/ops", "-m", "gpu and not large")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def assert_caught(variant, name, source, monkeypatch):
    """`source` is a faulty version of the file of that name."""
    if user := USER_OF.get(name):
        header = source.replace("#pragma once", "")
        name, source = user, (KERNELS / user).read_text().replace(f'#include "cuda/{name}"', header)
    kernel = name.removesuffix(".cu")
    check = CHECK_OF[kernel]
    plant(variant, kernel, source)
    with pretend.plugged_in(), pytest.MonkeyPatch.context() as patch:
        check(device := use_build("cuda", monkeypatch))
        pretend.use_module(build.module(variant), patch)
        with pytest.raises((AssertionError, RuntimeError)):
            check(device)


@pytest.mark.parametrize(("name", "index"), BARRIERS)
def test_the_shim_catches_each_missing_barrier(name, index, monkeypatch):
    parts = (KERNELS / name).read_text().split(BARRIER)
    source = BARRIER.join(parts[: index + 1]) + "{}" + BARRIER.join(parts[index + 1 :])
    assert_caught(f"no_barrier_{name.split('.')[0]}_{index}", name, source, monkeypatch)


@pytest.mark.parametrize(
    ("variant", "name", "right", "wrong"),
    [
        ("early_read", "attention_mma.cu", "copies<1>", "copies<2>"),
        ("no_edges", "launches.cu", "before ? 1 : 0", "0"),
    ],
)
def test_the_shim_catches_work_that_is_not_waited_for(variant, name, right, wrong, monkeypatch):
    assert_caught(variant, name, (KERNELS / name).read_text().replace(right, wrong), monkeypatch)


def test_the_shim_catches_a_read_outside_the_pool():
    header = (KERNELS / "attention.cuh").read_text().replace("#pragma once", "")
    unguarded = header.replace("pool.has_page(page)", "page >= 0")
    source = (KERNELS / "attention_plain.cu").read_text()
    plant(
        "sanitized_unguarded",
        "attention_plain",
        source.replace('#include "cuda/attention.cuh"', unguarded),
    )
    test = "tests/ops/test_attention.py::test_a_page_outside_the_pool_is_never_read[cuda-next]"
    done = sanitized_pytest("sanitized_unguarded", test)
    assert done.returncode != 0
    assert re.search(r"heap-buffer-overflow.*\nREAD of size 16", done.stdout), done.stdout
