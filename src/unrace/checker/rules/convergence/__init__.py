"""Instructions that the lanes of a warp, or the warps of a warpgroup, must run together."""
