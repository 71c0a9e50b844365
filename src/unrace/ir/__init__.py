"""A kernel as decoded operations, whatever its instruction set: control flow, def-use and lane functions."""
