"""Times the kernels beside their peers: `python -m benchmarks.kernels`."""
