"""Detection of one nucleus's candidate foci, by fitting them together with its diffuse staining.

All crops are (z, y, x) float32 arrays. Intensities and noise are those after smoothing with a
`SpotFilter`, unless they are named after pixels.
"""

from typing import Any, NamedTuple

import numpy as np

from ranca_jax.measurement.diffuse_staining import (
    compute_edge_distances,
    create_tent_weights,
    find_interior,
    smooth_crop,
    subtract_smooth_field,
    update_edge_falloff,
)
from ranca_jax.measurement.spot_fitting import (
    AMPLITUDE,
    FIELD_COUNT,
    WIDTH_XY,
    WIDTH_Z,
    add_profile,
    fill_profiles,
    is_unresolved,
    project_residual,
    update_shape,
)
from ranca_jax.numba_jit import numba_jit

FILTER_WIDTH_PX = 1.2
# Further fields of a candidate: its intensity, the edge falloff at its centre, and 1 if that centre
# is in the nucleus's interior.
INTENSITY, FALLOFF, IS_INTERIOR = range(FIELD_COUNT, FIELD_COUNT + 3)
CANDIDATE_FIELD_COUNT = FIELD_COUNT + 3
MIN_WIDTH_PLANES = 0.5
_MIN_WIDTH_PX = 1.0
# Each length is the larger of (pixels, nucleus diameters).
_MAX_WIDTH = (1.6, 0.07)
_EDGE_MARGIN = (4.0, 0.1)
_FIELD_SPACING = (16.0, 0.35)
# In standard deviations of the noise.
_SEED_SNR = 2.5
_FIT_SNR = 2.5
_DARK_PIXEL_SNR = 3.5
# Each round seeds new foci in the residual of the earlier ones, and takes this many fit steps.
_ROUND_STEP_COUNTS = (1, 1, 3)
_MIN_NOISE_SAMPLE_COUNT = 9


class SpotFilter(NamedTuple):
    """The Gaussian filter in which foci are detected and their intensities are measured."""

    kernel_z: np.ndarray
    kernel_xy: np.ndarray
    width_planes: float
    noise_gain: float  # the standard deviation of filtered white noise of unit variance
    derivative_kernels: np.ndarray  # from `create_derivative_kernels`


@numba_jit
def _scale_length(length: tuple[float, float], diameter_px: float) -> float:
    return max(length[0], length[1] * diameter_px)


@numba_jit
def _estimate_pixel_noise(crop: np.ndarray, distances: np.ndarray) -> float:
    """Return the noise from mixed fourth differences, which foci and edges barely affect."""
    total = count = 0.0
    for z in range(len(crop)):
        for y in range(1, crop.shape[1] - 1):
            for x in range(1, crop.shape[2] - 1):
                if distances[z, y, x] > 1.5:
                    above = crop[z, y - 1, x - 1] - 2 * crop[z, y - 1, x] + crop[z, y - 1, x + 1]
                    middle = crop[z, y, x - 1] - 2 * crop[z, y, x] + crop[z, y, x + 1]
                    below = crop[z, y + 1, x - 1] - 2 * crop[z, y + 1, x] + crop[z, y + 1, x + 1]
                    total += abs(above - 2 * middle + below)
                    count += 1
    return np.sqrt(np.pi / 2) / 6 * total / count if count >= _MIN_NOISE_SAMPLE_COUNT else np.nan


@numba_jit
def _compute_moments(crop: np.ndarray, mask: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, the standard deviation and the skewness of `crop` where `mask` is 1."""
    values, weights = crop.ravel(), mask.ravel()
    count = first = second = third = 0.0
    for index in range(len(values)):
        if weights[index]:
            value = float(values[index])
            count += 1
            first += value
            second += value * value
            third += value * value * value
    mean = first / count
    std = np.sqrt(max(second / count - mean * mean, 1e-60))
    return mean, std, (third / count - 3 * mean * std * std - mean * mean * mean) / std**3


@numba_jit
def _is_local_maximum(values: np.ndarray, z: int, y: int, x: int) -> bool:
    for k in range(max(z - 1, 0), min(z + 2, len(values))):
        for j in range(y - 1, y + 2):
            for i in range(x - 1, x + 2):
                if values[k, j, i] > values[z, y, x]:
                    return False
    return True


@numba_jit
def _seed_foci(
    foci: np.ndarray,
    count: int,
    residual: np.ndarray,
    fit_mask: np.ndarray,
    smoothed: np.ndarray,
    min_intensity: float,
    width_planes: float,
) -> int:
    """Append a focus at each peak of `smoothed`, subtract it, and return the new `count`."""
    profiles, box = np.zeros((3, max(residual.shape))), np.zeros((3, 2), np.int64)
    previous_count = count
    for z in range(len(smoothed)):
        for y in range(1, smoothed.shape[1] - 1):
            for x in range(1, smoothed.shape[2] - 1):
                if smoothed[z, y, x] <= min_intensity or not fit_mask[z, y, x]:
                    continue
                if count == len(foci) or not _is_local_maximum(smoothed, z, y, x):
                    continue
                focus = foci[count]
                focus[0], focus[1], focus[2] = z, y, x
                focus[WIDTH_Z], focus[WIDTH_XY] = width_planes, FILTER_WIDTH_PX
                fill_profiles(focus, residual.shape, profiles, box)
                projection, squared_sum = project_residual(residual, fit_mask, profiles, box)
                focus[AMPLITUDE] = projection / squared_sum
                if projection > 0 and not is_unresolved(foci, count, previous_count):
                    add_profile(residual, profiles, box, -focus[AMPLITUDE])
                    count += 1
    return count


@numba_jit
def _refit_foci(
    foci: np.ndarray,
    count: int,
    residual: np.ndarray,
    fit_mask: np.ndarray,
    pixel_noise: float,
    width_limits: np.ndarray,
) -> int:
    """Update each focus in turn, drop the weak and unresolved ones, and return the new `count`."""
    profiles, box = np.zeros((3, max(residual.shape))), np.zeros((3, 2), np.int64)
    index: Any = np.int64(0)  # a literal would make Numba compile its callees twice
    while index < count:
        focus = foci[index]
        fill_profiles(focus, residual.shape, profiles, box)
        update_shape(focus, residual, fit_mask, profiles, box, width_limits)
        add_profile(residual, profiles, box, focus[AMPLITUDE])
        fill_profiles(focus, residual.shape, profiles, box)
        projection, squared_sum = project_residual(residual, fit_mask, profiles, box)
        focus[AMPLITUDE] = projection / squared_sum
        is_significant = projection > _FIT_SNR * pixel_noise * np.sqrt(squared_sum)
        if is_significant and not is_unresolved(foci, index, count):
            add_profile(residual, profiles, box, -focus[AMPLITUDE])
            index += 1
        else:
            count -= 1
            for field in range(FIELD_COUNT):
                focus[field] = foci[count, field]
    return count


@numba_jit
def _measure_intensity(
    focus: np.ndarray, residual: np.ndarray, fit_mask: np.ndarray, spot_filter: SpotFilter
) -> float:
    """Return the filtered height of `focus`, scaled so that its noise is the same everywhere."""
    profiles, box = np.zeros((3, max(residual.shape))), np.zeros((3, 2), np.int64)
    window = focus.copy()
    window[WIDTH_Z], window[WIDTH_XY] = spot_filter.width_planes, FILTER_WIDTH_PX
    fill_profiles(focus, residual.shape, profiles, box)
    add_profile(residual, profiles, box, focus[AMPLITUDE])
    fill_profiles(window, residual.shape, profiles, box)
    projection, squared_sum = project_residual(residual, fit_mask, profiles, box)
    fill_profiles(focus, residual.shape, profiles, box)
    add_profile(residual, profiles, box, -focus[AMPLITUDE])
    return projection / np.sqrt(squared_sum) * spot_filter.noise_gain


@numba_jit
def fit_nucleus(
    crop: np.ndarray, mask: np.ndarray, diameter_px: float, spot_filter: SpotFilter
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Fit foci and diffuse staining to one nucleus.

    Args:
        crop: the channel around the nucleus. It is overwritten with the residual.
        mask: 1 inside the nucleus, and 0 outside.
        diameter_px: the nucleus's diameter, which limits the width of a focus.
        spot_filter: the filter.

    Returns:
        A row for each candidate, and the nucleus's statistics: its noise, the standard deviation
        and the skewness of its staining, and the standard deviation that the foci leave
        unexplained. The statistics are NaN if the nucleus is too small to measure.
    """
    foci = np.zeros((crop.size // 16 + 1, CANDIDATE_FIELD_COUNT))
    distances = compute_edge_distances(mask)
    pixel_noise = _estimate_pixel_noise(crop, distances)
    if np.isnan(pixel_noise):
        return foci[:0], (np.nan, np.nan, np.nan, np.nan)
    interior = find_interior(distances, _scale_length(_EDGE_MARGIN, diameter_px))
    mean, std, _ = _compute_moments(crop, interior)
    pixel_noise = max(pixel_noise, 1e-3 * max(abs(mean), std))  # for an image without noise
    noise = pixel_noise * spot_filter.noise_gain
    values = crop.ravel()
    for index in range(len(values)):
        values[index] -= mean
    spacing_px = _scale_length(_FIELD_SPACING, diameter_px)
    weights_y = create_tent_weights(crop.shape[1], spacing_px)
    weights_x = create_tent_weights(crop.shape[2], spacing_px)
    subtract_smooth_field(crop, interior, weights_y, weights_x)
    width_limits = np.empty((2, 2))
    width_limits[0, 0], width_limits[1, 0] = MIN_WIDTH_PLANES, _MIN_WIDTH_PX
    width_limits[1, 1] = _scale_length(_MAX_WIDTH, diameter_px)
    width_limits[0, 1] = 2 * width_limits[1, 1] * spot_filter.width_planes / FILTER_WIDTH_PX
    kernels = (spot_filter.kernel_z, spot_filter.kernel_xy)
    falloff, fit_mask = np.zeros(crop.shape, np.float32), np.zeros(crop.shape, np.float32)
    masked = np.zeros(crop.shape, np.float32)
    count: Any = np.int64(0)
    variation = skewness = unexplained = 0.0
    for round_index in range(len(_ROUND_STEP_COUNTS)):
        dark_level = -_DARK_PIXEL_SNR * pixel_noise
        update_edge_falloff(crop, falloff, fit_mask, (mask, interior), kernels, dark_level)
        weights, products = fit_mask.ravel(), masked.ravel()
        for index in range(len(values)):
            products[index] = values[index] * weights[index]
        smoothed = smooth_crop(masked, kernels[0], kernels[1])
        _, unexplained, current_skewness = _compute_moments(smoothed, interior)
        if round_index == 0:
            variation, skewness = unexplained, current_skewness
        count = _seed_foci(
            foci, count, crop, fit_mask, smoothed, _SEED_SNR * noise, spot_filter.width_planes
        )
        for _ in range(_ROUND_STEP_COUNTS[round_index]):
            subtract_smooth_field(crop, fit_mask, weights_y, weights_x)
            count = _refit_foci(foci, count, crop, fit_mask, pixel_noise, width_limits)
    for index in range(count):
        focus = foci[index]
        focus[INTENSITY] = _measure_intensity(focus, crop, fit_mask, spot_filter)
        voxel = (int(focus[0] + 0.5), int(focus[1] + 0.5), int(focus[2] + 0.5))
        focus[FALLOFF], focus[IS_INTERIOR] = falloff[voxel], interior[voxel]
    return foci[:count], (noise, variation, skewness, unexplained)
