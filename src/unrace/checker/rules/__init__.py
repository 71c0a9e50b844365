"""How each family of instructions is lowered. `table` says which rule takes which opcode."""
