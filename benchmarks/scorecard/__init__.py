"""How often unrace is right on kernels from installed packages. See docs/scorecard.md."""
