"""Runs a slice: threads in groups that split at a branch, block, and merge again."""
