"""The real GPU: its driver, watching launches, replaying them, stress and confirm."""
