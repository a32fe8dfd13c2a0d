"""Estimation of an image's nucleus diameter and depth."""
