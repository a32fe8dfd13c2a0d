"""The diffuse staining of one nucleus, as a smooth field in each plane of its (z, y, x) crop."""

import numpy as np

from ranca_jax.numba_jit import numba_jit

_PLANE_STEP_PX = 1.0  # the in-plane distance that a step along z counts as
_MAX_FALLOFF_SCALE = 0.7


@numba_jit
def compute_edge_distances(mask: np.ndarray) -> np.ndarray:
    """Return each voxel's in-plane distance, in pixels, from the zeros of `mask`.

    The outermost rows and columns count as zeros.
    """
    distances = np.zeros(mask.shape, np.float32)
    _, height, width = mask.shape
    # The two passes of a chamfer transform.
    for z in range(len(mask)):
        for step in (1, -1):
            for row in range(1, height - 1):
                y = row if step > 0 else height - 1 - row
                for column in range(1, width - 1):
                    x = column if step > 0 else width - 1 - column
                    if mask[z, y, x]:
                        straight = min(distances[z, y - step, x], distances[z, y, x - step])
                        diagonal = min(distances[z, y - step, x - 1], distances[z, y - step, x + 1])
                        distance = min(straight + np.float32(1), diagonal + np.float32(1.4))
                        if step > 0 or distance < distances[z, y, x]:
                            distances[z, y, x] = distance
    return distances


@numba_jit
def create_tent_weights(length: int, spacing_px: float) -> np.ndarray:
    """Return the (node, pixel) weights of linear interpolation between evenly spaced nodes."""
    interval_count = max(int((length - 1) / spacing_px + 0.5), 1)
    weights = np.zeros((interval_count + 1, length), np.float32)
    for node in range(interval_count + 1):
        for index in range(length):
            weights[node, index] = max(1 - abs(index * interval_count / (length - 1) - node), 0)
    return weights


@numba_jit
def subtract_smooth_field(
    residual: np.ndarray, mask: np.ndarray, weights_y: np.ndarray, weights_x: np.ndarray
) -> None:
    """Subtract from each plane the bilinear interpolation of the means around a grid's nodes.

    Args:
        residual: the intensities, which are updated everywhere.
        mask: 1 for the voxels that enter the means, and 0 for the others.
        weights_y, weights_x: the grid along each axis, from `create_tent_weights`.
    """
    _, height, width = residual.shape
    for z in range(len(residual)):
        sums = np.zeros((len(weights_y), width), np.float32)
        counts = np.zeros((len(weights_y), width), np.float32)
        profiles = np.zeros((len(weights_y), width), np.float32)  # along each row of nodes
        for row in range(len(weights_y)):
            for y in range(height):
                weight = weights_y[row, y]
                if weight:
                    for x in range(width):
                        sums[row, x] += weight * residual[z, y, x] * mask[z, y, x]
                        counts[row, x] += weight * mask[z, y, x]
            for column in range(len(weights_x)):
                total = np.float32(0)
                count = np.float32(2)  # shrinks a node that has few voxels towards 0
                for x in range(width):
                    total += weights_x[column, x] * sums[row, x]
                    count += weights_x[column, x] * counts[row, x]
                mean = total / count
                for x in range(width):
                    profiles[row, x] += mean * weights_x[column, x]
        for row in range(len(weights_y)):
            for y in range(height):
                weight = weights_y[row, y]
                if weight:
                    for x in range(width):
                        residual[z, y, x] -= weight * profiles[row, x]


@numba_jit
def find_interior(distances: np.ndarray, margin_px: float) -> np.ndarray:
    """Return 1 for the voxels that are inside the nucleus even if its outline is inexact, else 0.

    Args:
        distances: the result of `compute_edge_distances`.
        margin_px: the excluded distance from the edge. It is reduced for a narrow nucleus.
    """
    plane_count, height, width = distances.shape
    depths = np.empty(distances.shape, np.float32)
    max_depth = 0.0
    for z in range(plane_count):
        above, below = max(z - 1, 0), min(z + 1, plane_count - 1)
        for y in range(height):
            for x in range(width):
                neighbour = min(distances[above, y, x], distances[below, y, x])
                depths[z, y, x] = min(distances[z, y, x], neighbour + _PLANE_STEP_PX)
                max_depth = max(max_depth, depths[z, y, x])
    values = depths.ravel()
    for index in range(len(values)):
        values[index] = values[index] > min(margin_px, max_depth / 2)
    return depths


@numba_jit
def _convolve_axis(values: np.ndarray, kernel: np.ndarray, stride: int) -> np.ndarray:
    """Convolve the flattened `values` with `kernel`, whose taps are `stride` elements apart."""
    result = np.zeros(len(values), np.float32)
    for tap in range(len(kernel)):
        shift = (tap - len(kernel) // 2) * stride
        source = values[max(shift, 0) :]
        target = result[max(-shift, 0) :]
        weight = kernel[tap]
        for index in range(len(values) - abs(shift)):
            target[index] += weight * source[index]
    return result


@numba_jit
def smooth_crop(crop: np.ndarray, kernel_z: np.ndarray, kernel_xy: np.ndarray) -> np.ndarray:
    """Return `crop` convolved with a separable filter. Values near its border are inexact."""
    _, height, width = crop.shape
    values = _convolve_axis(_convolve_axis(crop.ravel(), kernel_xy, 1), kernel_xy, width)
    if len(kernel_z) > 1:
        values = _convolve_axis(values, kernel_z, height * width)
    return values.reshape(crop.shape)


@numba_jit
def update_edge_falloff(
    residual: np.ndarray,
    falloff: np.ndarray,
    fit_mask: np.ndarray,
    masks: tuple[np.ndarray, np.ndarray],
    kernels: tuple[np.ndarray, np.ndarray],
    dark_level: float,
) -> None:
    """Model the dimming towards the nucleus's edge as a blurred copy of the dark voxels.

    The edge is thus located in the channel itself, and an inexact outline makes no false peak.

    Args:
        residual: the crop minus the smooth field, the foci and `falloff`; updated in place.
        falloff: the previous estimate, which is replaced.
        fit_mask: set to 1 for the nucleus's voxels that are interior or not dark, else to 0.
        masks: the nucleus, and its interior.
        kernels: the blur along z, and in the plane.
        dark_level: the negative residual below which a voxel is dark.
    """
    values, previous, weights = residual.ravel(), falloff.ravel(), fit_mask.ravel()
    is_inside, is_interior = masks[0].ravel(), masks[1].ravel()
    for index in range(len(values)):
        values[index] += previous[index]
        is_dark = np.float32(values[index] < dark_level) * (np.float32(1) - is_interior[index])
        weights[index] = is_inside[index] * (np.float32(1) - is_dark)
        previous[index] = values[index] * is_dark
    blurred = smooth_crop(falloff, kernels[0], kernels[1]).ravel()
    projection = squared_sum = 0.0
    for index in range(len(values)):
        projection += weights[index] * blurred[index] * values[index]
        squared_sum += weights[index] * blurred[index] ** 2
    scale = np.float32(min(max(projection / (squared_sum + 1e-30), 0), _MAX_FALLOFF_SCALE))
    for index in range(len(values)):
        previous[index] = scale * blurred[index]
        values[index] -= previous[index]
