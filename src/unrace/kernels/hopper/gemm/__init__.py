"""The GEMMs: which plan a shape gets, and the calls that carry it out."""
