"""Measurements from labels: per nucleus, per region, and accuracy against ground truth."""
