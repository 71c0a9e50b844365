"""Memory through which threads signal: atomics, and release and acquire accesses."""
