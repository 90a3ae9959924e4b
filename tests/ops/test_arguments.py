import inspect

import pytest
import torch

from kvext import ops
from tests.ops.pages import Rows, ints


def good(device):
    def new(*shape):
        return torch.ones(*shape, device=device)

    return {
        "k_pages": new(3, 2, 4, 16) * 0,
        "v_pages": new(3, 2, 4, 16) * 0,
        "k": new(2, 2, 16),
        "v": new(2, 2, 16),
        "q": new(2, 4, 16),
        "slots": ints([0, 1], device),
        "src_slots": ints([0, 1], device),
        "dst_slots": ints([2, 3], device),
        "page_table": ints([[0, 1], [2, 1]], device),
        "kv_lens": ints([3, 3], device),
        "kv_starts": ints([0, 0], device),
    }


def call(op, arguments):
    return op(**{k: v for k, v in arguments.items() if k in inspect.signature(op).parameters})


FAULTS = {
    "rank": (lambda t: t[None, None], ValueError, "has shape"),
    "type": (
        lambda t: t.double() if t.is_floating_point() else t.short(),
        TypeError,
        "must be torch",
    ),
    "stride": (lambda t: t.repeat_interleave(2, -1)[..., ::2], ValueError, "has strides"),
    "device": (lambda t: t.to("meta"), ValueError, "on meta"),
    "list": (lambda t: t.tolist(), TypeError, "must be a torch.Tensor, not list"),
}


@pytest.mark.parametrize("op", [ops.append, ops.compact, ops.decode_attention])
@pytest.mark.parametrize("fault", FAULTS)
def test_every_argument_is_checked(each_device, op, fault):
    spoil, error, message = FAULTS[fault]
    arguments = good(each_device)
    for name in arguments.keys() & inspect.signature(op).parameters.keys():
        with pytest.raises(error, match=f"({name}|the pages) .*{message}"):
            call(op, arguments | {name: spoil(arguments[name])})
    assert not arguments["k_pages"].any()
    call(op, arguments)


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        (ops.append, "v_pages", lambda t: t[:2], r"v_pages has shape \[2, 2, 4, 16\]"),
        (ops.append, "v_pages", lambda t: t[:1].expand(3, -1, -1, -1), "expanded"),
        (ops.append, "k", lambda t: t[:, :1], r"\[n_tokens, n_kv_heads, head_dim\] = \[any, 2, 16"),
        (ops.append, "k", lambda t: t.half(), "k must be torch.float32, not torch.float16"),
        (ops.append, "k", lambda t: t.requires_grad_(), "k requires grad"),
        (ops.append, "slots", lambda t: t[:1], r"slots has shape \[1\]"),
        (ops.compact, "dst_slots", lambda t: t[:1], r"dst_slots has shape \[1\]"),
        (ops.decode_attention, "q", lambda t: t[:, :3], "q has 3 heads"),
        (ops.decode_attention, "q", lambda t: t[..., :8], "q has shape"),
        (ops.decode_attention, "page_table", lambda t: t[:1], "page_table has shape"),
        (ops.decode_attention, "kv_lens", lambda t: t[:1], "kv_lens has shape"),
        (ops.decode_attention, "window", lambda _: 0, "window is 0"),
        (ops.decode_attention, "scale", lambda _: float("nan"), "scale is nan"),
    ],
)
def test_arguments_must_agree(each_device, op, name, spoil, message):
    arguments = good(each_device)
    with pytest.raises((ValueError, TypeError), match=message):
        call(op, arguments | {name: spoil(arguments.get(name))})


@pytest.mark.parametrize("head_dim", [0, 12, 520])
def test_head_sizes_outside_the_limit_are_refused(head_dim):
    pages = torch.zeros(1, 1, 4, head_dim)
    with pytest.raises(ValueError, match=f"head_dim {head_dim}, but .* multiple of 8"):
        ops.compact(pages, pages, ints([0]), ints([1]))


def test_cuda_refuses_heads_off_a_16_byte_boundary(build, device):
    arguments = good(device) | {"k": torch.ones(2, 2, 17, device=device)[..., 1:]}
    if build == "cuda":
        with pytest.raises(ValueError, match=r"k has strides .* multiple of 16 bytes"):
            call(ops.append, arguments)
    else:
        call(ops.append, arguments)
        assert arguments["k_pages"].sum() == 64


@pytest.mark.parametrize(("op", "name"), [(ops.append, "slots"), (ops.compact, "dst_slots")])
def test_the_cpu_refuses_to_write_a_slot_twice(op, name):
    with pytest.raises(ValueError, match=f"{name} holds 5 twice"):
        call(op, good("cpu") | {name: ints([5, 5])})


def test_torch_ops_are_the_same_kernels(each_device):
    rows = Rows([20, 5], 2, 16, torch.float32, each_device)
    q, new = torch.randn(2, 4, 16).to(each_device), torch.randn(1, 2, 16).to(each_device)
    pages, slot = rows.arguments[:2], rows.table[0, :1] * 16
    torch.ops.kvext.append(*pages, new, -new, slot)
    torch.ops.kvext.compact(*pages, slot, slot + 1)
    assert torch.equal(rows.v_pages[rows.table[0, 0], :, 1], -new[0])
    expected = ops.decode_attention(q, *rows.arguments, window=19, return_lse=True)
    op = torch.ops.kvext.decode_attention
    assert torch.equal(op(q, *rows.arguments, window=19), expected[0])
    assert torch.equal(op(q, *rows.arguments, window=19, return_lse=True)[1], expected[1])


def test_torch_ops_pass_opcheck(each_device):
    a = good(each_device)
    pages = a["k_pages"], a["v_pages"]
    for op, arguments in [
        (torch.ops.kvext.append, (*pages, a["k"], a["v"], a["slots"])),
        (torch.ops.kvext.compact, (*pages, a["src_slots"], a["dst_slots"])),
        (torch.ops.kvext.decode_attention, (a["q"], *pages, a["page_table"], a["kv_lens"])),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.large
def test_torch_ops_compile_into_one_graph(each_device):
    def step(
        k_pages, v_pages, k, v, q, slots, src_slots, dst_slots, page_table, kv_lens, kv_starts
    ):
        torch.ops.kvext.append(k_pages, v_pages, k * 2, v + 1, slots)
        torch.ops.kvext.compact(k_pages, v_pages, src_slots, dst_slots)
        attend, arguments = (
            torch.ops.kvext.decode_attention,
            (q, k_pages, v_pages, page_table, kv_lens),
        )
        return attend(*arguments) + 1, *attend(
            *arguments, kv_starts=kv_starts, window=2, return_lse=True
        )

    eager, compiled = good(each_device), good(each_device)
    torch.testing.assert_close(torch.compile(step, fullgraph=True)(**compiled), step(**eager))
    torch.testing.assert_close(compiled, eager)
    assert eager["k_pages"].sum() == 4 * 2 * 16 * 2
