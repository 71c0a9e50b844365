"""Measurements of `confirm`, `fix` and the capture of launches. All but `repairs` need an sm_90 GPU."""
