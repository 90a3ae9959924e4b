"""Microbenchmarks of the kernels and of a whole step, beside their peers, on either device."""
