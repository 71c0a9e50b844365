"""A launch as CUDA's C interfaces describe it: its shape, its parameters' bytes, tensor maps and code."""
