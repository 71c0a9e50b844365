"""The tuned path: CUDA C++ for sm_90, compiled when first used."""
