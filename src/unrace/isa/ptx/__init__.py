"""PTX text to syntax tree, with a line table and a control-flow graph."""
