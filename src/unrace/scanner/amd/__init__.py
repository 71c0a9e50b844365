"""The rules for gfx942 and gfx950."""
