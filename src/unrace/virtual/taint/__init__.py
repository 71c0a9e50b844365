"""Follows values that were never computed."""
