"""Rules on machine code that need no launch: registers in flight, and wait states."""
