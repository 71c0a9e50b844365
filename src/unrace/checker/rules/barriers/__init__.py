"""Everything that makes threads wait for one another."""
