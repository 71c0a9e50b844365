"""The rules for NVIDIA's machine code."""
