"""Synthetic second channels, with known foci or nuclear to cytoplasmic ratios, for given nuclei."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

CAMERA_OFFSET = 100
_READ_NOISE = 3.0


class FociStyle(NamedTuple):
    """How foci are drawn. Lengths are in pixels, and intensities in photons.

    Attributes:
        max_count: each nucleus gets from `min_count` to this many foci, as far as they fit.
        min_count: see `max_count`.
        snr: a focus's peak height over the pixel noise of its nucleus's diffuse staining.
        width_px: the standard deviation of a focus in the plane.
        width_planes: its standard deviation along z, in a volume.
        min_distance_px: the minimum distance between two foci of a nucleus.
        brightness_spread: the standard deviation of the logarithm of the foci's heights.
        diffuse_level: the median diffuse staining of a nucleus.
        texture: the relative standard deviation of the diffuse staining within a nucleus.
    """

    max_count: int = 20
    min_count: int = 0
    snr: float = 4
    width_px: float = 1.2
    width_planes: float = 0.8
    min_distance_px: float = 4
    brightness_spread: float = 0
    diffuse_level: float = 200
    texture: float = 0


def _acquire(rng: np.random.Generator, photons: np.ndarray) -> np.ndarray:
    counts = rng.poisson(photons.clip(0)) + rng.normal(CAMERA_OFFSET, _READ_NOISE, photons.shape)
    return counts.round().astype(np.uint16)


def _place_foci(
    rng: np.random.Generator, mask: np.ndarray, count: int, style: FociStyle
) -> np.ndarray:
    """Return up to `count` (z, y, x) positions that are at least 2 px inside `mask`."""
    interior = ndimage.binary_erosion(mask, ndimage.generate_binary_structure(2, 1)[None], 2)
    voxels = rng.permutation(np.argwhere(interior))
    candidates = voxels + rng.uniform(-0.5, 0.5, voxels.shape) * [len(mask) > 1, 1, 1]
    scale = [style.width_px / style.width_planes, 1, 1]
    positions: list[np.ndarray] = []
    while len(positions) < count and len(candidates):
        positions.append(candidates[0])
        distances = np.linalg.norm((candidates[1:] - candidates[0]) * scale, axis=1)
        candidates = candidates[1:][distances >= style.min_distance_px]
    return np.reshape(positions, (-1, 3))


def draw_foci(
    rng: np.random.Generator, labels: np.ndarray, style: FociStyle
) -> tuple[np.ndarray, np.ndarray]:
    """Draw foci over diffuse nuclear staining, with shot noise and read noise.

    Args:
        rng: the random generator.
        labels: the (z, y, x) nuclei, numbered consecutively from 1.
        style: the number, size and brightness of the foci.

    Returns:
        The (z, y, x) channel, and a row (label, z, y, x) for each focus.
    """
    levels = np.r_[0, style.diffuse_level * rng.lognormal(0, 0.25, labels.max())]
    texture = ndimage.gaussian_filter(rng.normal(size=labels.shape), (1, 2, 2))
    diffuse = levels[labels] * (1 + style.texture * texture / texture.std())
    photons = 20 + ndimage.gaussian_filter(diffuse, (0.5, 1, 1))
    widths = np.array([style.width_planes, style.width_px, style.width_px])
    rows = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        count = int(rng.integers(style.min_count, style.max_count + 1))
        noise = np.sqrt(20 + levels[label] + _READ_NOISE**2)
        origin = [axis_slice.start for axis_slice in box]
        for position in _place_foci(rng, labels[box] == label, count, style) + origin:
            starts = np.maximum(position - 4 * widths, 0).astype(int)
            stops = np.minimum(position + 4 * widths + 1, labels.shape).astype(int)
            window = tuple(map(slice, starts, stops, strict=True))
            squared_distances = sum(
                ((coordinates - centre) / width) ** 2
                for coordinates, centre, width in zip(
                    np.ogrid[window], position, widths, strict=True
                )
            )
            height = style.snr * noise * rng.lognormal(0, style.brightness_spread)
            photons[window] += height * np.exp(-squared_distances / 2)
            rows.append([label, *position])
    return _acquire(rng, photons), np.reshape(rows, (-1, 4))


def draw_translocation(
    rng: np.random.Generator,
    labels: np.ndarray,
    ratios: np.ndarray,
    coverage: float,
    background_slope: float = 0,
) -> np.ndarray:
    """Draw a protein that is in both the nucleus and the cytoplasm of each cell.

    Args:
        rng: the random generator.
        labels: the (z, y, x) nuclei, numbered consecutively from 1.
        ratios: each nucleus's intensity over that of its cytoplasm.
        coverage: the fraction of the image that cells cover. They grow from the nuclei.
        background_slope: the rise of the background from left to right, in photons.

    Returns:
        The (z, y, x) channel.
    """
    distances, indices = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    cells = labels[tuple(indices)] * (distances <= np.quantile(distances, coverage))
    cytoplasm_levels = np.r_[0, 300 * rng.lognormal(0, 0.3, len(ratios))]
    photons = cytoplasm_levels[cells] * np.r_[1, ratios][labels]
    background = 20 + np.linspace(0, background_slope, labels.shape[2])
    return _acquire(rng, background + ndimage.gaussian_filter(photons, (0.5, 1, 1)))
