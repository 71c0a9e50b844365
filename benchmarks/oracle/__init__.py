"""unrace against the exhaustive oracle of `tests/oracle`."""
