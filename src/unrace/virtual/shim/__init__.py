"""Lets a program written for `device="cuda"` run on CPU torch. Importing any module here imports torch."""
