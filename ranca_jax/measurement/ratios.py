"""The nuclear to cytoplasmic ratio of a marker, and the background outside cells that it needs."""

from typing import NamedTuple

import cv2
import numpy as np

from ranca_jax.measurement.cells import expand_nuclei
from ranca_jax.measurement.markers import get_column_prefix
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.run_length import RunLengthLabels

# Each length is the larger of (pixels, nucleus diameters). The gap on each side of an outline
# keeps the nucleus's blur out of the cytoplasm, and the reverse.
_GAP = (2, 0.07)
_CYTOPLASM_WIDTH = (2, 0.1)
_MIN_CYTOPLASM_SNR = 2  # in units of the pixel noise
# A nucleus has cell-free space nearby if its dark level covers this fraction of the surroundings.
_MIN_DARK_FRACTION = 0.25
_MIN_OPEN_NUCLEUS_FRACTION = 0.2  # if fewer nuclei have such space, it may be a large dim cell
# In a confluent image, the darkest level is a gap between cells if it is clearly below even the
# dimmest cytoplasm: by this fraction of the difference between that and the median cytoplasm.
_MIN_GAP_CONTRAST = 0.3
_DIMMEST_QUANTILE = 0.001
_GAP_QUANTILE = 0.01


class OutsideLevel(NamedTuple):
    """A marker's intensity outside the cells of one image."""

    level: float | None  # None if cells cover the image
    is_local: bool = False  # whether a nucleus with cell-free space nearby has its own level


class RatioCompartments(NamedTuple):
    core: RunLengthLabels
    cytoplasm: RunLengthLabels


def _scale_length(length: tuple[int, float], diameter_px: float) -> int:
    return max(length[0], round(length[1] * diameter_px))


def compute_cytoplasm_radius_px(diameter_px: float) -> int:
    """Return how far from its nucleus the cytoplasm is measured."""
    return _scale_length(_GAP, diameter_px) + _scale_length(_CYTOPLASM_WIDTH, diameter_px)


def find_ratio_compartments(
    runs: RunLengthLabels, shape: tuple[int, ...], diameter_px: float
) -> RatioCompartments:
    """Return each nucleus without its rim, and a band of cytoplasm around it, in every plane.

    Args:
        runs: all nuclei in a window.
        shape: the (z, y, x) shape of the window.
        diameter_px: the typical nucleus diameter.
    """
    gap_px = _scale_length(_GAP, diameter_px)
    offsets = np.arange(-gap_px, gap_px + 1)
    disc = (np.hypot(offsets[:, None], offsets) < gap_px + 0.5).astype(np.uint8)
    cores = np.zeros(shape, np.int32)
    runs.rasterize(cores)
    is_nucleus = cores > 0
    bands = expand_nuclei(runs, shape, compute_cytoplasm_radius_px(diameter_px), (np.inf, 1, 1))
    for z, (core, band) in enumerate(zip(cores, bands, strict=True)):
        # Optics blur along z too, so the nuclei of the adjacent planes are avoided as well.
        is_near_nucleus = cv2.dilate(is_nucleus[z].view(np.uint8), disc).view(bool)
        band *= ~(is_near_nucleus | is_nucleus[max(z - 1, 0) : z + 2].any(0))
        core *= cv2.erode(is_nucleus[z].view(np.uint8), disc)
    return RatioCompartments(RunLengthLabels.from_labels(cores), RunLengthLabels.from_labels(bands))


def compute_midmeans(image: np.ndarray, runs: RunLengthLabels, count: int) -> np.ndarray:
    """Return the mean of the middle half of the intensities in each of the labels 1 to `count`.

    Unlike the mean, it ignores a neighbour's pixels that an inexact outline includes. Unlike the
    median, it is not quantized. An empty label has NaN.
    """
    run_offsets = runs.length.cumsum() - runs.length
    first_indices = np.ravel_multi_index(tuple(runs.start), image.shape)
    indices = np.repeat(first_indices - run_offsets, runs.length) + np.arange(runs.length.sum())
    values = image.take(indices).astype(np.float64)
    label_ids = np.repeat(runs.label_ids, runs.length)
    # One sort orders by label and then by value, several times as fast as `lexsort`.
    spread = 2 * np.abs(values).max(initial=0) or 1
    sums = np.r_[0, values[np.argsort(label_ids + values / (2 * spread))].cumsum()]
    sizes = np.bincount(label_ids, minlength=count + 1)[1:]
    stops = sizes.cumsum() - sizes // 4
    kept_counts = sizes - 2 * (sizes // 4)
    return (sums[stops] - sums[stops - kept_counts]) / np.where(sizes, kept_counts, np.nan)


def has_ratio_measurements(columns: Columns, channel: str) -> bool:
    """Return False for the measurements of a release before 0.3.0."""
    return f"_{get_column_prefix(channel)}_core" in columns


def estimate_outside_level(sample: Columns, channel: str) -> OutsideLevel:
    """Return a marker's intensity outside the cells of one image.

    Args:
        sample: rows of the image's nucleus table, with the marker's measurements.
        channel: the marker's channel.
    """
    prefix = get_column_prefix(channel)
    dark_levels = sample[f"{prefix}_dark_level"]
    is_open = sample[f"_{prefix}_dark_fraction"] >= _MIN_DARK_FRACTION
    if is_open.sum() > _MIN_OPEN_NUCLEUS_FRACTION * len(is_open):
        return OutsideLevel(float(np.median(dark_levels[is_open])), is_local=True)
    cytoplasm = sample[f"_{prefix}_cytoplasm"]
    if not len(cytoplasm := cytoplasm[np.isfinite(cytoplasm)]):
        return OutsideLevel(None)
    level = np.quantile(dark_levels, _GAP_QUANTILE)
    dimmest, median = np.quantile(cytoplasm, [_DIMMEST_QUANTILE, 0.5], method="lower")
    noise = np.median(sample[f"_{prefix}_dark_noise"])
    is_gap = dimmest - level > max(_MIN_GAP_CONTRAST * (median - dimmest), 2 * noise)
    return OutsideLevel(float(level) if is_gap else None)


def compute_ratio_columns(columns: Columns, channel: str, outside_level: OutsideLevel) -> Columns:
    """Return a marker's columns `outside`, `cytoplasm` and `ratio`, masked where they are unknown.

    Args:
        columns: rows of the nucleus table, with the marker's measurements.
        channel: the marker's channel.
        outside_level: the image's background. If it is unknown, so is every ratio.
    """
    prefix = get_column_prefix(channel)
    noise = columns[f"_{prefix}_dark_noise"]
    outside = np.full(len(noise), outside_level.level, float)
    if outside_level.is_local:
        is_open = columns[f"_{prefix}_dark_fraction"] >= _MIN_DARK_FRACTION
        outside = np.where(is_open, columns[f"{prefix}_dark_level"], outside)
    cytoplasm = columns[f"_{prefix}_cytoplasm"] - outside
    divisors = np.where(cytoplasm > _MIN_CYTOPLASM_SNR * noise, cytoplasm, np.nan)
    ratios = np.maximum(columns[f"_{prefix}_core"] - outside, 0) / divisors
    values = {"outside": outside, "cytoplasm": cytoplasm, "ratio": ratios}
    return {f"{prefix}_{name}": np.ma.masked_invalid(column) for name, column in values.items()}
