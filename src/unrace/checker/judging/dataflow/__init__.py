"""Follows the data itself, which the slice leaves out. It runs only when a fault turns on a value."""
