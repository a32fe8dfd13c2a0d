"""Prediction of maps from arrays in (z, y, x) order: preprocessing, tiling and the cascade."""
