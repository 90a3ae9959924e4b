"""The CUDA kernels are clean under the sanitizers, and would not be with a fault in them."""

import re

import pytest

from tests.shim.build import ROOT, plant, sanitized_pytest

KERNELS = ROOT / "csrc" / "cuda"
BARRIER = "__syncthreads();"
BARRIERS = [
    (path.stem, index)
    for path in sorted(KERNELS.glob("*.cu"))
    for index in range(path.read_text().count(BARRIER))
]
SMALL_ATTENTION = "tests/ops/test_attention.py::test_small_attention_over_two_splits[shim]"
SMALL_MMA = (
    "tests/ops/test_tensor_cores.py::test_small_attention_on_tensor_cores[shim_experimental]"
)
TEST_OF = {
    "attention": SMALL_ATTENTION,
    "attention_plain": SMALL_ATTENTION,
    "attention_mma": SMALL_MMA,
    "compact": "tests/ops/test_compact.py::test_compact_acts_as_if_all_reads_came_first[shim-reversal-True]",
    "norm": "tests/ops/test_decoder_kernels.py::test_norm_works_in_place_on_each_head[shim]",
}


def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized_pytest("sanitized", "tests/ops", "-k", "shim", "-m", "not large")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def assert_caught(variant, kernel, source):
    plant(variant, kernel, source)
    done = sanitized_pytest(variant, TEST_OF[kernel])
    assert done.returncode != 0
    assert re.search(r"are not close|assert False|AddressSanitizer|not aligned", done.stdout), (
        done.stdout
    )


@pytest.mark.parametrize(("kernel", "index"), BARRIERS)
def test_the_shim_catches_each_missing_barrier(kernel, index):
    parts = (KERNELS / f"{kernel}.cu").read_text().split(BARRIER)
    source = BARRIER.join(parts[: index + 1]) + BARRIER.join(parts[index + 1 :])
    assert_caught(f"no_barrier_{kernel}_{index}", kernel, source)


def test_the_shim_catches_a_copy_that_is_not_waited_for():
    source = (KERNELS / "attention_mma.cu").read_text()
    assert_caught("early_read", "attention_mma", source.replace("copies<1>", "copies<2>"))


def test_the_shim_catches_a_read_outside_the_pool():
    header = (KERNELS / "attention.cuh").read_text().replace("#pragma once", "")
    unguarded = header.replace("pool.has_page(page)", "page >= 0")
    source = (KERNELS / "attention_plain.cu").read_text()
    plant(
        "unguarded", "attention_plain", source.replace('#include "cuda/attention.cuh"', unguarded)
    )
    test = "tests/ops/test_attention.py::test_a_page_outside_the_pool_is_never_read[shim-next]"
    done = sanitized_pytest("unguarded", test)
    assert done.returncode != 0
    assert re.search(r"heap-buffer-overflow.*\nREAD of size 16", done.stdout), done.stdout
