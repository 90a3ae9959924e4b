"""The CUDA kernels are clean under the sanitizers, and would not be with a fault in them."""

import ctypes
import faulthandler
import multiprocessing
import re

import pytest
import torch

from kvext import ops
from tests.conftest import use_build
from tests.ops import (
    test_attention,
    test_choose,
    test_compact,
    test_cuda_experts,
    test_cuda_linear,
    test_fusion,
    test_tensor_cores,
)
from tests.ops.pages import Rows
from tests.pretend import device as pretend
from tests.sanitizers import ROOT
from tests.shim import build
from tests.shim.build import plant, sanitized_pytest

KERNELS = ROOT / "csrc" / "cuda"
BARRIER = "__syncthreads();"
# A header's barriers are removed from a kernel that includes it.
USER_OF = {"linear.cuh": "linear_plain.cu", "norm.cuh": "norm.cu"}
BARRIERS = [
    (path.name, index)
    for path in sorted(KERNELS.glob("*.cu*"))
    for index in range(path.read_text().count(BARRIER))
]
CHECK_OF = {
    "attention": test_attention.test_small_attention_of_many_rows,
    "attention_plain": test_attention.test_splits_of_several_chunks,
    "attention_mma": test_tensor_cores.test_small_attention_on_tensor_cores,
    "choose": test_choose.test_small_choices_by_several_warps,
    "compact": lambda device: test_compact.check_compact(
        device, torch.float16, 24, *test_compact.MOVES["reversal"]
    ),
    "launches": test_fusion.test_small_fused_step,
    "linear": test_cuda_experts.test_small_sort_by_several_warps,
    "linear_mma": test_cuda_linear.test_small_products_of_each_shape_of_block,
    "linear_plain": test_fusion.test_small_fused_step,
    "norm": lambda device: (
        test_fusion.test_small_norm_joins_the_conversion_of_the_next_products_inputs(
            device, "dense"
        )
    ),
}


@pytest.mark.slow
def test_the_kernels_are_clean_under_the_sanitizers():
    done = sanitized_pytest("sanitized", "tests/ops", "-m", "gpu and not large")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def passes_in_a_child(check, device):
    """Run the check in a process of its own, because a race on an index can crash it."""

    def run():
        faulthandler.disable()
        torch.set_num_threads(1)  # The parent's threads do not survive the fork.
        check(device)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    return child.exitcode == 0


def assert_caught(variant, name, source, monkeypatch):
    """`source` is a faulty version of the file of that name."""
    if user := USER_OF.get(name):
        # Unless they are static, the linker may take another file's sound copy of these functions.
        header = source.replace("#pragma once", "").replace("__device__ inline", "static inline")
        name, source = user, (KERNELS / user).read_text().replace(f'#include "cuda/{name}"', header)
    kernel = name.removesuffix(".cu")
    check = CHECK_OF[kernel]
    plant(variant, kernel, source)
    with pretend.plugged_in(), pytest.MonkeyPatch.context() as patch:
        device = use_build("cuda", monkeypatch)
        assert passes_in_a_child(check, device)
        pretend.use_module(build.module(variant), patch)
        assert not passes_in_a_child(check, device)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "index"), BARRIERS)
def test_the_shim_catches_each_missing_barrier(name, index, monkeypatch):
    parts = (KERNELS / name).read_text().split(BARRIER)
    source = BARRIER.join(parts[: index + 1]) + "{}" + BARRIER.join(parts[index + 1 :])
    assert_caught(f"no_barrier_{name.replace('.', '_')}_{index}", name, source, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "name", "right", "wrong"),
    [
        ("early_read", "attention_mma.cu", "copies<kStages - 2>", "copies<kStages - 1>"),
        ("early_weights", "linear_mma.cu", "if (depth <= 3) wait_for_copies<1>();", ""),
        ("no_edges", "launches.cu", "before ? 1 : 0", "0"),
    ],
)
def test_the_shim_catches_work_that_is_not_waited_for(variant, name, right, wrong, monkeypatch):
    assert_caught(variant, name, (KERNELS / name).read_text().replace(right, wrong), monkeypatch)


@pytest.mark.slow
def test_the_shim_catches_a_read_outside_the_pool():
    header = (KERNELS / "attention.cuh").read_text().replace("#pragma once", "")
    unguarded = header.replace("a.pool.has_page(page)", "page >= 0")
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


def counted(name):
    """Return one of the shim's running totals."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(build.module("plain").__file__), name).value


@pytest.mark.parametrize("kind", ["dense", "int4"])
@pytest.mark.parametrize("n_experts", [0, 4])
@pytest.mark.parametrize("n_tokens", [8, 64])
def test_up_to_64_tokens_read_each_weight_once(kind, n_experts, n_tokens, monkeypatch):
    with pretend.plugged_in():
        use_build("cuda", monkeypatch)
        backend, matrix, _, _ = test_cuda_linear.new_matrix(kind, torch.bfloat16, 512, 256)
        x, before = torch.randn(n_tokens, 256).to("cuda", torch.bfloat16), counted("shim_copied")
        if n_experts:  # Every token has the first expert, and none has the last.
            chosen = torch.tensor([[0, 1 + token % 2] for token in range(n_tokens)]).int().cuda()
            out = x.new_empty(2 * n_tokens, 128)
            backend.multiply_experts(backend.queue(), out, x, matrix, chosen, n_experts)
        else:
            backend.multiply(backend.queue(), out := x.new_empty(n_tokens, 512), x, matrix)
    # Each panel has its own copy of a few tokens, and each four panels share one of many.
    x_bytes = out.numel() // (32 if n_tokens == 8 else 128) * x[0].nbytes
    weight_bytes = matrix.weights.nbytes * (3 / 4 if n_experts else 1)
    assert counted("shim_copied") - before == weight_bytes + x_bytes


def test_a_wider_table_adds_no_blocks_to_attention(monkeypatch):
    with pretend.plugged_in():
        rows = Rows([20] * 16, 1, 64, torch.float16, use_build("cuda", monkeypatch))
        q, n_blocks = test_attention.queries(rows, 4), []
        for n_more in 0, 2048:
            table, before = torch.nn.functional.pad(rows.table, (0, n_more)), counted("shim_blocks")
            ops.decode_attention(q, *rows.arguments[:2], table, rows.lengths)
            n_blocks.append(counted("shim_blocks") - before)
    assert n_blocks[0] == n_blocks[1] > 0
