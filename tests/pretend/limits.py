"""The GPU tests that the pretend device cannot run. They alone skip on a machine with no GPU."""

_MAKES_FAKES = "it makes fake CUDA tensors, which need a CUDA build of torch"
_COMPILES = "the compiler would trace the pretence itself"

NEED_A_REAL_GPU = {
    "test_torch_ops_pass_opcheck": _MAKES_FAKES,
    "test_torch_ops_pass_opcheck_with_every_keyword": _MAKES_FAKES,
    "test_torch_ops_compile_into_one_graph": _COMPILES,
    "test_torch_ops_on_int8_pages_compile_into_one_graph": _COMPILES,
}
