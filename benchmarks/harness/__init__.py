"""What the benchmarks share: timing, workloads, servers and worker processes."""
