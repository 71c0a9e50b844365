"""Runs a user's program and checks what it launches."""
