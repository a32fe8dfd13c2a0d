"""Scalar distributions, smooth random fields, and the Gaussian blur that generates the fields."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float32

Voxels = Float32[np.ndarray, "z y x"]
Shape = Sequence[int] | np.ndarray
Sigmas = Sequence[float] | np.ndarray  # (z, y, x), in voxels

# A blur with a larger sigma is computed on a downsampled grid.
_MAX_FULL_RESOLUTION_SIGMA_PX = 3.0


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a value between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def bernoulli(rng: np.random.Generator, probability: float) -> bool:
    """Return True with the given `probability`."""
    return bool(rng.random() < probability)


def _resize_planes(volume: Voxels, plane_shape: Shape, interpolation: int) -> Voxels:
    if volume.shape[1:] == tuple(plane_shape):
        return volume
    size_xy = (int(plane_shape[1]), int(plane_shape[0]))
    return np.stack([cv2.resize(plane, size_xy, interpolation=interpolation) for plane in volume])


def _get_downsampled_shape(shape: Shape, sigmas: Sigmas) -> np.ndarray:
    """Return the (y, x) shape of the grid on which a volume of `shape` is blurred by `sigmas`."""
    factors = np.maximum(2 * np.asarray(sigmas[1:]) / _MAX_FULL_RESOLUTION_SIGMA_PX, 1)
    factors[factors < 2] = 1
    return np.maximum(np.ceil(shape[1:] / factors), np.minimum(shape[1:], 3)).astype(int)


def _blur_and_upsample(volume: Voxels, sigmas: Sigmas, shape: Shape) -> Voxels:
    """Blur the downsampled `volume` and resize it to `shape`, in whose voxels `sigmas` is given."""
    sigma_y, sigma_x = np.asarray(sigmas[1:]) * volume.shape[1:] / np.asarray(shape[1:]) + 1e-3
    volume = np.stack(
        [cv2.GaussianBlur(plane, (0, 0), sigma_x, sigmaY=sigma_y) for plane in volume]
    )
    if len(volume) > 1 and sigmas[0] > 0:
        z_offsets = np.arange(len(volume))[:, None] - np.arange(len(volume))
        weights = np.exp(-0.5 * (z_offsets / sigmas[0]) ** 2) * (np.abs(z_offsets) <= 4 * sigmas[0])
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        volume = np.tensordot(weights, volume, 1)
    return _resize_planes(volume, shape[1:], cv2.INTER_CUBIC)


def blur(volume: Voxels, sigmas: Sigmas) -> Voxels:
    """Return `volume` blurred by a Gaussian, at a cost that does not grow with `sigmas`."""
    plane_shape = _get_downsampled_shape(volume.shape, sigmas)
    downsampled = _resize_planes(volume, plane_shape, cv2.INTER_AREA)
    return _blur_and_upsample(downsampled, sigmas, volume.shape)


def smooth_noise(rng: np.random.Generator, shape: Shape, sigmas: Sigmas) -> Voxels:
    """Sample white noise of `shape`, blur it by `sigmas`, and scale it to mean 0 and std 1."""
    plane_shape = _get_downsampled_shape(shape, sigmas)
    white_noise = rng.standard_normal((shape[0], *plane_shape), np.float32)
    field = _blur_and_upsample(white_noise, sigmas, shape)
    field -= field.mean()
    return field / (np.sqrt(np.vdot(field, field) / field.size) + np.float32(1e-12))


def soft_step(values: np.ndarray, width: float) -> np.ndarray:
    """Map `values` through a linear ramp from 0 at `-width / 2` to 1 at `width / 2`."""
    return np.clip(0.5 + values / np.float32(width), 0, 1)
