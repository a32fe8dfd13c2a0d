"""Sample `Tissue` parameters for training, from ranges far wider than those of real tissue."""

from dataclasses import replace
from typing import Any

import numpy as np

from ranca_jax.simulate.randomness import bernoulli, log_uniform
from ranca_jax.simulate.tissue import Tissue

TissueFields = dict[str, Any]

_DENSE_SECTION_PROBABILITY = 0.5
# Nuclei below this diameter are rendered as barely resolved spots, with this probability.
_MAX_SPOT_DIAMETER_PX = 10
_SPOT_PROBABILITY = 0.2


def _sample_or_zero(rng: np.random.Generator, probability: float, low: float, high: float) -> float:
    """Return a log-uniform sample between `low` and `high` with `probability`, and otherwise 0."""
    return log_uniform(rng, low, high) if bernoulli(rng, probability) else 0.0


def _sample_placement(rng: np.random.Generator, is_2d: bool) -> TissueFields:
    max_fill = 0.85 if is_2d else 0.6
    fill = max_fill * rng.choice([0.02, 0.1, 0.3, 0.6, 0.95], p=[0.1, 0.2, 0.25, 0.25, 0.2])
    fields: TissueFields = {
        "fill": fill * rng.uniform(0.7, 1.1),
        "spacing": rng.uniform(0.75 if is_2d else 0.85, 1.03),
        "patchiness": rng.choice([0, 0.6, 1]),
        "alignment": rng.choice([0, 0.7, 0.95]),
        "long_share": rng.choice([0.0, 0.04, 0.15, 0.7], p=[0.3, 0.4, 0.22, 0.08]),
    }
    if bernoulli(rng, 0.55 if is_2d else 0.35):
        is_columnar = bernoulli(rng, 0.75 if is_2d else 0.5)
        fields |= {
            "fill": fields["fill"] * 0.6,
            "layer_width": log_uniform(rng, 0.7, 4.5),
            "layer_fill": max_fill * rng.uniform(0.85, 1.35),
            "layer_size": rng.uniform(0.95, 1.35) if is_columnar else rng.uniform(0.55, 1.2),
            "layer_ovality": rng.uniform(1.4, 4 if is_2d else 2.6) if is_columnar else 1,
            "layer_curve": log_uniform(rng, 1.8, 6),
        }
    return fields


def _sample_shapes(rng: np.random.Generator, is_2d: bool) -> TissueFields:
    return {
        "size_spread": rng.uniform(0.06, 0.26),
        "giant_share": _sample_or_zero(rng, 0.1, 0.005, 0.06),
        "cap_share": _sample_or_zero(rng, 0.6 * is_2d, 0.1, 0.5),
        "elongation": rng.uniform(0.05, 0.3),
        "irregularity": rng.uniform(0, 1),
        "lobed_share": _sample_or_zero(rng, 0.3, 0.02, 0.25),
        "mitotic_share": _sample_or_zero(rng, 0.35, 0.01, 0.1),
    }


def _sample_stain(rng: np.random.Generator, is_2d: bool, diameter_px: float) -> TissueFields:
    min_grain = max(0.45 / diameter_px, 0.012)
    has_overlaps = bernoulli(rng, 0.5 if is_2d else 0)
    return {
        "brightness": 1.0,
        "brightness_spread": rng.choice(
            [0.08, 0.16, 0.28, 0.45, 0.8], p=[0.15, 0.3, 0.3, 0.2, 0.05]
        ),
        "faint_share": _sample_or_zero(rng, 0.45, 0.03, 0.2),
        "texture": log_uniform(rng, 0.03, 0.4),
        "grain": log_uniform(rng, min_grain, max(0.1, 1.5 * min_grain)),
        "clouds": log_uniform(rng, 0.03, 0.3),
        "cloud_size": log_uniform(rng, 0.08, 0.35),
        "envelope_depth": log_uniform(rng, 0.1, 0.45),
        "threads": _sample_or_zero(rng, 0.07, 0.3, 0.9),
        "rim": rng.uniform(-0.9, 0.5),
        "envelope": _sample_or_zero(rng, 0.4, 0.1, 1.1),
        "chromocentres": _sample_or_zero(rng, 0.5, 2, 22) * (1 if is_2d else 1.6),
        "chromocentre_gain": 1 + log_uniform(rng, 0.3, 3 if bernoulli(rng, 0.8) else 9),
        "chromocentre_size": log_uniform(rng, 0.07, 0.19),
        "nucleoli": _sample_or_zero(rng, 0.35, 0.5, 3),
        "seam": rng.uniform(0.35, 1.4),
        "overlap": rng.uniform(0.1, 0.8) if has_overlaps else rng.uniform(0, 0.15),
        "occlusion": rng.random() if has_overlaps else 0,
    }


def _sample_microscope(
    rng: np.random.Generator, is_2d: bool, diameter_px: float, depth_planes: float
) -> TissueFields:
    is_blurred = bernoulli(rng, 0.2 if is_2d else 0.55)
    blur_diameters = rng.uniform(0.08, 0.17) if is_blurred else log_uniform(rng, 0.012, 0.08)
    return {
        "blur_px": max(blur_diameters * diameter_px, 0.4),
        "blur_planes": depth_planes * rng.uniform(0.07, 0.42 if is_blurred else 0.28),
        "defocus": _sample_or_zero(rng, 0.6, 0.1, 0.6 if is_2d else 1.8),
        "haze": _sample_or_zero(rng, 0.7, 0.08, 1.3),
    }


def _sample_dense_section(
    rng: np.random.Generator, diameter_px: float, fields: TissueFields
) -> TissueFields:
    """Imitate sections of epithelium and stroma, which independent sampling rarely produces."""
    is_columnar = bernoulli(rng, 0.75)
    is_thick = bernoulli(rng, 0.55)
    blur_diameters = rng.uniform(0.05, 0.1) if is_thick else rng.uniform(0.02, 0.05)
    return {
        "fill": rng.uniform(0.15, 0.75),
        "spacing": rng.uniform(0.8, 1),
        "patchiness": rng.uniform(0, 0.8),
        "long_share": rng.uniform(0, 0.15),
        "layer_width": log_uniform(rng, 1.3, 6),
        "layer_fill": rng.uniform(0.85, 1.25),
        "layer_size": rng.uniform(1, 1.3) if is_columnar else rng.uniform(0.8, 1.1),
        "layer_ovality": rng.uniform(1.6, 3.8) if is_columnar else 1,
        "layer_curve": log_uniform(rng, 2.5, 7),
        "size_spread": rng.uniform(0.08, 0.2),
        "giant_share": 0,
        "cap_share": rng.uniform(0.05, 0.35),
        "irregularity": rng.uniform(0.1, 0.7),
        "brightness_spread": log_uniform(rng, 0.07, 0.3),
        "texture": log_uniform(rng, 0.05, 0.3),
        "clouds": log_uniform(rng, 0.06, 0.3),
        "cloud_size": log_uniform(rng, 0.08, 0.25),
        "threads": 0,
        "rim": rng.uniform(-0.6, 0.35),
        "envelope": rng.uniform(0, 0.8) * bernoulli(rng, 0.7),
        "chromocentres": _sample_or_zero(rng, 0.65, 3, 22),
        "chromocentre_gain": 1 + log_uniform(rng, 0.25, 2.5),
        "chromocentre_size": log_uniform(rng, 0.07, 0.14),
        "nucleoli": 0.3 * fields["nucleoli"],
        "seam": rng.uniform(0.4, 1.6),
        "overlap": rng.uniform(0, 0.6) ** 2,
        "occlusion": rng.random(),
        "blur_px": max(blur_diameters * diameter_px, 0.45),
        "defocus": rng.uniform(0.1, 0.5) if is_thick else rng.uniform(0, 0.2),
        "haze": rng.uniform(0.2, 1.3) if is_thick else rng.uniform(0, 0.2),
    }


def _sample_unresolved_spots(
    rng: np.random.Generator, diameter_px: float, depth_planes: float
) -> TissueFields:
    """Imitate sparse cells in whole-brain scans: spots shaped by the point spread function."""
    return {
        "fill": log_uniform(rng, 0.004, 0.1),
        "layer_width": 0,
        "long_share": 0,
        "blur_px": rng.uniform(0.16, 0.28) * diameter_px,
        "blur_planes": rng.uniform(0.25, 0.55) * depth_planes,
        "haze": rng.uniform(0, 0.4),
    }


def sample_tissue(
    rng: np.random.Generator, diameter_px: float, nucleus_depth_planes: float | None = None
) -> Tissue:
    """Sample a tissue, ranging from blurred cleared tissue to sharp, textured cell culture.

    Args:
        rng: The random generator.
        diameter_px: The diameter of a typical nucleus.
        nucleus_depth_planes: The number of planes that it spans, or None for a 2D image.

    Returns:
        A tissue whose `brightness` is 1.
    """
    is_2d = nucleus_depth_planes is None
    depth_planes = nucleus_depth_planes or 1.0
    fields = _sample_placement(rng, is_2d)
    fields |= _sample_shapes(rng, is_2d)
    fields |= _sample_stain(rng, is_2d, diameter_px)
    fields |= _sample_microscope(rng, is_2d, diameter_px, depth_planes)
    if is_2d and bernoulli(rng, _DENSE_SECTION_PROBABILITY):
        fields |= _sample_dense_section(rng, diameter_px, fields)
    elif diameter_px < _MAX_SPOT_DIAMETER_PX and bernoulli(rng, _SPOT_PROBABILITY):
        fields |= _sample_unresolved_spots(rng, diameter_px, depth_planes)
    return Tissue(
        diameter_px, depth_planes, **{name: float(value) for name, value in fields.items()}
    )


def sample_ambiguous_chromatin(rng: np.random.Generator, tissue: Tissue) -> Tissue:
    """Return a copy of `tissue` whose chromatin spots or threads can be mistaken for nuclei."""
    spotted = {
        "chromocentres": rng.uniform(4, 25),
        "chromocentre_gain": log_uniform(rng, 2, 12),
        "chromocentre_size": rng.uniform(0.07, 0.19),
    }
    grain = max(log_uniform(rng, 0.012, 0.06), 0.45 / tissue.diameter_px)
    variants: list[TissueFields] = [
        spotted,
        spotted,
        {"threads": rng.uniform(0.4, 0.95), "grain": grain},
        {"mitotic_share": 0.8, "grain": grain, "giant_share": 0, "fill": rng.uniform(0.1, 0.4)},
    ]
    common_fields = {
        "blur_px": max(tissue.diameter_px * log_uniform(rng, 0.006, 0.05), 0.4),
        "fill": rng.uniform(0.15, 0.65),
        "patchiness": 0,
        "layer_width": 0,
    }
    return replace(tissue, **common_fields | variants[rng.integers(len(variants))])
