"""The calls that are answered, by subject."""
