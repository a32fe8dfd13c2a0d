"""Intensity normalization on the device, by the local minimum and maximum or by the mean."""

from functools import cache, partial, reduce
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from ranca_jax.config import ModelConfig
from ranca_jax.inference.intensity import CELL_PX, WINDOW_CELLS, IntensityStatistics
from ranca_jax.networks.layers import PADDING_VALUE

WINDOW_RADIUS_PLANES = 2
SMOOTHING_CELLS = 7
NOISE_FLOOR = 10  # the minimum local range, in standard deviations of the noise
CLIP_RANGE = (-1, 3)


class NormalizationParameters(NamedTuple):
    """The scalars that `normalize_intensity` needs, derived from `IntensityStatistics`."""

    divisor: np.float32  # for normalization by the mean
    min_range: np.float32  # prevents noise from being amplified until it resembles nuclei
    range_offset: np.float32  # keeps objects that are dim for this image somewhat dim
    zero_is_padding: np.bool_

    @classmethod
    def from_statistics(
        cls, statistics: IntensityStatistics, config: ModelConfig
    ) -> NormalizationParameters:
        min_range = max(NOISE_FLOOR * statistics.noise, 1e-4 * abs(statistics.mean), 1e-30)
        return cls(
            divisor=np.float32(statistics.mean or 1),
            min_range=np.float32(min_range),
            range_offset=np.float32(config.contrast_share * statistics.contrast),
            zero_is_padding=np.bool_(statistics.zero_is_padding),
        )


def _reduce_window(combine: Any, values: Array, size: int, axes: tuple[int, ...]) -> Array:
    """Reduce a centred window of `size` with `combine`, along each of `axes` in turn."""
    for axis in axes:
        pad_widths = [(size // 2 * (index == axis),) * 2 for index in range(values.ndim)]
        padded = jnp.pad(values, pad_widths, mode="edge")
        length = values.shape[axis]
        shifted = [
            jax.lax.slice_in_dim(padded, shift, shift + length, axis=axis) for shift in range(size)
        ]
        # Without the barrier, XLA recomputes the first axis for each shift along the second.
        values = jax.lax.optimization_barrier(reduce(combine, shifted))
    return values


@cache
def _get_smoothing_matrix(cell_count: int) -> np.ndarray:
    """Return the matrix that applies a box filter to a line of cells."""
    return cv2.blur(np.eye(cell_count, dtype=np.float32), (1, SMOOTHING_CELLS))


@cache
def _get_upsampling_matrix(cell_count: int) -> np.ndarray:
    """Return the matrix that linearly interpolates a line of cells to pixels."""
    return cv2.resize(np.eye(cell_count, dtype=np.float32), None, fx=1, fy=CELL_PX)


def _apply_separable(cells: Array, y_matrix: np.ndarray, x_matrix: np.ndarray) -> Array:
    # Full precision is needed because an intensity offset may be much larger than the signal.
    matmul = partial(jnp.matmul, precision="highest")
    return matmul(y_matrix[None], matmul(cells, x_matrix.T[None]))


def _upsample_cells(cells: Float[Array, "z row column"]) -> Float[Array, "z row offset x"]:
    """Interpolate cells linearly to pixels. Along y, XLA fuses this into the next operation."""
    matrix = _get_upsampling_matrix(cells.shape[2])
    rows = jnp.matmul(
        jnp.pad(cells, [(0, 0), (1, 1), (0, 0)], "edge"), matrix.T[None], precision="highest"
    )
    weights = _get_upsampling_matrix(3)[None, None, CELL_PX : 2 * CELL_PX]
    above, middle, below = rows[:, :-2, None], rows[:, 1:-1, None], rows[:, 2:, None]
    return middle + weights[..., :1] * (above - middle) + weights[..., 2:] * (below - middle)


def _normalize_locally(
    volume: Float[Array, "z y x"], parameters: NormalizationParameters
) -> Float[Array, "z y x"]:
    """Map the smoothed local minimum to 0, and the local maximum to about 1."""
    row_count, column_count = (length // CELL_PX for length in volume.shape[1:])
    cell_rows = volume.reshape(len(volume), row_count, CELL_PX, -1)
    row_sums = reduce(jnp.add, jnp.unstack(cell_rows, axis=2))
    cells = jax.lax.optimization_barrier(
        reduce(jnp.add, (row_sums[..., offset::CELL_PX] for offset in range(CELL_PX)))
    )
    cells /= CELL_PX**2
    is_padding = _reduce_window(jnp.maximum, (cells == 0) & parameters.zero_is_padding, 3, (1, 2))
    high = _reduce_window(jnp.maximum, cells, WINDOW_CELLS, (1, 2))
    low = _reduce_window(jnp.minimum, jnp.where(is_padding, jnp.inf, cells), WINDOW_CELLS, (1, 2))
    smoothing = _get_smoothing_matrix(row_count), _get_smoothing_matrix(column_count)
    low = _apply_separable(jnp.minimum(low, high), *smoothing)
    # The range includes nearby planes, so that the blur above a nucleus is not amplified into one.
    local_range = _reduce_window(jnp.maximum, high - low, 2 * WINDOW_RADIUS_PLANES + 1, (0,))
    local_range = _apply_separable(local_range, *smoothing)
    gain = 1 / (jnp.maximum(local_range, parameters.min_range) + parameters.range_offset)
    normalized = (cell_rows - _upsample_cells(low)) * _upsample_cells(gain)
    normalized = jnp.clip(normalized, *CLIP_RANGE).reshape(volume.shape)
    return jnp.where((volume == 0) & parameters.zero_is_padding, PADDING_VALUE, normalized)


@partial(jax.jit, static_argnums=0)
def normalize_intensity(
    method: str,
    volume: Real[Array, "z y x"],
    valid_planes: Bool[Array, " z"],
    parameters: NormalizationParameters,
) -> Float[Array, "z y x"]:
    """Normalize working voxels for the networks.

    Args:
        method: "local" or "mean", as in `ModelConfig.normalisation`.
        volume: Working voxels, whose height and width are multiples of `CELL_PX`.
        valid_planes: Which planes contain image data.
        parameters: The whole image's normalization parameters.

    Returns:
        The float32 input of the networks, which is zero outside `valid_planes`.
    """
    volume = volume.astype(jnp.float32)
    normalized = (
        _normalize_locally(volume, parameters) if method == "local" else volume / parameters.divisor
    )
    return jnp.where(valid_planes[:, None, None], normalized, 0)
