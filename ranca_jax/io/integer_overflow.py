"""Detection of uint16 intensities that were stored as int16, so that the brightest are negative."""

from dataclasses import replace

import numpy as np

from ranca_jax.io.image_source import Volume

_SAMPLED_VOXEL_COUNT = 2**25
_MAX_CROP_SIZE_PX = 4096
_MAX_WRAPPED_VALUE = -(2**14)  # values up to 49,152 wrap to this or less
_MIN_NOISE_VALUE = -(2**10)  # background subtraction leaves negative values above this


def _count_negative_values(plane: np.ndarray) -> np.ndarray:
    """Return the counts of wrapped values, negative noise, negative values and all values.

    The first omits -32768, a fill value, and the second omits -1, a saturated pixel.
    """
    negatives = plane[plane < 0]
    is_wrapped = (negatives > np.iinfo(np.int16).min) & (negatives <= _MAX_WRAPPED_VALUE)
    is_noise = (negatives > _MIN_NOISE_VALUE) & (negatives < -1)
    return np.array([is_wrapped.sum(), is_noise.sum(), negatives.size, plane.size])


def correct_overflow(volume: Volume) -> Volume:
    """Return `volume` as uint16 if it is int16, and its negative values are wrapped bright ones.

    They are if most values are positive, and more negative ones are extreme than are near 0.
    A large volume is judged by the central crops of evenly spaced planes.
    """
    if volume.dtype != np.int16:
        return volume
    plane_count, height, width = volume.shape
    starts = (max(length - _MAX_CROP_SIZE_PX, 0) // 2 for length in (height, width))
    crop = [slice(start, start + _MAX_CROP_SIZE_PX) for start in starts]
    crop_area = min(height, _MAX_CROP_SIZE_PX) * min(width, _MAX_CROP_SIZE_PX)
    step = max(plane_count * crop_area // _SAMPLED_VOXEL_COUNT, 1)
    planes = (
        volume[slice(z, z + 1), *crop] for z in range(step // 2 % plane_count, plane_count, step)
    )
    wrapped_count, noise_count, negative_count, total_count = np.sum(
        list(map(_count_negative_values, planes)), axis=0
    )
    is_wrapped = wrapped_count > noise_count and negative_count < total_count / 2
    return replace(volume, is_unsigned=bool(is_wrapped))
