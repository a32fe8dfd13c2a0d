"""Estimate the constant shift of a marker channel against the nuclei, by cross-correlation."""

from collections.abc import Sequence

import numpy as np

MIN_PATCH_COUNT = 4
_SMOOTHING_DIAMETERS = 0.1
_BACKGROUND_DIAMETERS = 0.4
_MIN_PEAK_Z_SCORE = 6.0
_MAX_RIVAL_PEAK_RATIO = 0.75
_MAX_DISAGREEMENT_DIAMETERS = 0.25
_NULL_PAIRING_COUNT = 3


def _filter_patches(patches: Sequence[np.ndarray], nucleus_extent: np.ndarray) -> np.ndarray:
    """Stack `patches`, and keep the spatial frequencies of nuclei."""
    from scipy import ndimage  # slow to import

    stack = np.array(patches, np.float32)
    smoothed, background = (
        ndimage.gaussian_filter(stack, (0, *(width * nucleus_extent)), truncate=3)
        for width in (_SMOOTHING_DIAMETERS, _BACKGROUND_DIAMETERS)
    )
    return np.asarray(smoothed - background)


def _find_peak(correlation: np.ndarray) -> np.ndarray | None:
    """Return the subpixel position of the maximum, or None if it lies on the array's border."""
    peak = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
    position = peak.astype(float)
    for axis in np.flatnonzero(np.array(correlation.shape) > 1):
        if not 0 < peak[axis] < correlation.shape[axis] - 1:
            return None
        step = np.eye(3, dtype=int)[axis]
        before, centre, after = (correlation[tuple(peak + sign * step)] for sign in (-1, 0, 1))
        position[axis] += (after - before) / (2 * (2 * centre - before - after) or 1)
    return position


def _is_unique_peak(correlation: np.ndarray) -> bool:
    """Return whether the maximum is well above all other local maxima, and the deepest minimum.

    A cytoplasmic marker has a minimum at the nucleus, and a ring of maxima around it.
    """
    from scipy import ndimage

    maxima = np.sort(correlation[ndimage.maximum_filter(correlation, 3) == correlation])
    rival = max([*maxima[-2:-1], -correlation.min()])
    return bool(rival < _MAX_RIVAL_PEAK_RATIO * maxima[-1])


def estimate_shift(
    masks: Sequence[np.ndarray],
    marker_patches: Sequence[np.ndarray],
    nucleus_extent: np.ndarray,
    max_shift: np.ndarray,
) -> np.ndarray | None:
    """Estimate how far a marker's signal lies from the nuclei.

    Args:
        masks: The fraction of each voxel that is in a nucleus, in at least `MIN_PATCH_COUNT`
            (z, y, x) patches of one shape. Without their margins of `max_shift`, they are disjoint.
        marker_patches: The marker's intensities in the same patches.
        nucleus_extent: The (z, y, x) extent of a typical nucleus, in the patches' voxels.
        max_shift: The largest shift to consider along each axis, in whole voxels.

    Returns:
        The marker's (z, y, x) position minus that of the nuclei, in voxels. None unless the
        correlation has a single significant peak, on which two halves of the patches agree.
    """
    from scipy import fft

    shape = np.array(masks[0].shape)
    fft_shape = [fft.next_fast_len(length, real=True) for length in shape]
    axes = (1, 2, 3)
    # Only the marker's core is used, so that every shift has the same number of voxels.
    core = tuple(map(slice, max_shift, shape - max_shift, strict=True))
    marker_spectra, mask_spectra = (
        fft.rfftn(patches, fft_shape, axes)
        for patches in (
            _filter_patches(marker_patches, nucleus_extent)[:, *core],
            _filter_patches(masks, nucleus_extent),
        )
    )
    window = tuple(map(slice, 2 * max_shift + 1))

    def correlate(selection: slice, mask_offset: int = 0) -> np.ndarray:
        products = np.roll(mask_spectra, mask_offset, 0) * marker_spectra.conj()
        return np.flip(fft.irfftn(products[selection].sum(0), fft_shape)[window])

    halves = [correlate(slice(start, None, 2)) for start in range(2)]
    correlation = halves[0] + halves[1]
    # Pairing each marker patch with another patch's nuclei gives the correlation by chance.
    null_sd = np.std([correlate(slice(None), 1 + index) for index in range(_NULL_PAIRING_COUNT)])
    if not (correlation.max() > _MIN_PEAK_Z_SCORE * null_sd and _is_unique_peak(correlation)):
        return None
    peak, first_peak, second_peak = map(_find_peak, [correlation, *halves])
    if peak is None or first_peak is None or second_peak is None:
        return None
    tolerance = np.maximum(_MAX_DISAGREEMENT_DIAMETERS * nucleus_extent, 0.5)
    return peak - max_shift if (np.abs(first_peak - second_peak) <= tolerance).all() else None
