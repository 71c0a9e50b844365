"""Threads in arrays: a wave of CTAs, the strands into which it diverges, and their registers."""
