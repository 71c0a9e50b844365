"""The faults that production kernels have and rely on, which are therefore not errors."""
