"""Applying a user's edits of the label image to the stored nuclei."""
