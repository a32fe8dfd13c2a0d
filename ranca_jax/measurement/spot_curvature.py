"""The curvature of a channel at a focus, which tells a peak from a ridge or an edge."""

import cv2
import numpy as np

from ranca_jax.numba_jit import numba_jit

_RADIUS_VOXELS = 3
_FINITE_DIFFERENCES = np.array([[0, 1, 0], [0.5, 0, -0.5], [1, -2, 1]])  # by order
_SMOOTHING_WIDTHS = 0.75  # more smoothing would make the corner of a stained area a peak


def create_derivative_kernels(width_planes: float, width_px: float) -> np.ndarray:
    """Return the (axis, order, tap) kernels of derivatives 0 to 2, in units of these widths.

    `width_planes` is 0 for a single plane.
    """
    kernels = np.zeros((3, 3, 2 * _RADIUS_VOXELS + 1), np.float32)
    for axis, width in enumerate((width_planes, width_px, width_px)):
        sigma = max(_SMOOTHING_WIDTHS * width, 0.01)
        # Along z, the kernels stay within the two planes that a block reads around a nucleus.
        tap_count = 2 * _RADIUS_VOXELS - (1 if axis else 3)
        gaussian = np.pad(cv2.getGaussianKernel(tap_count, sigma).ravel(), int(not axis))
        for order, difference in enumerate(_FINITE_DIFFERENCES):
            kernels[axis, order] = np.convolve(gaussian, difference) * width**order
    return kernels


@numba_jit
def compute_derivatives(image: np.ndarray, focus: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """Return the second derivatives of `image` at `focus`, indexed by (z, y, x) order."""
    derivatives = np.zeros((3, 3, 3))
    row_sums = np.zeros(3)
    for k in range(kernels.shape[2]):
        if not (kernels[0, 0, k] or kernels[0, 2, k]):
            continue
        z = min(max(int(focus[0] + 0.5) + k - _RADIUS_VOXELS, 0), image.shape[0] - 1)
        for j in range(kernels.shape[2]):
            y = min(max(int(focus[1] + 0.5) + j - _RADIUS_VOXELS, 0), image.shape[1] - 1)
            row_sums[:] = 0
            for i in range(kernels.shape[2]):
                x = min(max(int(focus[2] + 0.5) + i - _RADIUS_VOXELS, 0), image.shape[2] - 1)
                for order in range(3):
                    row_sums[order] += kernels[2, order, i] * image[z, y, x]
            for z_order in range(3):
                for y_order in range(3 - z_order):
                    weight = kernels[0, z_order, k] * kernels[1, y_order, j]
                    x_order = 2 - z_order - y_order
                    derivatives[z_order, y_order, x_order] += weight * row_sums[x_order]
    return derivatives


@numba_jit
def is_concave(derivatives: np.ndarray, min_curvature: float, is_2d: bool) -> bool:
    """Return whether the intensity curves down by over `min_curvature` in every direction."""
    zz = -derivatives[2, 0, 0] - min_curvature
    yy = -derivatives[0, 2, 0] - min_curvature
    xx = -derivatives[0, 0, 2] - min_curvature
    zy, zx, yx = -derivatives[1, 1, 0], -derivatives[1, 0, 1], -derivatives[0, 1, 1]
    # Sylvester's criterion for a positive definite matrix.
    plane_minor = yy * xx - yx**2
    determinant = zz * plane_minor + 2 * zy * zx * yx - yy * zx**2 - xx * zy**2
    return bool(xx > 0 and plane_minor > 0 and (is_2d or determinant > 0))
