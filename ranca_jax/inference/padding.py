"""Padding of working voxels to one of the few shapes that the networks are compiled for."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Real

from ranca_jax.config import ModelConfig
from ranca_jax.geometry import ceil_div
from ranca_jax.inference.intensity import IntensityStatistics, has_signal
from ranca_jax.inference.normalize import WINDOW_RADIUS_PLANES

_MIN_NORMALIZED_SIGNAL = 0.1  # a normalized plane that stays below this contains no nucleus
_UPLOAD_DTYPES = (np.uint16, np.float32)  # any other dtype is converted to float32 on the host


class PaddedInput(NamedTuple):
    """A slab's working voxels, padded by repeating the image's edge."""

    voxels: Real[np.ndarray, "z y x"]  # a 2D image, or a slab with margin planes at each end
    valid_planes: Bool[np.ndarray, " z"]  # which planes contain image data
    extent: tuple[int, int]  # the row and column counts of the image, without padding
    active_passes: Bool[np.ndarray, " passes"]  # which passes are requested and have signal


def get_margin_plane_count(config: ModelConfig) -> int:
    """Return the extra planes that normalization and the networks need at each end of a slab."""
    return config.neighbours + WINDOW_RADIUS_PLANES


def _pad_with_edge(volume: np.ndarray, z_offset: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of `shape` that has `volume` at (`z_offset`, 0, 0), and repeats its edge."""
    padded = np.empty(shape, volume.dtype if volume.dtype in _UPLOAD_DTYPES else np.float32)
    plane_count, row_count, column_count = volume.shape
    planes = padded[z_offset : z_offset + plane_count]
    planes[:, :row_count, :column_count] = volume
    planes[:, :row_count, column_count:] = planes[:, :row_count, column_count - 1 : column_count]
    planes[:, row_count:] = planes[:, row_count - 1 : row_count]
    padded[:z_offset] = planes[0]
    padded[z_offset + plane_count :] = planes[-1]
    return padded


def pad_to_compiled_shape(
    config: ModelConfig,
    statistics: IntensityStatistics,
    volume: Real[np.ndarray, "z y x"],
    output_planes: slice | None,
    padded_shape: tuple[int, int],
    pass_count: int,
) -> PaddedInput:
    """Pad a slab for the device, and find which of its passes have signal.

    Args:
        config: The model's config.
        statistics: The whole image's intensity statistics.
        volume: Working voxels, including the margin planes that the image has.
        output_planes: The planes of `volume` to predict, or None for a 2D image.
        padded_shape: The row and column counts after padding.
        pass_count: The number of passes in a 3D slab. `output_planes` must fit in them.

    Returns:
        The padded slab. If no pass is active, its `voxels` are `volume` without padding.
    """
    planes_per_pass = config.backbone.planes
    margin = get_margin_plane_count(config)
    if output_planes is None:
        output_planes = slice(0, 1)
        planes_per_pass = pass_count = 1
        margin = 0
    active_passes = np.zeros(pass_count, bool)
    min_contrast = _MIN_NORMALIZED_SIGNAL * config.contrast_share * statistics.contrast
    for index in range(ceil_div(output_planes.stop - output_planes.start, planes_per_pass)):
        planes = volume[output_planes][index * planes_per_pass : (index + 1) * planes_per_pass]
        active_passes[index] = not config.skips_background or any(
            has_signal(plane, min_contrast) for plane in planes
        )
    z_offset = margin - output_planes.start
    z = np.arange(pass_count * planes_per_pass + 2 * margin)
    valid_planes = (z >= z_offset) & (z < z_offset + len(volume))
    shape = (len(z), *padded_shape)
    voxels = _pad_with_edge(volume, z_offset, shape) if active_passes.any() else volume
    return PaddedInput(voxels, valid_planes, volume.shape[1:], active_passes)
