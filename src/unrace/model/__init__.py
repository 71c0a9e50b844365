"""The data that every other package shares: launches, results, finding codes, errors and cards."""
