"""What the hardware does, one unit a file. Nothing here reads instructions."""
