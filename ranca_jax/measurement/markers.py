"""Marker intensities, with the local background subtracted."""

import numpy as np

from ranca_jax.measurement.nuclei import Columns, RegionProperties
from ranca_jax.run_length import RunLengthLabels

NUCLEAR_SIGNAL = "nuclear_signal"  # column: the nuclear stain minus its local background
_RING_WIDTH_DIAMETERS = 0.15
_MIN_BACKGROUND_SAMPLE_COUNT = 6
# The background is sampled on a golden-angle spiral. Offsets are (y, x), in nucleus diameters.
_SPIRAL_ANGLES = np.arange(96) * np.pi * (3 - np.sqrt(5))
_SPIRAL_OFFSETS = np.linspace(0.9, 1.7, 96) * np.array(
    [np.sin(_SPIRAL_ANGLES), np.cos(_SPIRAL_ANGLES)]
)


def get_column_prefix(channel: str) -> str:
    return f"marker_{channel}"


def compute_ring_width_px(diameter_px: float) -> int:
    """Return the width of the perinuclear ring for nuclei of `diameter_px`."""
    return max(round(_RING_WIDTH_DIAMETERS * diameter_px), 2)


def _estimate_background(
    image: np.ndarray, occupied_mask: np.ndarray, centroids: np.ndarray, diameter_px: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the median and robust std of unoccupied pixels near each centroid, in its plane."""
    offsets = np.vstack([np.zeros(_SPIRAL_OFFSETS.shape[1]), _SPIRAL_OFFSETS * diameter_px])
    coordinates = np.floor(centroids[:, :, None] + offsets[:, None] + 0.5).astype(np.intp)
    flat_indices = np.ravel_multi_index(tuple(coordinates), image.shape, mode="clip")
    values = image.take(flat_indices).astype(np.float64)
    is_excluded = occupied_mask.take(flat_indices)
    # Where too few pixels are unoccupied, the darkest samples are the best estimate.
    is_crowded = (~is_excluded).sum(1) < _MIN_BACKGROUND_SAMPLE_COUNT
    cutoffs = np.quantile(values[is_crowded], 0.15, axis=1, keepdims=True)
    is_excluded[is_crowded] = values[is_crowded] > cutoffs
    sorted_values = np.sort(np.where(is_excluded, np.inf, values), axis=1)
    last_indices = (~is_excluded).sum(1) - 1
    rows = np.arange(len(last_indices))
    medians = sorted_values[rows, (last_indices * 0.5).astype(int)]
    return medians, medians - sorted_values[rows, (last_indices * 0.16).astype(int)]


def compute_mean_intensities(image: np.ndarray, runs: RunLengthLabels, count: int) -> np.ndarray:
    """Return the mean of `image` in each of the labels 1 to `count`; NaN for an empty one."""
    sums = np.bincount(runs.label_ids, runs.sum_intensities(image), count + 1)[1:]
    voxel_counts = np.bincount(runs.label_ids, runs.length, count + 1)[1:]
    return np.where(voxel_counts > 0, sums / np.maximum(voxel_counts, 1), np.nan)


def measure_nuclear_contrast(
    image: np.ndarray, occupied_mask: np.ndarray, nuclei: RegionProperties, diameter_px: float
) -> Columns:
    """Measure each nucleus's mean intensity above its surroundings.

    Args:
        image: one channel, as (z, y, x).
        occupied_mask: true for the voxels of `image` that are in a nucleus or its ring.
        nuclei: the nuclei, in the coordinates of `image`.
        diameter_px: the typical nucleus diameter, which scales the surroundings.

    Returns:
        The columns `nucleus`, `background` and `noise`, in the intensity unit of `image`.
    """
    background, noise = _estimate_background(image, occupied_mask, nuclei.centroids, diameter_px)
    means = compute_mean_intensities(image, nuclei.runs, len(background))
    return {"nucleus": means - background, "background": background, "noise": noise}
