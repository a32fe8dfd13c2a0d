"""Accuracy metrics for 2D and 3D labels: the paper's overlap scores, instances and counts."""

from collections import Counter
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
CENTRE_RADIUS_PX = 3


class CentreAnnotations(NamedTuple):
    """Ground truth that has only the centre of each nucleus."""

    points: Float[np.ndarray, "nucleus axis"]  # (z, y, x) or (y, x), in voxels


def renumber_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` with positive ids mapped to 1..n in order. Other values are unchanged."""
    is_foreground = labels > 0
    label_ids = labels[is_foreground]
    renumbered = np.minimum(labels, 0).astype(np.int32)
    renumbered[is_foreground] = np.searchsorted(np.unique(label_ids), label_ids) + 1
    return renumbered


def compute_best_ious(true_labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
    """Return each true nucleus's highest intersection over union with a predicted nucleus."""
    true_sizes, predicted_sizes = (
        np.bincount(labels[labels > 0], minlength=1) for labels in (true_labels, predicted_labels)
    )
    is_overlap = (true_labels > 0) & (predicted_labels > 0)
    pair_codes = (
        true_labels[is_overlap].astype(np.int64) * len(predicted_sizes)
        + predicted_labels[is_overlap]
    )
    unique_codes, intersections = np.unique(pair_codes, return_counts=True)
    true_ids, predicted_ids = np.divmod(unique_codes, len(predicted_sizes))
    unions = true_sizes[true_ids] + predicted_sizes[predicted_ids] - intersections
    best_ious = np.zeros(len(true_sizes))
    np.maximum.at(best_ious, true_ids, intersections / unions)
    return best_ious[1:]


def find_touching_nuclei(labels: np.ndarray) -> np.ndarray:
    """Return whether each nucleus is adjacent to another, including diagonally."""
    is_touching = np.zeros(labels.max(initial=0) + 1, bool)
    slices = {-1: slice(None, -1), 0: slice(None), 1: slice(1, None)}
    for offset in product((-1, 0, 1), repeat=labels.ndim):
        if offset > (0,) * labels.ndim:
            first = labels[tuple(slices[step] for step in offset)]
            second = labels[tuple(slices[-step] for step in offset)]
            is_contact = (first != second) & (first > 0) & (second > 0)
            is_touching[first[is_contact]] = True
            is_touching[second[is_contact]] = True
    return is_touching[1:]


def compute_label_centroids(labels: np.ndarray) -> np.ndarray:
    """Return the centroids of consecutive labels in voxels, with shape (nucleus count, ndim)."""
    coordinates = np.nonzero(labels > 0)
    label_ids = labels[coordinates]
    voxel_counts = np.bincount(label_ids)[1:]
    return np.stack([np.bincount(label_ids, axis)[1:] / voxel_counts for axis in coordinates], 1)


def match_centres(true_centres: np.ndarray, predicted_centres: np.ndarray) -> np.ndarray:
    """Return whether each true centre has a one-to-one match within `CENTRE_RADIUS_PX`."""
    if not (len(true_centres) and len(predicted_centres)):
        return np.zeros(len(true_centres), bool)
    from scipy import sparse, spatial

    edges = spatial.KDTree(true_centres).sparse_distance_matrix(
        spatial.KDTree(predicted_centres), CENTRE_RADIUS_PX, output_type="ndarray"
    )
    graph = sparse.csr_matrix(
        (np.ones(len(edges)), (edges["i"], edges["j"])),
        shape=(len(true_centres), len(predicted_centres)),
    )
    return np.asarray(sparse.csgraph.maximum_bipartite_matching(graph, "column") >= 0)


def _count_labels_at_points(points: np.ndarray, labels: np.ndarray) -> int:
    """Return the number of nuclei in `labels` that contain at least one of `points`."""
    voxels = np.floor(points[:, -labels.ndim :] + 0.5).astype(np.intp)
    voxels = voxels.clip(0, np.subtract(labels.shape, 1))
    return int(np.count_nonzero(np.unique(labels[tuple(voxels.T)])))


def remove_ignored(
    true_labels: np.ndarray, predicted_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both images without the ignored voxels, which are negative in `true_labels`.

    A predicted nucleus is removed entirely if more than half of it is ignored.
    """
    is_ignored = true_labels < 0
    if not is_ignored.any():
        return true_labels, predicted_labels
    label_ids = predicted_labels.ravel()
    ignored_fractions = np.bincount(label_ids, is_ignored.ravel()) / np.bincount(label_ids).clip(1)
    is_retained = (ignored_fractions[predicted_labels] <= 0.5) & ~is_ignored
    return true_labels.clip(0), renumber_labels(predicted_labels * is_retained)


def _count_centre_matches(points: np.ndarray, predicted_labels: np.ndarray) -> dict[str, float]:
    """Return one image's additive counts that depend only on the true centres `points`."""
    predicted_count = int(predicted_labels.max())
    return {
        "images": 1,
        "true": len(points),
        "predicted": predicted_count,
        "absolute_count_error": abs(predicted_count - len(points)),
        "centre_matches": match_centres(points, compute_label_centroids(predicted_labels)).sum(),
        "centre_hits": _count_labels_at_points(points, predicted_labels),
    }


def _count_matches(
    truth: np.ndarray | CentreAnnotations, predicted_labels: np.ndarray
) -> dict[str, float]:
    """Return one image's counts, which are additive over images."""
    predicted_labels = renumber_labels(predicted_labels)
    if isinstance(truth, CentreAnnotations):
        ndim = predicted_labels.ndim
        missing_axis_count = max(ndim - truth.points.shape[1], 0)
        points = np.pad(truth.points, [(0, 0), (missing_axis_count, 0)])[:, -ndim:]
        return _count_centre_matches(points, predicted_labels) | {"centre_only_images": 1}
    true_labels, predicted_labels = remove_ignored(renumber_labels(truth), predicted_labels)
    counts = _count_centre_matches(compute_label_centroids(true_labels), predicted_labels)
    best_ious = compute_best_ious(true_labels, predicted_labels)
    is_touching = find_touching_nuclei(true_labels)
    match_counts = (best_ious[:, None] > IOU_THRESHOLDS).sum(0)
    union_counts = counts["true"] + counts["predicted"] - match_counts
    average_precisions = match_counts / union_counts if union_counts[0] else np.ones(1)
    return counts | {
        "iou_matches": match_counts[0],
        "ap50": average_precisions[0],
        "map": average_precisions.mean(),
        "touching": is_touching.sum(),
        "touching_matches": (best_ious[is_touching] > 0.5).sum(),
        "true_px": np.count_nonzero(true_labels),
        "predicted_px": np.count_nonzero(predicted_labels),
        "overlap_px": np.count_nonzero((true_labels > 0) & (predicted_labels > 0)),
    }


def _compute_ratio(numerator: float, denominator: float, default: float) -> float:
    return round(float(numerator / denominator), 4) if denominator else default


def _compute_scores(counts: Counter[str]) -> dict[str, float]:
    """Convert sums of `_count_matches` to the scores that `score` returns."""
    total_px = counts["true_px"] + counts["predicted_px"]
    overlap_px = counts["overlap_px"]
    nucleus_count = counts["true"] + counts["predicted"]
    overlap_scores = {
        "dice": _compute_ratio(2 * overlap_px, total_px, 1.0),
        "jaccard": _compute_ratio(overlap_px, total_px - overlap_px, 1.0),
        "dice_fp": _compute_ratio(2 * (counts["predicted_px"] - overlap_px), total_px, 0.0),
        "dice_fn": _compute_ratio(2 * (counts["true_px"] - overlap_px), total_px, 0.0),
        "f1": _compute_ratio(2 * counts["iou_matches"], nucleus_count, 1.0),
        "ap50": _compute_ratio(counts["ap50"], counts["images"], 1.0),
        "map": _compute_ratio(counts["map"], counts["images"], 1.0),
        "touching_recall": _compute_ratio(counts["touching_matches"], counts["touching"], 0.0),
    }
    has_outlines = not counts["centre_only_images"]
    true_positive_count = counts["iou_matches" if has_outlines else "centre_hits"]
    return (overlap_scores if has_outlines else {}) | {
        "count_error": _compute_ratio(counts["absolute_count_error"], max(counts["true"], 1), 0.0),
        "centre_f1": _compute_ratio(2 * counts["centre_matches"], nucleus_count, 1.0),
        "hit_f1": _compute_ratio(2 * counts["centre_hits"], nucleus_count, 1.0),
        "precision": _compute_ratio(true_positive_count, counts["predicted"], 1.0),
        "recall": _compute_ratio(true_positive_count, counts["true"], 1.0),
        "images": counts["images"],
        "true": counts["true"],
        "found": counts["predicted"],
    }


def score_pairs(
    pairs: Iterable[tuple[np.ndarray | CentreAnnotations, np.ndarray]],
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Return the pooled scores of all `pairs` and the scores of each pair, as in `score`."""
    total_counts: Counter[str] = Counter()
    scores_by_pair = []
    for truth, predicted_labels in pairs:
        counts = Counter(_count_matches(truth, predicted_labels))
        total_counts.update(counts)
        scores_by_pair.append(_compute_scores(counts))
    return _compute_scores(total_counts), scores_by_pair


def score(pairs: Iterable[tuple[np.ndarray | CentreAnnotations, np.ndarray]]) -> dict[str, float]:
    """Score predicted labels against the ground truth, as `ranca evaluate` does.

    Args:
        pairs: a (true, predicted) pair of 2D or 3D integer label images for each image, of equal
            shape. Zero is background, and voxels that are negative in the truth are ignored.

    Returns:
        Scores pooled over all pairs and rounded to four decimals.

        - `dice`, `jaccard`: overlap of the foregrounds. `dice_fp` and `dice_fn` are the false
          positive and false negative voxels, as a fraction of the mean foreground size.
        - `f1`, `precision`, `recall`: of nuclei matched at an intersection over union (IoU)
          above 0.5. `touching_recall` is the recall of the nuclei that touch another.
        - `ap50`, `map`: the mean over images of TP / (TP + FP + FN), at an IoU of 0.5 and
          averaged over IoUs from 0.5 to 0.95.
        - `centre_f1`: F1 of centroids matched within 3 voxels. `hit_f1`: F1 where a predicted
          nucleus is correct if it contains a true centroid.
        - `count_error`: the sum of the images' absolute count errors, over the true count.
        - `images`, `true`, `found`: the numbers of images, true nuclei and predicted nuclei.

    >>> true_labels = np.array([[1, 1, 0, 2, 2]])
    >>> predicted_labels = np.array([[7, 7, 0, 0, 0]])
    >>> scores = score([(true_labels, predicted_labels)])
    >>> scores["precision"], scores["recall"]
    (1.0, 0.5)
    """
    return score_pairs(pairs)[0]
