"""The GPU tests that the pretend device cannot run. They alone skip on a machine with no GPU."""

NEED_A_REAL_GPU = {
    "test_torch_ops_pass_opcheck": "it makes fake CUDA tensors, which need a CUDA build of torch",
    "test_torch_ops_compile_into_one_graph": "the compiler would trace the pretence itself",
}
