"""File input and output: image readers, table readers and output writers."""
