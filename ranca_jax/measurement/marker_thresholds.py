"""Estimation of one threshold per marker, from the nuclei of all images in a run."""

from typing import NamedTuple

import numpy as np

from ranca_jax.measurement.markers import NUCLEAR_SIGNAL, get_column_prefix
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.options import Marker

# A larger fraction of the nuclear signal cannot be distinguished from true marker signal.
_MAX_BLEED_THROUGH = 0.25
# In units of pixel noise. A population below the first is always negative. A population above the
# second is positive if there are any negatives at all.
_MIN_POSITIVE_SNR = 3.0
_CERTAIN_POSITIVE_SNR = 15.0
# The minimum ratio of the positive to the negative population's signal. The second applies if
# there are fewer than _SMALL_POPULATION_SIZE positives.
_MIN_SIGNAL_RATIO = 2.0
_MIN_SIGNAL_RATIO_FOR_SMALL_POPULATION = 3.0
_SMALL_POPULATION_SIZE = 5
_MIN_NEGATIVE_FRACTION = 0.03  # fewer negatives may be segmentation errors
# The distance between two populations' means over the sum of their stds. The two halves of one
# normal distribution have 1.32.
_MIN_SEPARATION = 1.55
_MIN_POPULATION_STD = 0.08  # after `_ArcsinhTransform`
_MAD_TO_STD = 1.4826


class MarkerRule(NamedTuple):
    """A nucleus is positive if `signal - bleed_through * nuclear_signal > threshold`."""

    threshold: float | None  # None if the data do not determine one
    bleed_through: float = 0.0

    def compute_signal(self, columns: Columns, marker: Marker) -> np.ndarray:
        """Return each nucleus's marker signal, corrected for bleed-through."""
        signal = columns[f"{get_column_prefix(marker.channel)}_{marker.where}"]
        if not self.bleed_through:
            return signal
        return signal - self.bleed_through * columns[NUCLEAR_SIGNAL]

    def call_positives(self, columns: Columns, marker: Marker) -> np.ndarray:
        """Return whether each nucleus is positive, or a fully masked array without a threshold."""
        signal = self.compute_signal(columns, marker)
        if self.threshold is None:
            return np.ma.masked_all(len(signal), bool)
        return signal > self.threshold


class _ArcsinhTransform(NamedTuple):
    """Linear within the noise and logarithmic above it, where staining varies multiplicatively."""

    noise: float

    def apply(self, signal: np.ndarray) -> np.ndarray:
        return np.arcsinh(signal / (2 * self.noise))

    def invert(self, transformed: float | np.ndarray) -> np.ndarray:
        return np.asarray(2 * self.noise * np.sinh(transformed))


def _interpolate_boundary(negative: tuple[float, float], positive: tuple[float, float]) -> float:
    """Return the decision boundary between two populations, each given as (centre, std)."""
    negative_centre, negative_std = negative
    positive_centre, positive_std = positive
    fraction = np.clip(negative_std / (negative_std + positive_std), 0.5, 0.65)
    return float(negative_centre + fraction * (positive_centre - negative_centre))


def _compute_median_and_std(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and the std as estimated from the median absolute deviation."""
    median = float(np.median(values))
    std = _MAD_TO_STD * float(np.median(np.abs(values - median)))
    return median, max(std, _MIN_POPULATION_STD)


def _find_minimum_error_threshold(signal: np.ndarray, transform: _ArcsinhTransform) -> float | None:
    """Return Kittler and Illingworth's minimum-error threshold, or None for a single population.

    Unlike Otsu's method, it detects a rare population and can report that there is none.
    """
    values = np.sort(transform.apply(signal))
    total_count = len(signal)
    if total_count < 3:
        return None
    # Axis 0 is the (negative, positive) population, and axis 1 is the candidate split.
    counts = np.stack([np.arange(1, total_count), np.arange(total_count - 1, 0, -1)])
    sums, squared_sums = (
        np.stack([cumulative[:-1], cumulative[-1] - cumulative[:-1]])
        for cumulative in (values.cumsum(), (values**2).cumsum())
    )
    means = sums / counts
    fractions = counts / total_count
    is_small = counts < _SMALL_POPULATION_SIZE
    stds = np.sqrt(np.maximum(squared_sums / counts - means**2, _MIN_POPULATION_STD**2))
    stds = np.maximum(stds, np.where(is_small, stds[::-1], 0))
    errors = (fractions * np.log(stds / fractions)).sum(0)
    negative_signal, positive_signal = transform.invert(means)
    min_ratio = np.where(is_small[1], _MIN_SIGNAL_RATIO_FOR_SMALL_POPULATION, _MIN_SIGNAL_RATIO)
    has_enough_negatives = fractions[0] >= _MIN_NEGATIVE_FRACTION
    is_valid = (
        (errors < np.log(max(values.std(), _MIN_POPULATION_STD)) - 3 / total_count)
        & (means[1] - means[0] > _MIN_SEPARATION * stds.sum(0))
        & (positive_signal > min_ratio * negative_signal)
        & (positive_signal > _MIN_POSITIVE_SNR * transform.noise)
        & (has_enough_negatives | (positive_signal > _CERTAIN_POSITIVE_SNR * transform.noise))
        & ((counts[0] > 1) | (total_count < 2 * _SMALL_POPULATION_SIZE))
    )
    if not is_valid.any():
        return None
    # Given both dark outliers and rare positives, prefer the split that separates the positives.
    is_preferred = is_valid & has_enough_negatives
    best_index = np.where(is_preferred if is_preferred.any() else is_valid, errors, np.inf).argmin()
    negative, positive = zip(means[:, best_index], stds[:, best_index], strict=True)
    return float(transform.invert(_interpolate_boundary(negative, positive)))


def _estimate_bleed_through(signal: np.ndarray, nuclear_signal: np.ndarray) -> float:
    """Return the slope of negative nuclei's `signal` on `nuclear_signal`; 0 unless significant."""
    if len(signal) < 2 * _SMALL_POPULATION_SIZE:
        return 0.0
    order = np.argsort(nuclear_signal, kind="stable")
    pair_count = len(signal) // 2
    signal_deltas, nuclear_deltas = (
        values[order[-pair_count:]] - values[order[:pair_count]]
        for values in (signal, nuclear_signal)
    )
    if np.mean(signal_deltas > 0) < 0.5 + 1 / np.sqrt(pair_count) or np.median(nuclear_deltas) <= 0:
        return 0.0
    # Bleed-through cannot exceed the measured signal.
    max_slope = np.median(signal) / max(np.median(nuclear_signal), 1e-30)
    slopes = signal_deltas[nuclear_deltas > 0] / nuclear_deltas[nuclear_deltas > 0]
    slope = min(float(np.median(slopes)), 1.1 * float(max_slope))
    return slope if 0 < slope <= _MAX_BLEED_THROUGH else 0.0


def _estimate_threshold_from_controls(
    signal: np.ndarray, control_roles: np.ndarray, transform: _ArcsinhTransform
) -> float:
    negatives = transform.apply(signal[control_roles == -1])
    positives = transform.apply(signal[control_roles == 1])
    if not len(negatives):
        median, std = _compute_median_and_std(positives)
        below_positives = float(transform.invert(median - max(4 * std, 1)))
        return max(below_positives, _MIN_POSITIVE_SNR * transform.noise)
    median, std = _compute_median_and_std(negatives)
    above_negatives = max(
        float(transform.invert(median + 4.5 * std)),
        float(transform.invert(median)) + 2 * transform.noise,
    )
    threshold = _find_minimum_error_threshold(signal, transform)
    if (
        threshold is not None
        and abs(np.median(transform.apply(signal[signal <= threshold])) - median) < 2 * std
    ):
        return threshold if threshold > transform.invert(median + 2 * std) else above_negatives
    if len(positives) and np.median(positives) > median + 4 * std:
        boundary = _interpolate_boundary((median, std), _compute_median_and_std(positives))
        return float(transform.invert(boundary))
    return above_negatives


def estimate_marker_rule(
    sample: Columns, marker: Marker, control_roles: np.ndarray | None = None
) -> MarkerRule:
    """Estimate a marker's threshold and bleed-through, unless `marker` specifies the threshold.

    Args:
        sample: rows of the nucleus table, with the marker's measurements.
        marker: the channel and compartment to threshold.
        control_roles: for each row, -1 in a negative control, 1 in a positive control, or 0.

    Returns:
        The rule. Its threshold is None if, without controls, the nuclei form one population above
        the noise, which could be either all positive or all negative.
    """
    if marker.threshold is not None:
        return MarkerRule(marker.threshold)
    signal = MarkerRule(None).compute_signal(sample, marker)
    is_finite = np.isfinite(signal)
    if not is_finite.any():
        return MarkerRule(0.0)
    noise = float(np.median(sample[f"{get_column_prefix(marker.channel)}_noise"]))
    signal = signal[is_finite]
    nuclear_signal = sample[NUCLEAR_SIGNAL][is_finite]
    control_roles = np.zeros(len(signal)) if control_roles is None else control_roles[is_finite]
    transform = _ArcsinhTransform(
        max(noise, 2e-3 * float(np.quantile(np.abs(signal), 0.99)), 1e-30)
    )
    bleed_through = 0.0
    corrected = signal - bleed_through * nuclear_signal
    for _ in range(2):
        is_negative = control_roles < 0
        if not is_negative.any():
            threshold = _find_minimum_error_threshold(corrected, transform)
            is_negative = corrected <= (np.inf if threshold is None else threshold)
        bleed_through = _estimate_bleed_through(signal[is_negative], nuclear_signal[is_negative])
        corrected = signal - bleed_through * nuclear_signal
    if control_roles.any():
        threshold = _estimate_threshold_from_controls(corrected, control_roles, transform)
        return MarkerRule(threshold, bleed_through)
    if (threshold := _find_minimum_error_threshold(corrected, transform)) is not None:
        return MarkerRule(threshold, bleed_through)
    median, std = _compute_median_and_std(transform.apply(corrected))
    min_threshold = _MIN_POSITIVE_SNR * transform.noise
    if transform.invert(median) > min_threshold:
        return MarkerRule(None)
    threshold = max(float(transform.invert(median + 4.5 * std)), min_threshold)
    return MarkerRule(threshold, bleed_through)
