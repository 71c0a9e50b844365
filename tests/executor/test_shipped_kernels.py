"""Each operation of `unrace.kernels`, executed on the CPU and held to its reference."""
