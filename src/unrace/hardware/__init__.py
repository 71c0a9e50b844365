"""What the hardware does, one unit a file. The checker and the executor share these rules."""
