"""The absent GPU, as a Python program sees it."""
