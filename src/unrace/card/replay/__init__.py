"""Runs one launch again and again, in a child process."""
