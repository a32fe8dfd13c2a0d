"""The result directory: its records, each image's state, and the guard on edited files."""
