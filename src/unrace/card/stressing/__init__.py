"""Repeats work and compares its bits."""
