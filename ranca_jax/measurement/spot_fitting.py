"""Least-squares fits of Gaussian foci to the residual image of one nucleus.

A focus is a row of an array, whose fields the constants below index. Positions and widths are in
voxels of the nucleus's (z, y, x) crop. A width is the standard deviation of the Gaussian.
"""

import numpy as np

from ranca_jax.numba_jit import numba_jit

# The first three fields are (z, y, x).
AMPLITUDE, WIDTH_Z, WIDTH_XY = range(3, 6)
FIELD_COUNT = 6
_SUPPORT_WIDTHS = 2.8  # the radius at which a Gaussian is truncated
_MAX_SHIFT_WIDTHS = 0.7  # in one step
_MAX_LOG_WIDTH_STEP = 0.35
# A focus is dropped if a stronger one exceeds this fraction of its amplitude at its centre.
_MAX_OVERLAP = 0.1


@numba_jit
def fill_profiles(focus: np.ndarray, shape: tuple, profiles: np.ndarray, box: np.ndarray) -> None:
    """Write the unit Gaussian of `focus` along each axis, and each axis's (start, stop)."""
    for axis in range(3):
        width = focus[WIDTH_XY if axis else WIDTH_Z]
        box[axis, 0] = max(int(np.ceil(focus[axis] - _SUPPORT_WIDTHS * width)), 0)
        box[axis, 1] = min(int(focus[axis] + _SUPPORT_WIDTHS * width) + 1, shape[axis])
        # Successive ratios of a Gaussian are geometric, which saves most calls of `exp`.
        offset = box[axis, 0] - focus[axis]
        value = np.exp(-0.5 * (offset / width) ** 2)
        ratio = np.exp(-(offset + 0.5) / width**2)
        ratio_step = np.exp(-1 / width**2)
        for index in range(box[axis, 0], box[axis, 1]):
            profiles[axis, index] = value
            value *= ratio
            ratio *= ratio_step


@numba_jit
def add_profile(
    residual: np.ndarray, profiles: np.ndarray, box: np.ndarray, amplitude: float
) -> None:
    """Add the Gaussian that `fill_profiles` wrote, times `amplitude`, to `residual`."""
    for z in range(box[0, 0], box[0, 1]):
        for y in range(box[1, 0], box[1, 1]):
            row_amplitude = amplitude * profiles[0, z] * profiles[1, y]
            for x in range(np.uint64(box[2, 0]), np.uint64(box[2, 1])):
                residual[z, y, x] += row_amplitude * profiles[2, x]


@numba_jit
def project_residual(
    residual: np.ndarray, mask: np.ndarray, profiles: np.ndarray, box: np.ndarray
) -> tuple[float, float]:
    """Return the sums of g * `residual` and of g * g, for the Gaussian g where `mask` is 1."""
    projection = squared_sum = 0.0
    for z in range(box[0, 0], box[0, 1]):
        for y in range(box[1, 0], box[1, 1]):
            row_weight = profiles[0, z] * profiles[1, y]
            for x in range(np.uint64(box[2, 0]), np.uint64(box[2, 1])):
                weight = row_weight * profiles[2, x] * mask[z, y, x]
                projection += weight * residual[z, y, x]
                squared_sum += weight * weight
    return projection, squared_sum


@numba_jit
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@numba_jit
def update_shape(
    focus: np.ndarray,
    residual: np.ndarray,
    mask: np.ndarray,
    profiles: np.ndarray,
    box: np.ndarray,
    width_limits: np.ndarray,
) -> None:
    """Take a Gauss-Newton step in the position and the widths of `focus`.

    Args:
        focus: the row to update.
        residual: the crop minus the diffuse staining and all foci, including this one.
        mask: 1 for the voxels to fit, and 0 for the others.
        profiles, box: the Gaussian of `focus`, from `fill_profiles`.
        width_limits: the (minimum, maximum) of the width along z, and of that in the plane.
    """
    total = moment_z = moment_y = moment_x = moment_zz = moment_rr = depth = 0.0
    for z in range(box[0, 0], box[0, 1]):
        offset_z = (z - focus[0]) / focus[WIDTH_Z]
        depth += profiles[0, z] ** 2
        for y in range(box[1, 0], box[1, 1]):
            offset_y = y - focus[1]
            row_total = row_x = row_xx = 0.0
            for x in range(np.uint64(box[2, 0]), np.uint64(box[2, 1])):
                value = profiles[2, x] * residual[z, y, x] * mask[z, y, x]
                row_total += value
                row_x += value * (x - focus[2])
                row_xx += value * (x - focus[2]) ** 2
            weight = profiles[0, z] * profiles[1, y]
            total += weight * row_total
            moment_z += weight * row_total * offset_z
            moment_y += weight * row_total * offset_y
            moment_x += weight * row_x
            moment_zz += weight * row_total * offset_z**2
            moment_rr += weight * (row_xx + row_total * offset_y**2)
    # The normal equations of an untruncated Gaussian are diagonal, with these closed forms.
    width = focus[WIDTH_XY]
    norm = focus[AMPLITUDE] * np.pi * width**2 * depth
    focus[1] += _clip(2 * moment_y / norm, _MAX_SHIFT_WIDTHS * width)
    focus[2] += _clip(2 * moment_x / norm, _MAX_SHIFT_WIDTHS * width)
    width *= np.exp(_clip((moment_rr / width**2 - total) / norm, _MAX_LOG_WIDTH_STEP))
    focus[WIDTH_XY] = min(max(width, width_limits[1, 0]), width_limits[1, 1])
    if len(residual) > 1:
        width = focus[WIDTH_Z]
        focus[0] += width * _clip(2 * moment_z / norm, _MAX_SHIFT_WIDTHS)
        width *= np.exp(_clip((2 * moment_zz - total) / norm, _MAX_LOG_WIDTH_STEP))
        focus[WIDTH_Z] = min(max(width, width_limits[0, 0]), width_limits[0, 1])
    for axis in range(3):
        focus[axis] = min(max(focus[axis], 0), residual.shape[axis] - 1)


@numba_jit
def is_unresolved(foci: np.ndarray, index: int, count: int) -> bool:
    """Return whether focus `index` overlaps a stronger one among the first `count` of `foci`."""
    amplitude = foci[index, AMPLITUDE]
    for other in range(count):
        squared_z = (foci[other, 0] - foci[index, 0]) ** 2
        squared_xy = (foci[other, 1] - foci[index, 1]) ** 2 + (foci[other, 2] - foci[index, 2]) ** 2
        width = foci[other, WIDTH_XY]
        if (
            other != index
            and squared_xy < 25 * width**2
            and foci[other, AMPLITUDE] * width >= amplitude * foci[index, WIDTH_XY]
        ):
            exponent = squared_z / foci[other, WIDTH_Z] ** 2 + squared_xy / width**2
            if foci[other, AMPLITUDE] * np.exp(-0.5 * exponent) > _MAX_OVERLAP * amplitude:
                return True
    return False
