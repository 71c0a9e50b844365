"""Forces a reported race to happen."""
