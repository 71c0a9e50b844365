"""Loads, stores, atomics and fences, and the memories that they act on."""
