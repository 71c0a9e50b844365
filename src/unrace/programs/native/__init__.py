"""Runs a compiled CUDA program with no GPU: a preloaded library hands its CUDA calls to this process."""
