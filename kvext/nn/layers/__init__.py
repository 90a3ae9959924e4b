"""Each kind of layer: what it needs, and the kernels that it runs between its matrices."""
