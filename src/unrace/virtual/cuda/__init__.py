"""Stands in for `libcuda.so.1` and `libcudart`, at their documented calls, as two faces of the absent GPU."""
