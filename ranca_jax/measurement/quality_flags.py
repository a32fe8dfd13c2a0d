"""Quality flags: conditions under which an image's count may be unreliable."""

from collections.abc import Mapping

import cv2
import numpy as np

from ranca_jax.inference.parameters import Calibration
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.run_length import RunLengthLabels

QualityStatistics = Mapping[str, float]  # sums over sampled pixels, additive over blocks

# These keys are stored in block files. In order: the counts of pixels in nuclei, of bright pixels
# away from nuclei and of saturated pixels in nuclei, and the gradient sums over the nuclei's edges
# at a fine and a coarse scale.
_STATISTIC_KEYS = ("inside", "unclaimed", "saturated", "fine", "coarse")
_SAMPLES_PER_DIAMETER = 12
_PLANE_STRIDE = 8
_MAX_DIAMETER_DISAGREEMENT_OCTAVES = 0.6
_MIN_DIAMETER_PX = 3.3
# About one in twenty accurately counted 2D images exceeds this. Volumes have the additional
# uncertainty of where nuclei end in z.
_MAX_MEAN_UNCERTAINTY_2D = 0.08
_MAX_MEAN_UNCERTAINTY_3D = 0.11
_UNRESOLVED_UNCERTAINTY = 0.3
_MAX_UNRESOLVED_FRACTION = 0.2
_MAX_UNSEGMENTED_RATIO = 0.3
_MAX_SATURATED_FRACTION = 0.25
_MIN_SHARPNESS = 0.213  # the fine gradient over the coarse gradient; a linear ramp has 1/6
_MAX_OUTSIDE_FRACTION = 0.2
# An atlas fits worse than a study's typical one if it exceeds both of these.
_MAX_OUTSIDE_RATIO = 3
_MAX_OUTSIDE_EXCESS = 0.05

ATLAS_FLAG = "poor atlas fit"
SEAM_FLAG = "seam does not fit"
OVERLAP_FLAG = "overlapping tiles"
MARKER_SHIFT_FLAG = "marker shifted"
FLAG_DESCRIPTIONS = {
    "empty": "no nucleus was found",
    "size uncertain": "check the outlines, and pass --diameter if they are wrong",
    "nuclei unresolved": "many nuclei are too small or too densely packed to be separated",
    "bright area left unsegmented": "an area as bright as the nuclei has no outlines",
    "low confidence": "the model's uncertainty is high for many nuclei",
    "blur": "the nuclei are out of focus",
    "saturation": "many nuclei are saturated, which hides the boundaries between them",
    ATLAS_FLAG: "many nuclei are outside every region, so check the atlas's registration",
    SEAM_FLAG: "two tiles disagree in their overlap, so nuclei there may be missed or doubled",
    OVERLAP_FLAG: "nuclei in the overlaps are counted twice, so pass --tiles metadata",
    MARKER_SHIFT_FLAG: "a marker lies over a quarter of a nucleus off, so align the channels",
}


def compute_quality_statistics(
    image: np.ndarray, runs: RunLengthLabels, diameter_px: float
) -> dict[str, float]:
    """Compute the `QualityStatistics` of a subsample of the planes and pixels of `image`.

    Args:
        image: the nuclear channel before normalization, as (z, y, x).
        runs: the nuclei, in the coordinates of `image`.
        diameter_px: the typical nucleus diameter, which sets the in-plane stride.

    Returns:
        The sum for each key in `_STATISTIC_KEYS`.
    """
    stride = max(round(diameter_px / _SAMPLES_PER_DIAMETER), 1)
    kernel = np.ones((3, 3), np.uint8)
    totals = np.zeros(len(_STATISTIC_KEYS))
    for z in range(min(len(image), _PLANE_STRIDE) // 2, len(image), _PLANE_STRIDE):
        plane = np.nan_to_num(image[z, ::stride, ::stride].astype(np.float32), posinf=0, neginf=0)
        labels = np.zeros((1, *image.shape[1:]), np.int32)
        runs.translate(np.array([-z, 0, 0])).rasterize(labels)
        mask = labels[0, ::stride, ::stride] > 0
        if mask.sum() < 10:
            continue
        intensities = plane[mask]
        dilated_mask = cv2.dilate(mask.view(np.uint8), kernel) > 0
        edge_mask = dilated_mask & ~(cv2.erode(mask.view(np.uint8), kernel) > 0)
        median = np.median(intensities[:: len(intensities) // 2000 + 1])
        maximum = intensities.max()
        saturated_count = np.count_nonzero(intensities == maximum) * (intensities.min() < maximum)
        unsegmented_count = np.count_nonzero(plane[~dilated_mask] > median)
        smoothed = cv2.blur(plane, (2, 2))
        gradient_sums = [
            cv2.morphologyEx(smoothed, cv2.MORPH_GRADIENT, element)[edge_mask].sum()
            for element in (np.ones((2, 2), np.uint8), np.ones((7, 7), np.uint8))
        ]
        totals += np.array([len(intensities), unsegmented_count, saturated_count, *gradient_sums])
    return dict(zip(_STATISTIC_KEYS, totals.tolist(), strict=True))


def find_quality_flags(
    calibration: Calibration | None, sample: Columns, statistics: QualityStatistics
) -> list[str]:
    """Return the keys of `FLAG_DESCRIPTIONS` that apply to an image.

    Args:
        calibration: the image's calibration, or None for imported labels.
        sample: a sample of the nucleus table, before any filter.
        statistics: the sum of `compute_quality_statistics` over the image's blocks.
    """
    if not len(sample["y_px"]):
        return ["empty"]
    if calibration is None:
        return []
    diameter_px = calibration.diameter_px
    alternative_px = calibration.other_px
    foreground_count, unsegmented_count, saturated_count, fine_gradient, coarse_gradient = (
        statistics.get(key, 0) for key in _STATISTIC_KEYS
    )
    foreground_count = max(foreground_count, 1)
    uncertainty = sample.get("doubt", np.zeros(1))
    max_uncertainty = _MAX_MEAN_UNCERTAINTY_3D if calibration.planes else _MAX_MEAN_UNCERTAINTY_2D
    is_diameter_ambiguous = (
        diameter_px
        and alternative_px
        and abs(np.log2(alternative_px / diameter_px)) > _MAX_DIAMETER_DISAGREEMENT_OCTAVES
    )
    is_too_small = diameter_px and diameter_px < _MIN_DIAMETER_PX
    unresolved_fraction = np.mean(uncertainty > _UNRESOLVED_UNCERTAINTY)
    has_unsegmented_area = unsegmented_count > _MAX_UNSEGMENTED_RATIO * foreground_count
    conditions = {
        "size uncertain": calibration.is_unsized or is_diameter_ambiguous,
        "nuclei unresolved": is_too_small or unresolved_fraction > _MAX_UNRESOLVED_FRACTION,
        "bright area left unsegmented": has_unsegmented_area,
        "low confidence": uncertainty.mean() > max_uncertainty,
        "blur": fine_gradient < _MIN_SHARPNESS * coarse_gradient,
        "saturation": saturated_count > _MAX_SATURATED_FRACTION * foreground_count,
    }
    return [flag for flag, is_met in conditions.items() if is_met]


def find_atlas_flags(
    outside_fraction: float | None, typical_fraction: float | None = None
) -> list[str]:
    """Return `[ATLAS_FLAG]` if an image's atlas fits badly, or else an empty list.

    Args:
        outside_fraction: the fraction of its nuclei that are in no region; None without an atlas.
        typical_fraction: the median of that fraction in the image's study, if it is in one.
    """
    limit = _MAX_OUTSIDE_FRACTION
    if typical_fraction is not None:
        relative_limit = _MAX_OUTSIDE_RATIO * typical_fraction
        limit = min(limit, max(relative_limit, typical_fraction + _MAX_OUTSIDE_EXCESS))
    return [ATLAS_FLAG] if outside_fraction is not None and outside_fraction > limit else []
