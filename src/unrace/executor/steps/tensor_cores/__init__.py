"""Tensor-core operations. Products go through BLAS, in float32 or, for integers and f64, in float64."""
