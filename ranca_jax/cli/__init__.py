"""The `ranca` command-line interface."""
