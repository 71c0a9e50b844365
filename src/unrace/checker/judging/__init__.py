"""Turns faults into findings: a code, two source lines and words."""
