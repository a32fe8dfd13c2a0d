"""The candidate foci of the nuclei in a window. Foci are called spots in options and columns."""

from itertools import pairwise

import cv2
import numpy as np

from ranca_jax.measurement.nuclei import Columns, Spacing
from ranca_jax.measurement.spot_curvature import (
    compute_derivatives,
    create_derivative_kernels,
    is_concave,
)
from ranca_jax.measurement.spot_detection import (
    CANDIDATE_FIELD_COUNT,
    FALLOFF,
    FILTER_WIDTH_PX,
    INTENSITY,
    IS_INTERIOR,
    MIN_WIDTH_PLANES,
    SpotFilter,
    fit_nucleus,
)
from ranca_jax.measurement.spot_fitting import AMPLITUDE, WIDTH_XY, WIDTH_Z
from ranca_jax.numba_jit import numba_jit
from ranca_jax.run_length import RunLengthLabels

NUCLEUS_STATISTICS = ("noise", "variation", "skewness", "unexplained")  # as `fit_nucleus` returns
CROP_MARGIN = (2, 3, 3)  # voxels around a nucleus
# A focus must exceed its nucleus's noise by this factor. A nucleus with more voxels than
# _REFERENCE_VOXEL_COUNT has more chances of a false peak, and gets a higher factor.
MIN_SPOT_SNR = 5.0
_REFERENCE_VOXEL_COUNT = 600
_AXIAL_ELONGATION = 2  # the width of a focus along z over that in the plane
_MAX_WIDTH_PLANES = 1.6
# A focus must stand above every arc of a circle around it by this fraction of its intensity, and
# above most of the circle's points.
_MIN_PROMINENCE = 0.2
_MAX_PROMINENCE = 2.0  # a higher peak in a single plane is the tip of the nucleus itself
_CIRCLE_WIDTHS = 2.5
_CIRCLE_POINT_COUNT = 12
_ARC_POINT_COUNT = 4
_MIN_LOWER_POINT_COUNT = 8
_MAX_SHARP_WIDTH_PX = 1.5
_MAX_CURVED_WIDTH_PX = 1.7  # the curvature of a wider focus may be within the noise
_CERTAIN_CURVATURE_SNR = 4.5
_FWHM_PER_WIDTH = 2.355


def get_spots_prefix(channel: str) -> str:
    return f"spots_{channel}"


def create_spot_filter(is_2d: bool, voxel_um: Spacing | None) -> SpotFilter:
    """Return the filter for an image with this (z, y, x) voxel size in micrometres, if known."""
    width_ratio = _AXIAL_ELONGATION * voxel_um[2] / voxel_um[0] if voxel_um else 2 / 3
    width_planes = float(
        np.clip(FILTER_WIDTH_PX * width_ratio, MIN_WIDTH_PLANES, _MAX_WIDTH_PLANES)
    )
    kernel_z, kernel_xy = (
        cv2.getGaussianKernel(2 * int(2.5 * width + 0.5) + 1, width, cv2.CV_32F).ravel()
        for width in (0.1 if is_2d else width_planes, FILTER_WIDTH_PX)
    )
    noise_gain = float(np.linalg.norm(kernel_z) * np.linalg.norm(kernel_xy) ** 2)
    derivative_kernels = create_derivative_kernels(0 if is_2d else width_planes, FILTER_WIDTH_PX)
    return SpotFilter(kernel_z, kernel_xy, width_planes, noise_gain, derivative_kernels)


@numba_jit
def _sample_image(
    image: np.ndarray, foci: np.ndarray, own_index: int, z: int, y: float, x: float
) -> tuple[float, float]:
    """Return the 3 x 3 mean around a point, and the part of it from foci other than `own_index`."""
    row = min(max(int(y + 0.5), 1), image.shape[1] - 2)
    column = min(max(int(x + 0.5), 1), image.shape[2] - 2)
    mean = others = 0.0
    for j in range(row - 1, row + 2):
        for i in range(column - 1, column + 2):
            mean += image[z, j, i] / 9
    for index in range(len(foci)):
        variance = foci[index, WIDTH_XY] ** 2 + 2 / 3  # the mean's own variance is 2 / 3
        exponent = ((foci[index, 1] - row) ** 2 + (foci[index, 2] - column) ** 2) / variance
        if exponent < 12 and index != own_index:
            exponent += ((foci[index, 0] - z) / foci[index, WIDTH_Z]) ** 2
            others += foci[index, AMPLITUDE] * (1 - 2 / 3 / variance) * np.exp(-0.5 * exponent)
    return mean, others


@numba_jit
def _is_peak(image: np.ndarray, foci: np.ndarray, index: int) -> bool:
    """Return whether focus `index` stands above a circle around it in `image`.

    The fit alone takes a brighter neighbour that an inexact outline cuts into for a row of foci.
    """
    z, y, x = int(foci[index, 0] + 0.5), foci[index, 1], foci[index, 2]
    centre, centre_others = _sample_image(image, foci, index, z, y, x)
    radius = _CIRCLE_WIDTHS * np.sqrt(foci[index, WIDTH_XY] ** 2 + FILTER_WIDTH_PX**2)
    margin = _MIN_PROMINENCE * foci[index, INTENSITY]
    arcs = np.zeros(_CIRCLE_POINT_COUNT)  # the means of arcs, without the other foci
    lower_count = 0
    for point in range(_CIRCLE_POINT_COUNT):
        angle = 2 * np.pi * point / _CIRCLE_POINT_COUNT
        value, others = _sample_image(
            image, foci, index, z, y + radius * np.sin(angle), x + radius * np.cos(angle)
        )
        lower_count += value < centre - margin
        for step in range(_ARC_POINT_COUNT):
            arcs[(point + step) % _CIRCLE_POINT_COUNT] += (value - others) / _ARC_POINT_COUNT
    prominence = centre - centre_others - max(arcs)
    is_flat = len(image) > 1 and foci[index, WIDTH_Z] <= MIN_WIDTH_PLANES
    # Sharp foci may be so crowded that they cover most of each other's circles.
    is_exempt = foci[index, IS_INTERIOR] > 0 and foci[index, WIDTH_XY] < _MAX_SHARP_WIDTH_PX
    return bool(
        prominence > margin + foci[index, FALLOFF]
        and not (is_flat and prominence > _MAX_PROMINENCE * foci[index, INTENSITY])
        and (is_exempt or lower_count >= _MIN_LOWER_POINT_COUNT)
    )


@numba_jit
def _is_focus(
    image: np.ndarray, foci: np.ndarray, index: int, noise: float, spot_filter: SpotFilter
) -> bool:
    """Judge a candidate by its curvature or, where that is inconclusive, by its surroundings."""
    width_px = foci[index, WIDTH_XY]
    if width_px < _MAX_CURVED_WIDTH_PX:
        derivatives = compute_derivatives(image, foci[index], spot_filter.derivative_kernels)
        is_2d = len(image) == 1
        if not is_concave(derivatives, 0.0, is_2d):
            return False
        is_sharp = width_px < _MAX_SHARP_WIDTH_PX
        if is_sharp and is_concave(derivatives, _CERTAIN_CURVATURE_SNR * noise, is_2d):
            return True
    return _is_peak(image, foci, index)


@numba_jit
def _detect_in_nucleus(
    image: np.ndarray, runs: np.ndarray, max_diameter_px: float, spot_filter: SpotFilter
) -> np.ndarray:
    """Return a row (statistics, candidate) for each candidate, after a first one with none.

    `runs` has a row (z, y, x, length) for each run of the nucleus. Positions refer to `image`.
    """
    origin, shape = np.zeros(3, np.int64), np.zeros(3, np.int64)
    for axis in range(3):
        low, high = image.shape[axis], 0
        for run in runs:
            low, high = min(low, run[axis]), max(high, run[axis] + (run[3] if axis == 2 else 1))
        origin[axis] = max(low - CROP_MARGIN[axis], 0)
        shape[axis] = min(high + CROP_MARGIN[axis], image.shape[axis]) - origin[axis]
    crop = np.zeros((shape[0], shape[1], shape[2]), np.float32)
    for z in range(shape[0]):
        for y in range(shape[1]):
            source = image[origin[0] + z, origin[1] + y, origin[2] :]
            for x in range(shape[2]):
                crop[z, y, x] = source[x]
    mask = np.zeros(crop.shape, np.float32)
    areas = np.zeros(shape[0])
    for run in runs:
        areas[run[0] - origin[0]] += run[3]
        for x in range(run[2], run[2] + run[3]):
            mask[run[0] - origin[0], run[1] - origin[1], x - origin[2]] = 1
    diameter_px = min(np.sqrt(4 * max(areas) / np.pi), max_diameter_px)
    foci, statistics = fit_nucleus(crop, mask, diameter_px, spot_filter)
    for index in range(len(foci)):
        for axis in range(3):
            foci[index, axis] += origin[axis]
    size_term = 2 * np.log(max(sum(areas) / _REFERENCE_VOXEL_COUNT, 1))
    min_intensity = statistics[0] * np.sqrt(MIN_SPOT_SNR**2 + size_term)
    rows = np.full((len(foci) + 1, len(statistics) + foci.shape[1]), np.nan)
    for field in range(len(statistics)):
        rows[0, field] = statistics[field]
    row_count = 1
    for index in range(len(foci)):
        is_bright = foci[index, INTENSITY] > min_intensity
        if is_bright and _is_focus(image, foci, index, statistics[0], spot_filter):
            for field in range(foci.shape[1]):
                rows[row_count, len(statistics) + field] = foci[index, field]
            row_count += 1
    return rows[:row_count]


def detect_spots(
    image: np.ndarray,
    runs: RunLengthLabels,
    nucleus_count: int,
    max_diameter_px: float,
    spot_filter: SpotFilter,
) -> Columns:
    """Find the peaks that stand out from the noise of each nucleus.

    Args:
        image: one channel, as (z, y, x).
        runs: the nuclei, with label ids from 1 to `nucleus_count`, in the coordinates of `image`.
        nucleus_count: the number of nuclei.
        max_diameter_px: a larger nucleus is treated as having this diameter.
        spot_filter: from `create_spot_filter`.

    Returns:
        For each nucleus, a row with its `NUCLEUS_STATISTICS`, and then a row for each candidate
        with `z_px`, `y_px`, `x_px`, `intensity`, `total_intensity` and `diameter_px`. The other
        cells are NaN. `nucleus` is the label id minus 1.
    """
    image = np.ascontiguousarray(image, np.float32)
    packed_runs = np.column_stack([*runs.start, runs.length]).astype(np.int64)
    packed_runs = packed_runs[np.argsort(runs.label_ids, kind="stable")]
    stops = np.bincount(runs.label_ids, minlength=nucleus_count + 1).cumsum().tolist()
    tables = [
        _detect_in_nucleus(image, packed_runs[start:stop], float(max_diameter_px), spot_filter)
        for start, stop in pairwise(stops)
    ]
    field_count = len(NUCLEUS_STATISTICS)
    rows = np.concatenate([np.zeros((0, field_count + CANDIDATE_FIELD_COUNT)), *tables]).T
    foci = rows[field_count:]
    depth = np.sqrt(2 * np.pi) * foci[WIDTH_Z] if len(spot_filter.kernel_z) > 1 else 1
    return {
        "nucleus": np.repeat(np.arange(nucleus_count), np.array(list(map(len, tables)), int)),
        **dict(zip(NUCLEUS_STATISTICS, rows, strict=False)),
        **{f"{axis}_px": foci[index] for index, axis in enumerate("zyx")},
        "intensity": foci[INTENSITY],
        "total_intensity": 2 * np.pi * foci[AMPLITUDE] * foci[WIDTH_XY] ** 2 * depth,
        "diameter_px": _FWHM_PER_WIDTH * foci[WIDTH_XY],
    }
