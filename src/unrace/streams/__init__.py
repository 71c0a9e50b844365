"""Races between launches.

In the program's process, `Timeline` orders work as CUDA does and finds the pairs of operations that share an
allocation with nothing between them. In the checker's, `judge` compares the bytes that each pair touches.
"""
