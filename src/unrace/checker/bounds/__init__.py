"""Bounds on values that depend on unknown data, so that an address made from one can still be checked."""
