"""Detection and removal of stripes, such as light-sheet shadows and camera row noise.

A stripe causes the same intensity difference between neighbouring lines along their whole length,
whereas nuclei cause differences only locally.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float32, Real

_MIN_PLANE_SIZE_PX = 32
_SAMPLE_SIZE_PX = 192  # detection uses this many lines, each twice this long
_LAG_PX = 3  # the distance between compared lines, since wide stripes have small gradients
_MAX_RESIDUAL_RATIO = 0.85  # of the residual along the stripes to that along the other axis
_MIN_EXPLAINED_RATIO = 2.5  # of the fraction explained along the stripes to that along the other
_HIGH_PASS_SIGMA_PX = 16.0  # local normalization removes wider stripes


def _compute_line_medians(
    differences: Float32[np.ndarray, "*lines length"],
) -> Float32[np.ndarray, "*lines 1"]:
    rank = differences.shape[-1] // 2
    return np.partition(differences, rank, axis=-1)[..., rank : rank + 1]


def _measure_residual_fraction(planes: Sequence[np.ndarray]) -> float:
    """Return the fraction of the row differences' lower quartile that stripes do not explain."""
    quartile_sums = np.zeros(2)
    for plane in planes:
        lines = plane[:_SAMPLE_SIZE_PX, : _SAMPLE_SIZE_PX * 2]
        lines = cv2.resize(lines, (len(lines[0]) // 4, len(lines)), interpolation=cv2.INTER_AREA)
        differences = (lines[_LAG_PX:] - lines[:-_LAG_PX])[::2]
        residuals = differences - _compute_line_medians(differences)
        magnitudes = np.abs([differences, residuals]).reshape(2, -1)
        rank = magnitudes.shape[1] // 4
        quartile_sums += np.partition(magnitudes, rank)[:, rank]
    return float(quartile_sums[1] / quartile_sums[0]) if quartile_sums[0] else 1


def detect_stripe_axis(planes: Sequence[Float32[np.ndarray, "_y _x"]]) -> int | None:
    """Return the axis along which stripes run in `planes` (1 for y, 2 for x), or None.

    A pattern along both axes, such as a lattice of nuclei, does not count as stripes.
    """
    planes = [plane for plane in planes if min(plane.shape) >= _MIN_PLANE_SIZE_PX]
    residual_x = _measure_residual_fraction(planes)
    residual_y = _measure_residual_fraction([plane.T for plane in planes])
    lower = min(residual_x, residual_y)
    higher = min(max(residual_x, residual_y), 1)
    if lower > _MAX_RESIDUAL_RATIO * higher or 1 - lower < _MIN_EXPLAINED_RATIO * (1 - higher):
        return None
    return 2 if residual_x < residual_y else 1


def remove_stripes(volume: Real[np.ndarray, "z y x"], axis: int | None) -> np.ndarray:
    """Subtract each plane's stripes along `axis`. Zeros are preserved, as they may be padding."""
    if axis is None or min(volume.shape[1:]) < _MIN_PLANE_SIZE_PX:
        return volume
    lines = volume.astype(np.float32).swapaxes(axis, 2)
    sampled = lines[..., :: lines.shape[2] // 128 + 1]
    previous = np.concatenate([sampled[:, :1], sampled[:, :-1]], axis=1)
    differences = (sampled - previous) * (sampled != 0) * (previous != 0)
    profiles = _compute_line_medians(differences)[..., 0].cumsum(1)
    profiles -= cv2.GaussianBlur(profiles, (0, 1), _HIGH_PASS_SIGMA_PX)
    return np.where(lines == 0, 0, lines - profiles[..., None]).swapaxes(axis, 2)
