"""Triton and Gluon calls, compiled for any target and made launches."""
