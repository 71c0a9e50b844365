"""The steps that could remove a finding."""
