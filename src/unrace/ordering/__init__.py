"""Happens-before over a trace of events. Knows no PTX."""
