"""AMDGCN for gfx942 and gfx950."""
