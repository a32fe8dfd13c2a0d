"""Overlapping tiles as one lazy image, a mosaic. `assembly.assemble_mosaics` is the entry point."""
