"""Correction of a predicted count from manually checked boxes, with a confidence interval."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, stats

from ranca_jax.measurement.regions import Points

CONFIDENCE_LEVEL = 0.95
_MAX_MATCH_DISTANCE = 0.6  # between a true and a predicted centre, in nucleus extents
# A predicted centre outside the box matches only a point so near that it is the same nucleus.
_MAX_OUTSIDE_MATCH_DISTANCE = 0.25

BoxValues = Float[np.ndarray, " box"]


class ConfidenceInterval(NamedTuple):
    estimate: float
    low: float
    high: float


class CheckedBoxes(NamedTuple):
    """The checked boxes of a sample, in order of their rank.

    Attributes:
        weights: the inverse of each box's probability of being sampled and checked.
        predicted_counts: the number of predicted nuclei in each box.
        true_counts: the number of true nuclei in each box.
        checked_fraction: the fraction of the sampled boxes that were checked.
    """

    weights: BoxValues
    predicted_counts: BoxValues
    true_counts: BoxValues
    checked_fraction: float

    def estimate_count(
        self, predicted_total: int, box_mask: Bool[np.ndarray, " box"] | None = None
    ) -> ConfidenceInterval:
        """Add the Horvitz-Thompson estimate of false negatives minus false positives to a count.

        Unlike a ratio estimator, it is unbiased and accounts for boxes with no predicted nucleus.

        Args:
            predicted_total: the predicted count of all images, or of the subset in `box_mask`.
            box_mask: which boxes belong to that subset, such as a region. None selects all.

        Returns:
            The estimated true count, with its interval at `CONFIDENCE_LEVEL`.
        """
        box_count = len(self.weights)
        mask = np.ones(box_count, bool) if box_mask is None else box_mask
        errors = mask * self.weights * (self.true_counts - self.predicted_counts)
        estimate = predicted_total + errors.sum()
        if (self.weights[mask] <= 1).all():
            return ConfidenceInterval(estimate, estimate, estimate)
        finite_population_factors = np.sqrt(np.clip(1 - 1 / self.weights, 0, 1))
        residuals = (errors - errors.mean()) * finite_population_factors
        # Boxes of consecutive rank are spatially close, so successive differences estimate the
        # variance that remains after stratification. Checking only a subset weakens the strata.
        stratified_variance = (np.diff(errors * finite_population_factors) ** 2).sum() / 2
        simple_variance = (residuals**2).sum()
        fraction = self.checked_fraction
        variance = fraction * stratified_variance + (1 - fraction) * simple_variance
        variance = variance * box_count / (box_count - 1)
        # Add the variance of one more box with an error of one nucleus, so that a few error-free
        # boxes do not give an interval of zero width.
        variance += np.mean((self.weights * finite_population_factors)[mask] ** 2)
        t_value = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, 2 * (mask.sum() - 1) / 3)
        # If a few boxes contain most of the error, a sample with too few of them also
        # underestimates the variance. So, as in Wilson's interval, the skewed side is widened.
        skew = t_value**2 / 2 * (residuals**3).sum() / (simple_variance + variance) / 2
        lower_width, upper_width = (
            np.sqrt(t_value**2 * variance + shift**2) + shift
            for shift in np.maximum([-skew, skew], 0)
        )
        observed_count = float(self.true_counts[mask].sum())
        values = (estimate, estimate - lower_width, estimate + upper_width)
        return ConfidenceInterval(*(float(max(value, observed_count)) for value in values))


def estimate_extra_box_count(checked_count: int, population_size: int, width_ratio: float) -> int:
    """Return how many more boxes must be checked to narrow a confidence interval.

    The variance is proportional to 1 / checked_count - 1 / population_size.

    Args:
        checked_count: the number of boxes checked so far.
        population_size: the number of boxes that exist.
        width_ratio: the interval's current width over its target width.
    """
    if width_ratio <= 1 or checked_count >= population_size:
        return 0
    target_variance = (1 / checked_count - 1 / population_size) / width_ratio**2
    required_count = math.ceil(1 / (target_variance + 1 / population_size))
    return min(required_count, population_size) - checked_count


def match_points(
    true_points: Points,
    predicted_points: Points,
    nucleus_extent: np.ndarray,
    is_inside: Bool[np.ndarray, " point"],
) -> tuple[np.ndarray, np.ndarray]:
    """Find a maximum one-to-one matching of points within `_MAX_MATCH_DISTANCE`.

    Args:
        true_points: the true centres, in voxels.
        predicted_points: the predicted centres, in voxels.
        nucleus_extent: the (z, y, x) size of a nucleus, in voxels.
        is_inside: whether each predicted centre is in the box. The others can match too, because
            a nucleus on the boundary can have its true centre inside and its centroid outside.

    Returns:
        The indices of the matched true points, and those of their predicted points.
    """
    offsets = np.abs(true_points.T[:, None] - predicted_points.T)
    distances = np.linalg.norm(offsets / nucleus_extent, axis=-1)
    # A point is marked in a whole plane, so an offset of half a voxel is only rounding.
    min_distances = np.linalg.norm((offsets - 0.5).clip(0) / nucleus_extent, axis=-1)
    is_near = (distances < _MAX_MATCH_DISTANCE) & (
        is_inside | (min_distances < _MAX_OUTSIDE_MATCH_DISTANCE)
    )
    rows, columns = optimize.linear_sum_assignment(np.where(is_near, distances, 1e3))
    is_match = is_near[rows, columns]
    return rows[is_match], columns[is_match]
