"""Hears of every launch on a real GPU, whatever library makes it."""
