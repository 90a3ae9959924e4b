"""Matrix products of many tokens, through cuBLAS. Sums are float32 whatever torch's settings."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from kvext.ops.overrides import overriding

T = TypeVar("T")

# From version 2.8, torch can give the float32 sums of a 16-bit product without rounding them.
GIVES_FLOAT32 = "dtype" in torch.ops.aten.mm.overloads()

# For each dtype, the settings that let cuBLAS round more: (name, lossy value, exact value).
# Torch 2.9 renamed the one for TF32, and raises if a program that set the new name reads the old.
_LOSSY_SETTINGS: dict[torch.dtype, list[tuple[str, object, object]]] = {
    torch.float32: [
        ("fp32_precision", "tf32", "ieee")
        if hasattr(torch.backends, "fp32_precision")
        else ("allow_tf32", True, False)
    ],
    torch.bfloat16: [("allow_bf16_reduced_precision_reduction", True, False)],
    torch.float16: [
        ("allow_fp16_reduced_precision_reduction", True, False),
        ("allow_fp16_accumulation", True, False),
    ],
}
# The settings apply to the whole process, so only one thread may change them at a time.
_settings_lock = threading.RLock()


def with_float32_sums(dtype: torch.dtype, work: Callable[[], T]) -> T:
    """Call `work` while cuBLAS sums products of that type in full float32."""
    settings = torch.backends.cuda.matmul
    changed: dict[str, object] = {}  # the caller's values

    def change() -> None:
        for name, lossy, exact in _LOSSY_SETTINGS[dtype]:
            if getattr(settings, name, exact) == lossy:
                changed[name] = lossy
                setattr(settings, name, exact)

    def restore() -> None:
        for name, value in changed.items():
            if name == "fp32_precision":
                # If the value was inherited from torch.backends, it must keep following that.
                settings.fp32_precision = "none"
            if getattr(settings, name) != value:
                setattr(settings, name, value)

    with _settings_lock:
        return overriding(change, restore, work)


def multiply(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, adds: bool) -> None:
    """Set out [n, n_outputs] to x [n, n_inputs] @ weight.T + bias, or add that to it.

    `out` and `x` are each float32 or of the weight's type.
    """
    product = _multiply_in_one_type if out.dtype == weight.dtype else _multiply_into_float32
    with_float32_sums(weight.dtype, lambda: product(out, x, weight, bias, adds))


def _multiply_in_one_type(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, adds: bool
) -> None:
    bias = None if bias is None else bias.to(x.dtype)
    if adds:
        out += torch.nn.functional.linear(x, weight, bias)
    elif not out.is_contiguous():
        out.copy_(torch.nn.functional.linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _multiply_into_float32(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, adds: bool
) -> None:
    units = None
    if x.dtype != weight.dtype:
        # Scale each token's largest value to 2^15, so that float16 can hold it whatever its size.
        largest = torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True)
        units = largest.clamp_(min=1e-30).mul_(2.0**-15)
        x = torch.div(x, units, out=torch.empty_like(x, dtype=weight.dtype))
    product = torch.mm(x, weight.T, out_dtype=torch.float32)
    if units is None and adds:
        out.add_(product)
    elif units is None:
        out.copy_(product)
    elif adds:
        out.addcmul_(product, units)
    else:
        torch.mul(product, units, out=out)
    if bias is not None:
        out += bias
