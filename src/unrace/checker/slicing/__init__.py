"""Finds the part of a kernel that decides its addresses and synchronisation."""
