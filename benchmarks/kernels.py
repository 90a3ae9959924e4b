"""Each public kernel's GB/s, on Llama-3-8B's heads, after checking its result."""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.measure import hardware, print_table, seconds
from kvext import ops

N_HEADS, N_KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16


def timed(work: Callable[[], object], flush: torch.Tensor) -> float:
    """The median seconds, with the caches emptied before each run."""

    def once() -> float:
        flush.zero_()
        if flush.is_cpu:
            return seconds(work)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return statistics.median(once() for _ in range(9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--pages", type=int, default=256, help="in each row")
    options = parser.parse_args()
    torch.set_default_device(options.device)

    n_pages = options.rows * options.pages
    table = torch.randperm(n_pages, dtype=torch.int32).view(options.rows, -1)
    slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, dtype=torch.int32)).flatten()
    lengths = torch.full((options.rows,), options.pages * PAGE_SIZE, dtype=torch.int32)
    pages = torch.zeros(2, n_pages, N_KV_HEADS, PAGE_SIZE, HEAD_DIM, dtype=torch.float16)
    new = torch.randn(2, len(slots), N_KV_HEADS, HEAD_DIM, dtype=torch.float16)
    q = torch.randn(options.rows, N_HEADS, HEAD_DIM, dtype=torch.float16)
    shifted = slots.roll(1)

    def stored(at: torch.Tensor) -> torch.Tensor:
        return pages[:, at // PAGE_SIZE, :, at % PAGE_SIZE].transpose(0, 1)

    # The bytes that each must read and write, and the call.
    kernels: dict[str, tuple[int, Callable[[], object]]] = {
        "append": (2 * new.nbytes, lambda: ops.append(*pages, *new, slots)),
        "decode attention": (new.nbytes, lambda: ops.decode_attention(q, *pages, table, lengths)),
        "compact, a permutation": (2 * new.nbytes, lambda: ops.compact(*pages, slots, shifted)),
        "torch's copy": (2 * new.nbytes, lambda: pages.view_as(new).copy_(new)),
    }
    _, attended, _ = (call() for _, call in list(kernels.values())[:3])
    k, v = new[:, : lengths[0]].transpose(1, 2).double()
    expected = scaled_dot_product_attention(q[0].view(N_KV_HEADS, -1, HEAD_DIM).double(), k, v)
    torch.testing.assert_close(attended[0], expected.flatten(0, 1).half())
    torch.testing.assert_close(stored(shifted), new, rtol=0, atol=0)

    flush, rows = torch.empty(256 << 20, dtype=torch.uint8), []
    for name, (n_bytes, call) in kernels.items():
        time = timed(call, flush)
        rows.append([name, f"{time * 1e6:.0f}", f"{n_bytes / time / 1e9:.1f}"])
    print(f"{new.nbytes >> 20} MiB of float16 K/V on {hardware(options.device)}")
    print_table(["kernel", "µs", "GB/s"], rows)


if __name__ == "__main__":
    main()
