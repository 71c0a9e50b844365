"""Experiments on a Hopper GPU, and the model held to their answers. See docs/scorecard.md."""
