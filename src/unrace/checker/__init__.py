"""Runs the part of a kernel that decides its synchronisation, and turns what it does into findings."""
