"""Interpolation of the thin lines of zeros that some stitchers leave between tiles."""

import cv2
import numpy as np
from jaxtyping import Bool, Real

_MAX_WIDTH_PX = 12
_MIN_LENGTH_PX = 33
# Around a line, the other zeros must be rarer than this. Otherwise zero is just a dark pixel.
_MAX_ZERO_FRACTION = 0.05


def find_zero_lines(plane: Real[np.ndarray, "y x"]) -> Bool[np.ndarray, "y x"]:
    """Return the pixels of thin horizontal and vertical lines of zeros."""

    def apply_opening(mask: np.ndarray, *shape: int) -> np.ndarray:
        return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones(shape, np.uint8))

    zeros = (plane == 0).view(np.uint8)
    if np.count_nonzero(zeros) < _MIN_LENGTH_PX:
        return np.zeros(plane.shape, bool)
    thin = zeros - apply_opening(zeros, _MAX_WIDTH_PX + 1, _MAX_WIDTH_PX + 1)
    lines = apply_opening(thin, 1, _MIN_LENGTH_PX) | apply_opening(thin, _MIN_LENGTH_PX, 1)
    zero_density = cv2.blur((zeros - lines) * np.uint8(255), (_MIN_LENGTH_PX,) * 2)
    return lines.view(bool) & (zero_density < 255 * _MAX_ZERO_FRACTION)


def fill_zero_lines(volume: Real[np.ndarray, "z y x"]) -> np.ndarray:
    """Return `volume` with each line of zeros interpolated from the pixels on both sides."""
    filled = volume.astype(np.float32)
    for plane in filled:
        if (lines := find_zero_lines(plane)).any():
            # The kernel is a sum of two, so that the nearest pixels dominate where there are any.
            total, weight = (
                cv2.GaussianBlur(values, (0, 0), 1)
                + 0.1 * cv2.GaussianBlur(values, (0, 0), _MAX_WIDTH_PX / 3)
                for values in (plane, (plane != 0).astype(np.float32))
            )
            plane[lines] = total[lines] / np.maximum(weight[lines], 1e-9)
    return filled
