"""The bytes that accesses touch, and whether they overlap. Knows no instruction."""
