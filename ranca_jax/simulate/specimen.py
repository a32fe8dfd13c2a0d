"""Compose placement, shapes, chromatin and optics into a simulated image."""

import numpy as np

from ranca_jax.simulate.chromatin import render_stain, sample_stain_parameters
from ranca_jax.simulate.optics import acquire_image
from ranca_jax.simulate.placement import (
    Ellipsoids,
    create_ellipsoids,
    place_nuclei,
    sample_ovalities,
)
from ranca_jax.simulate.shapes import find_nearest_nuclei, sample_shape_parameters
from ranca_jax.simulate.tissue import CORTEX, Tissue

# Factors by which a metaphase plate is compressed along each axis of its nucleus.
_METAPHASE_COMPRESSION = np.array([1, 1.05, 2.2])[:, None]
# The minimum area of a label, as a fraction of the squared diameter.
_MIN_RELATIVE_AREA = 0.07


def _render_ellipsoids(
    rng: np.random.Generator, shape: tuple[int, ...], tissue: Tissue, nuclei: Ellipsoids
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stain and labels of `nuclei`, whose transforms are modified in place."""
    count = len(nuclei.radii)
    is_mitotic = rng.random(count) < tissue.mitotic_share
    shape_parameters = sample_shape_parameters(rng, tissue, is_mitotic)
    stain_parameters = sample_stain_parameters(rng, nuclei, tissue, is_mitotic)
    nuclei.to_unit_ball[is_mitotic & (rng.random(count) < 0.6)] *= _METAPHASE_COMPRESSION
    is_off_centre = rng.random(count) < tissue.cap_share
    section_scales = np.where(is_off_centre, rng.uniform(0.5, 0.95, count), 1)
    nuclei.to_unit_ball[:] /= section_scales[:, None, None]
    stain_parameters["brightness"] *= section_scales ** rng.uniform(0.5, 1.8)
    nearest = find_nearest_nuclei(rng, shape, tissue, nuclei, shape_parameters)
    stain, labels = render_stain(rng, tissue, nuclei, nearest, stain_parameters)
    return np.float32(tissue.brightness) * stain, labels


def render_nuclei(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    tissue: Tissue,
    centres: np.ndarray,
    radii: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Render nuclei at given positions, without optics or noise.

    Args:
        rng: The random generator.
        shape: The (z, y, x) shape of the output.
        tissue: Provides the shape and stain parameters.
        centres: One (z, y, x) row per nucleus, in voxels.
        radii: The radius of each nucleus, in pixels.

    Returns:
        The stain, in camera counts, and the labels, in which `centres[i]` has id `i + 1`.
    """
    ovalities = sample_ovalities(rng, len(radii), tissue)
    directions = rng.normal(size=centres.shape)
    centres_px = centres * tissue.voxel_px
    nuclei = create_ellipsoids(rng, centres_px, radii, ovalities, directions, is_2d=shape[0] == 1)
    return _render_ellipsoids(rng, shape, tissue, nuclei)


def render_tissue(
    rng: np.random.Generator, shape: tuple[int, ...], tissue: Tissue
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stain and labels of randomly placed nuclei in a volume of (z, y, x) `shape`."""
    return _render_ellipsoids(rng, shape, tissue, place_nuclei(rng, shape, tissue))


def simulate(
    shape: tuple[int, ...], tissue: Tissue = CORTEX, seed: int | np.random.Generator = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate a fluorescence image of nuclei, with its ground-truth labels.

    Args:
        shape: The (y, x) or (z, y, x) shape of the image.
        tissue: The parameters of the specimen and the microscope.
        seed: A random seed, or a generator.

    Returns:
        A 16-bit image, and labels numbered consecutively from 1. Both have the given `shape`.

    >>> image, labels = simulate((64, 64), seed=1)
    >>> image.dtype, labels.shape
    (dtype('uint16'), (64, 64))
    """
    rng = np.random.default_rng(seed)
    shape_zyx = (1, *shape)[-3:]
    stain, labels = render_tissue(rng, shape_zyx, tissue)
    # Drop the labels of nuclei that barely intersect the image, which a person would not count.
    depth_planes = 1 if shape_zyx[0] == 1 else tissue.planes
    min_voxel_count = _MIN_RELATIVE_AREA * min(tissue.diameter_px, 14) ** 2 * depth_planes
    is_counted = np.bincount(labels.ravel()) >= min_voxel_count
    is_counted[0] = False
    labels = (is_counted.cumsum(dtype=np.int32) * is_counted)[labels]
    return acquire_image(rng, stain, tissue).reshape(shape), labels.reshape(shape)
