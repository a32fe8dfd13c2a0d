"""Group comparison and stereology."""
