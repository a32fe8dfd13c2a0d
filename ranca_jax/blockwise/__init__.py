"""Block-wise processing of any image: one block for a small field, 100,000 for a brain."""
