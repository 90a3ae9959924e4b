"""The parts of a layer. Each declares its weights and its cache, and runs its own kernels."""
