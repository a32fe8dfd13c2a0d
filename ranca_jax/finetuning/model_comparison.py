"""A significance test of whether one model counts labelled images better than another."""

from collections.abc import Sequence
from itertools import compress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ranca_jax.finetuning.specimens import Specimen
from ranca_jax.measurement.boxes import BoxGrid, are_points_in_box
from ranca_jax.measurement.metrics import (
    CENTRE_RADIUS_PX,
    compute_best_ious,
    compute_label_centroids,
    match_centres,
    remove_ignored,
    renumber_labels,
)
from ranca_jax.training.samples import Sample

_COUNT_ERROR_WEIGHT = 0.5  # relative to F1, in the selection score
_MIN_SCORE_GAIN = 0.01
# A tile's (z, y, x) size in nucleus extents. Errors in different tiles are taken as independent.
_TILE_SIZE_NUCLEI = (8, 4, 4)
_MAX_MATCH_DISTANCE_DIAMETERS = 0.35
_SIGNIFICANCE_LEVEL = 0.05
_BOOTSTRAP_COUNT = 1000


class MatchCounts(NamedTuple):
    """The numbers of true, predicted and matched nuclei in each tile of some images."""

    counts: Float[np.ndarray, "3 tile"]
    image_indices: np.ndarray  # by tile

    @classmethod
    def from_predictions(
        cls, samples: Sequence[Sample], predictions: Sequence[np.ndarray]
    ) -> MatchCounts:
        """Match each sample's ground truth with its predicted labels."""
        counts = [_count_matches(*pair) for pair in zip(samples, predictions, strict=True)]
        tile_counts = [image_counts.shape[1] for image_counts in counts]
        return cls(np.hstack(counts), np.arange(len(counts)).repeat(tile_counts))

    def compute_f1_and_count_error(self, weights: np.ndarray | float = 1) -> tuple[float, float]:
        """Return F1 and the relative per-image count error, with `weights` on the tiles."""
        true, predicted, matched = self.counts * weights
        f1 = 2 * matched.sum() / max(true.sum() + predicted.sum(), 1)
        absolute_error = np.abs(np.bincount(self.image_indices, predicted - true)).sum()
        return f1, absolute_error / max(true.sum(), 1)

    def compute_selection_score(self, weights: np.ndarray | float = 1) -> float:
        """Return F1 minus a penalty for the count error. Higher is better."""
        f1, count_error = self.compute_f1_and_count_error(weights)
        return f1 - _COUNT_ERROR_WEIGHT * count_error


def select_scored_labels(sample: Sample, predicted_labels: np.ndarray) -> np.ndarray:
    """Return `predicted_labels`, renumbered, without the nuclei outside the annotated part."""
    predicted_labels = renumber_labels(sample.pair_with_truth(predicted_labels)[1])
    if sample.centres is None:
        return remove_ignored(sample.labels, predicted_labels)[1]
    return predicted_labels


def _count_matches(sample: Sample, predicted_labels: np.ndarray) -> np.ndarray:
    """Return the true, predicted and matched nuclei of one image, as (3, tile).

    With true outlines, a nucleus counts half for a match by overlap and half for a match by centre.
    For very small nuclei, overlap alone would mostly measure the annotator's drawing style.
    """
    predicted_labels = renumber_labels(predicted_labels)
    if sample.centres is None:
        true_labels, predicted_labels = remove_ignored(
            renumber_labels(sample.labels), predicted_labels
        )
        true_centres = compute_label_centroids(true_labels).T
    else:
        true_centres = sample.centres
    predicted_centres = compute_label_centroids(predicted_labels).T
    scale = np.minimum(CENTRE_RADIUS_PX / _MAX_MATCH_DISTANCE_DIAMETERS / sample.nucleus_extent, 1)
    matches = match_centres(true_centres.T * scale, predicted_centres.T * scale).astype(float)
    if sample.centres is None:
        matches = (matches + (compute_best_ious(true_labels, predicted_labels) > 0.5)) / 2
    if sample.annotated_box:
        is_in_box = are_points_in_box(predicted_centres, sample.annotated_box)
        predicted_centres = predicted_centres[:, is_in_box]
    box = sample.annotated_box or tuple(slice(0, length) for length in predicted_labels.shape)
    grid = BoxGrid.from_box_size(box, sample.nucleus_extent * _TILE_SIZE_NUCLEI)
    weighted_points = (true_centres, None), (predicted_centres, None), (true_centres, matches)
    return np.array(
        [
            np.bincount(grid.get_box_indices(points), weights, len(grid))
            for points, weights in weighted_points
        ],
        float,
    )


def find_worse_specimens(
    after: MatchCounts, before: MatchCounts, specimens: Sequence[Specimen]
) -> list[Specimen]:
    """Return the specimens whose count error is significantly larger in `after` than in `before`.

    The images of `after` and `before` are the samples of `specimens`, in order. The null hypothesis
    is that each tile's change in count is as likely to have the opposite sign.
    """
    true, predicted_before, _ = before.counts
    predicted_after = after.counts[1]
    errors_before, errors_after = (
        np.abs(np.bincount(after.image_indices, predicted - true))
        for predicted in (predicted_before, predicted_after)
    )
    image_variances = np.bincount(after.image_indices, (predicted_after - predicted_before) ** 2)
    specimen_indices = np.arange(len(specimens)).repeat(list(map(len, specimens)))
    increases = np.bincount(specimen_indices, errors_after - errors_before)
    standard_errors = np.sqrt(np.bincount(specimen_indices, image_variances))
    is_worse = increases > NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL) * standard_errors
    return list(compress(specimens, is_worse))


def is_significantly_better(after: MatchCounts, before: MatchCounts) -> bool:
    """Return whether `after` outscores `before` in a paired bootstrap over tiles.

    Better outlines never compensate for a larger count error.
    """
    rng = np.random.default_rng(0)
    gains = [
        after.compute_selection_score(weights) - before.compute_selection_score(weights)
        for weights in rng.exponential(size=(_BOOTSTRAP_COUNT, len(after.image_indices)))
    ]
    return bool(
        after.compute_selection_score() > before.compute_selection_score() + _MIN_SCORE_GAIN
        and np.quantile(gains, _SIGNIFICANCE_LEVEL) > 0
        and after.compute_f1_and_count_error()[1] <= before.compute_f1_and_count_error()[1]
    )
