"""Intensity statistics of a whole image, measured once at the working scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float32, Shaped

Plane = Float32[np.ndarray, "_y _x"]

CELL_PX = 4  # local statistics are computed on the means of square cells of this width
WINDOW_CELLS = 13  # wider than a nucleus at the working scale
_WINDOW_KERNEL = np.ones((WINDOW_CELLS, WINDOW_CELLS), np.uint8)
_MEDIAN_SECOND_DIFFERENCE = 1.65  # its magnitude for Gaussian noise with a standard deviation of 1
_CONTRAST_QUANTILE = 0.95  # of the intensity ranges of the windows that contain more than noise
_MIN_SPECIMEN_INTENSITY = 0.3  # as a fraction of the 90th percentile; darker cells are outside
# Zeros can be padding only if more than this fraction of the nonzero cells is far from any zero.
_MIN_INTERIOR_FRACTION = 0.08


@dataclass(frozen=True)
class IntensityStatistics:
    """Global statistics, in the image's intensity units. The field names are stored JSON keys."""

    mean: float
    noise: float  # the standard deviation of pixel noise
    contrast: float  # of the brighter nuclei over their background
    zero_is_padding: bool = False  # the background is so far above zero that zeros are not data
    usual: float = 0  # the median intensity, excluding the dark area outside the specimen


def compute_quantile(values: Shaped[np.ndarray, " n"], fraction: float) -> float:
    """Return the quantile at `fraction` (0 to 1) without interpolation, or 0 for no `values`."""
    rank = int(fraction * (values.size - 1))
    return float(np.partition(values, rank)[rank]) if values.size else 0.0


def _downsample_to_cells(plane: Plane) -> Plane:
    extra_rows, extra_columns = (-length % CELL_PX for length in plane.shape)
    if extra_rows or extra_columns:
        plane = cv2.copyMakeBorder(plane, 0, extra_rows, 0, extra_columns, cv2.BORDER_REPLICATE)
    return cv2.resize(plane, None, fx=1 / CELL_PX, fy=1 / CELL_PX, interpolation=cv2.INTER_AREA)


def _subsample(planes: Iterable[np.ndarray]) -> np.ndarray:
    """Return every second row and column of all `planes`, as one 1D array."""
    return np.concatenate([plane[::2, ::2].ravel() for plane in planes])


def estimate_noise(planes: Iterable[np.ndarray], ignore_zeros: bool = False) -> float:
    """Return the standard deviation of pixel noise, from second differences along x."""
    samples = []
    for plane in planes:
        rows = plane[::16].astype(np.float32)
        differences = np.abs(np.diff(rows, 2))
        samples.append(differences[rows[:, 1:-1] != 0] if ignore_zeros else differences.ravel())
    return compute_quantile(np.concatenate(samples), 0.5) / _MEDIAN_SECOND_DIFFERENCE


def measure_intensity_statistics(planes: Iterable[Plane]) -> IntensityStatistics:
    """Return an image's statistics, from some of its planes or crops at the working scale."""
    planes = list(planes)
    cell_planes = [_downsample_to_cells(plane) for plane in planes]
    # The masks are eroded because a cell next to a zero cell may be partly zero itself.
    nonzero_masks = [
        cv2.erode((cells != 0).view(np.uint8), np.ones((3, 3), np.uint8)) for cells in cell_planes
    ]
    is_interior = _subsample(cv2.erode(mask, _WINDOW_KERNEL) for mask in nonzero_masks) > 0
    minima = _subsample(cv2.erode(cells, _WINDOW_KERNEL) for cells in cell_planes)
    ranges = _subsample(cv2.dilate(cells, _WINDOW_KERNEL) for cells in cell_planes) - minima
    zero_is_padding = bool(
        is_interior.sum() > _MIN_INTERIOR_FRACTION * _subsample(nonzero_masks).sum()
        and compute_quantile(minima[is_interior], 0.05)
        > 0.5 * compute_quantile(ranges[is_interior], 0.5)
    )
    noise = estimate_noise(planes, zero_is_padding)
    ranges = ranges[is_interior] if zero_is_padding else ranges
    contrast = compute_quantile(ranges[ranges > 4 * noise], _CONTRAST_QUANTILE)
    mean = float(np.mean([cells.mean() for cells in cell_planes]))
    values = _subsample(cell_planes)
    in_specimen = values > _MIN_SPECIMEN_INTENSITY * compute_quantile(values, 0.9)
    median = compute_quantile(values[in_specimen], 0.5)
    return IntensityStatistics(mean, noise, contrast, zero_is_padding, median)


def has_signal(plane: np.ndarray, min_contrast: float) -> bool:
    """Return whether a working plane's local contrast exceeds its noise and `min_contrast`.

    Noise is estimated from `plane` itself: that of bright tissue elsewhere could hide dim nuclei.
    """
    cells = _downsample_to_cells(plane.astype(np.float32, copy=False))
    threshold = max(10 * estimate_noise([plane]) / CELL_PX, min_contrast)
    return bool((cells - cv2.erode(cells, _WINDOW_KERNEL)).max() > threshold)


def fill_non_finite(volume: np.ndarray) -> np.ndarray:
    """Return the (z, y, x) `volume` with its NaN and infinite pixels replaced.

    Each gets the mean of the finite pixels in its 5 x 5 neighbourhood or, if there are none, the
    plane's background intensity.
    """
    if volume.dtype.kind != "f" or np.isfinite(volume).all():
        return volume
    filled = volume.astype(np.float32)
    for plane in filled:
        is_finite = np.isfinite(plane)
        background = compute_quantile(plane[is_finite], 0.2)
        blurred = cv2.blur(np.where(is_finite, plane, 0), (5, 5))
        weights = cv2.blur(is_finite.astype(np.float32), (5, 5))
        replacements = np.where(weights > 0.01, blurred / np.maximum(weights, 0.01), background)
        np.copyto(plane, replacements, where=~is_finite)
    return filled
