"""The instruction sets: text in, decoded operations out. Nothing else reads an opcode."""
