"""Conversion of predicted maps to instance labels."""
