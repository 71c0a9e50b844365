"""Everything that yields a Launch with no program running: files, nvcc, saved launches and Triton."""
