"""The darkest level near each nucleus, which is the background outside cells if there is any."""

from typing import NamedTuple

import numpy as np

from ranca_jax.numba_jit import numba_jit

DARK_RADIUS_DIAMETERS = 4
_PATCH_DIAMETERS = 0.15
_MIN_PATCH_PX = 3
_MODE_TOLERANCE = 2.5  # in standard errors of a patch's mean
_MODE_STEP_COUNT = 4


class DarkLevels(NamedTuple):
    """Each field has a value for each nucleus, which is NaN if no patch near it is free."""

    level: np.ndarray
    noise: np.ndarray  # the standard deviation of the pixels at that level
    fraction: np.ndarray  # of the free patches, that are within `noise` of that level


def compute_patch_px(diameter_px: float) -> int:
    return max(round(_PATCH_DIAMETERS * diameter_px), _MIN_PATCH_PX)


@numba_jit
def _measure_patches(image: np.ndarray, is_excluded: np.ndarray, patch_px: int) -> np.ndarray:
    """Return each patch's (mean, variance), with an infinite mean if any pixel is excluded."""
    shape = (len(image), image.shape[1] // patch_px, image.shape[2] // patch_px)
    patches = np.zeros((2, shape[0], shape[1], shape[2]))
    for z in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                total = squared_total = 0.0
                excluded_count = 0
                for y in range(row * patch_px, (row + 1) * patch_px):
                    for x in range(column * patch_px, (column + 1) * patch_px):
                        value = np.float64(image[z, y, x])
                        total += value
                        squared_total += value * value
                        excluded_count += is_excluded[z, y, x]
                mean = total / patch_px**2
                patches[0, z, row, column] = np.inf if excluded_count else mean
                patches[1, z, row, column] = (squared_total - total * mean) / (patch_px**2 - 1)
    return patches


@numba_jit
def _find_lowest_modes(
    patches: np.ndarray, centres: np.ndarray, radius: int, patch_px: int
) -> np.ndarray:
    """Return the fields of `DarkLevels` in a square around each (z, row, column) of `centres`."""
    results = np.full((3, len(centres)), np.nan)
    means, variances = np.zeros((2 * radius + 1) ** 2), np.zeros((2 * radius + 1) ** 2)
    for index in range(len(centres)):
        z, y, x = centres[index, 0], centres[index, 1], centres[index, 2]
        free_count = 0
        level, variance = np.inf, 0.0
        for row in range(max(y - radius, 0), min(y + radius + 1, patches.shape[2])):
            for column in range(max(x - radius, 0), min(x + radius + 1, patches.shape[3])):
                means[free_count] = patches[0, z, row, column]
                variances[free_count] = patches[1, z, row, column]
                if means[free_count] < level:
                    level, variance = means[free_count], variances[free_count]
                free_count += means[free_count] < np.inf
        if not free_count:
            continue
        # The minimum is biased by noise, so climb from it to the nearest mode.
        for _ in range(_MODE_STEP_COUNT):
            limit = level + _MODE_TOLERANCE * np.sqrt(max(variance, 0)) / patch_px
            count = total = total_variance = 0.0
            for k in range(free_count):
                if means[k] <= limit:
                    count += 1
                    total += means[k]
                    total_variance += variances[k]
            if count:
                level, variance = total / count, total_variance / count
        noise = np.sqrt(max(variance, 0))
        dark_count = 0
        for k in range(free_count):
            dark_count += means[k] <= level + noise
        results[0, index], results[1, index] = level, noise
        results[2, index] = dark_count / free_count
    return results


def find_dark_levels(
    image: np.ndarray,
    is_excluded: np.ndarray,
    origin: np.ndarray,
    centroids: np.ndarray,
    diameter_px: float,
) -> DarkLevels:
    """Find the lowest mode of the means of small square patches, in each centroid's plane.

    Args:
        image: one channel in a window, as (z, y, x).
        is_excluded: true for the voxels of `image` that cannot be background.
        origin: the window's origin in the full image, to which the patches are aligned.
        centroids: the (3, nucleus count) centroids, in the coordinates of `image`.
        diameter_px: the typical nucleus diameter, which scales the patches and the search.
    """
    patch_px = compute_patch_px(diameter_px)
    offset = np.r_[0, -origin[1:] % patch_px]
    aligned = (slice(None), slice(offset[1], None), slice(offset[2], None))
    patches = _measure_patches(
        np.ascontiguousarray(image[aligned], np.float32),
        np.ascontiguousarray(is_excluded[aligned]),
        patch_px,
    )
    centres = (np.floor(centroids.T + 0.5).astype(np.int64) - offset) // [1, patch_px, patch_px]
    radius = int(DARK_RADIUS_DIAMETERS * diameter_px / patch_px)
    return DarkLevels(*_find_lowest_modes(patches, np.ascontiguousarray(centres), radius, patch_px))
