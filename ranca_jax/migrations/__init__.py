"""Conversion of data stored by older releases to the current formats, once, on load.

The functions take and return plain dicts and arrays, and import no other subpackage. Their
constants describe stored formats, so they must not follow later changes to the rest of the package.
"""
