"""Detection of files that are the planes of one volume, where their names do not indicate it."""

import re
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import Volume
from ranca_jax.io.read.stack import read_plane

_MIN_PLANE_COUNT = 4
_CROP_SIZE_PX = 384
# The range of the correlation between adjacent planes. Above the maximum, the files are copies.
_MIN_CORRELATION = 0.3
_MAX_CORRELATION = 0.999


def _read_bandpass_crop(path: Path) -> np.ndarray:
    """Return a plane's central crop as a unit vector.

    The band-pass filter removes noise, and the illumination pattern that any two fields share.
    """
    volume = Volume(read_plane(path))
    starts = (max(length - _CROP_SIZE_PX, 0) // 2 for length in volume.shape[1:])
    crop = volume[slice(0, 1), *(slice(start, start + _CROP_SIZE_PX) for start in starts)][0]
    crop = np.nan_to_num(crop.astype(np.float32), posinf=0, neginf=0)
    filtered = (cv2.blur(crop, (3, 3)) - cv2.blur(crop, (31, 31))).ravel()
    return filtered / (np.linalg.norm(filtered) + 1e-12)


def is_likely_stack(paths: Sequence[Path]) -> bool:
    """Return whether the names in `paths` differ only in digits, and adjacent images correlate."""
    names_without_digits = {re.sub(r"\d+", "", path.name) for path in paths}
    if len(paths) < _MIN_PLANE_COUNT or len(names_without_digits) > 1:
        return False
    middle = len(paths) // 2
    try:
        previous, current, following = map(_read_bandpass_crop, paths[middle - 1 : middle + 2])
    except RancaError:  # reported later, when the file is processed
        return False
    return all(
        len(adjacent) == len(current) and _MIN_CORRELATION < adjacent @ current < _MAX_CORRELATION
        for adjacent in (previous, following)
    )
