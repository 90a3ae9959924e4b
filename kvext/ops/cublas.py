"""Matrix products of many tokens, through cuBLAS. Sums are float32 whatever torch's settings."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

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


def _restore(name: str, value: object) -> None:
    settings = torch.backends.cuda.matmul
    if name == "fp32_precision":
        # The value may have been inherited from torch.backends, and must then keep following it.
        settings.fp32_precision = "none"
    if getattr(settings, name) != value:
        setattr(settings, name, value)


@contextlib.contextmanager
def float32_sums(dtype: torch.dtype) -> Iterator[None]:
    """Return a context in which cuBLAS sums products of that type in full float32."""
    settings = torch.backends.cuda.matmul
    with _settings_lock, contextlib.ExitStack() as restore:
        for name, lossy, exact in _LOSSY_SETTINGS[dtype]:
            if getattr(settings, name, exact) == lossy:
                restore.callback(_restore, name, lossy)
                setattr(settings, name, exact)
        yield


def multiply(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, adds: bool) -> None:
    """Set out [n, n_outputs] to x [n, n_inputs] @ weight.T + bias, or add that to it.

    `out` and `x` are each float32 or of the weight's type.
    """
    with float32_sums(weight.dtype):
        if out.dtype != weight.dtype:
            return _multiply_into_float32(out, x, weight, bias, adds)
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
