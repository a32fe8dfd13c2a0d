"""Removal of nuclei whose contrast is below a threshold, for stains that mark only some nuclei."""

import numpy as np

from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.inference.parameters import Calibration
from ranca_jax.postprocessing.decode import Instances
from ranca_jax.run_length import RunLengthLabels

# The background is sampled on a square grid around the centroid, in the centroid's plane.
_GRID_POINT_COUNT = 9  # along one side
_GRID_RADIUS_DIAMETERS = 2
_MAX_GRID_RADIUS_PX = 30  # in working pixels, so that the grid stays within a block's halo
# The minimum divisor, as a fraction of the image's contrast. A subtracted background is near 0.
_MIN_BACKGROUND_FRACTION = 0.01


def _compute_centroid_voxels(runs: RunLengthLabels, voxel_counts: np.ndarray) -> np.ndarray:
    """Return the voxel nearest to each label's centroid, as (3, label id)."""
    z, y, x = runs.start
    sums = [
        np.bincount(runs.label_ids, coordinates * runs.length.astype(float), len(voxel_counts))
        for coordinates in (z, y, x + (runs.length - 1) / 2)
    ]
    return np.floor(np.array(sums) / voxel_counts + 0.5).astype(np.intp)


def _measure_backgrounds(
    raw: np.ndarray, centroids: np.ndarray, calibration: Calibration
) -> np.ndarray:
    """Return the median intensity around each centroid, without non-finite values and padding."""
    radius_px = min(
        _GRID_RADIUS_DIAMETERS * calibration.typical_diameter_px,
        _MAX_GRID_RADIUS_PX / calibration.grid.zoom,
    )
    offsets = np.linspace(-radius_px, radius_px, _GRID_POINT_COUNT).round().astype(np.intp)
    z, y, x = centroids[:, :, None, None]
    rows = (y + offsets[:, None]).clip(0, raw.shape[1] - 1)
    columns = (x + offsets).clip(0, raw.shape[2] - 1)
    values = raw[z, rows, columns].reshape(len(z), -1).astype(np.float32)
    is_missing = ~np.isfinite(values) | ((values == 0) & calibration.levels.zero_is_padding)
    return np.asarray(np.ma.median(np.ma.array(values, mask=is_missing), axis=1).filled(0))


def measure_contrasts(
    raw: np.ndarray, instances: Instances, calibration: Calibration
) -> np.ndarray:
    """Measure each nucleus's Weber contrast, which does not depend on the exposure.

    Args:
        raw: The (z, y, x) voxels that `instances` was decoded from, depth axis first.
        instances: The nuclei.
        calibration: The image's nucleus size and intensity statistics.

    Returns:
        (mean intensity - local background) / local background, indexed by label id.
    """
    runs = RunLengthLabels.from_rows(instances.runs)
    id_count = len(instances.confidence)
    voxel_counts = np.bincount(runs.label_ids, runs.length, id_count).clip(1)
    intensity_sums = np.bincount(
        runs.label_ids, runs.sum_intensities(fill_non_finite(raw)), id_count
    )
    centroids = _compute_centroid_voxels(runs, voxel_counts)
    backgrounds = _measure_backgrounds(raw, centroids, calibration)
    levels = calibration.levels
    min_divisor = max(levels.noise, _MIN_BACKGROUND_FRACTION * levels.contrast, 1e-30)
    return np.asarray((intensity_sums / voxel_counts - backgrounds) / backgrounds.clip(min_divisor))


def remove_low_contrast(
    instances: Instances, contrasts: np.ndarray, min_contrast: float
) -> Instances:
    """Return `instances` without the nuclei whose entry in `contrasts` is below `min_contrast`."""
    is_retained = contrasts >= min_contrast
    return instances._replace(runs=instances.runs[is_retained[instances.runs[:, 0]]])
