"""Simulated tissue with ground-truth labels, for training, the demo, tests and benchmarks."""

from ranca_jax.simulate.optics import acquire_image
from ranca_jax.simulate.specimen import render_nuclei, simulate
from ranca_jax.simulate.tissue import CORTEX, CROWDED, CULTURE, Tissue

__all__ = ["CORTEX", "CROWDED", "CULTURE", "Tissue", "acquire_image", "render_nuclei", "simulate"]
