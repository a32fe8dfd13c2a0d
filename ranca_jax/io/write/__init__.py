"""Writers of the per-image output files, one module for each file format."""
