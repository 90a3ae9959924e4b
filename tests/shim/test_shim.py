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
TEST_OF = {
    "attention": "tests/ops/test_attention.py::test_small_attention_over_two_splits",
    "norm": "tests/ops/test_decoder_kernels.py::test_norm_works_in_place_on_each_head",
}


def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized_pytest("sanitized", "tests/ops", "-k", "shim", "-m", "not large")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.parametrize(("kernel", "index"), BARRIERS)
def test_the_shim_catches_each_missing_barrier(kernel, index):
    parts = (KERNELS / f"{kernel}.cu").read_text().split(BARRIER)
    variant = f"no_barrier_{kernel}_{index}"
    plant(variant, kernel, BARRIER.join(parts[: index + 1]) + BARRIER.join(parts[index + 1 :]))
    done = sanitized_pytest(variant, f"{TEST_OF[kernel]}[shim]")
    assert done.returncode != 0
    assert "Tensor-likes are not close" in done.stdout, done.stdout


def test_the_shim_catches_a_read_outside_the_pool():
    source = (KERNELS / "attention.cu").read_text()
    assert source.count("pool.has_page(page) ? page : -1") == 1
    plant("unguarded_page", "attention", source.replace("pool.has_page(page) ? page : -1", "page"))
    test = "tests/ops/test_attention.py::test_a_page_outside_the_pool_is_never_read[shim-next]"
    done = sanitized_pytest("unguarded_page", test)
    assert done.returncode != 0
    assert re.search(r"heap-buffer-overflow.*\nREAD of size 16", done.stdout), done.stdout
