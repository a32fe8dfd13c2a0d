"""Clustering of voxels into basins: those whose vectors, followed a few times, end together."""

import numpy as np
from jaxtyping import Float, Int32

from ranca_jax.networks.outputs import FOREGROUND, SIZE, UNCERTAINTY, VECTOR
from ranca_jax.networks.quantized_maps import DIAMETER_TABLE, OFFSET_TABLE, QuantizedMaps
from ranca_jax.numba_jit import numba_jit

Labels = Int32[np.ndarray, "z y x"]
Voxel = tuple[int, int, int]

_MAX_STEP_COUNT = 5
_CACHE_SIZE = 2**16
_ROUNDED_OFFSET_TABLE = np.floor(OFFSET_TABLE + 0.5).astype(np.int64)
_VECTOR_Z, _VECTOR_Y, _VECTOR_X = range(VECTOR.start, VECTOR.stop)

# The columns of `LabelSums`, each summed over the voxels of one label.
VOXEL_COUNT = 0
POSITION_SUM = 1  # three columns: the voxel's (z, y, x)
CENTRE_SUM = 4  # three columns: the (z, y, x) that the voxel's vector points to
FOREGROUND_SUM = 7  # quantized probability
DIAMETER_SUM = 8  # working pixels
UNCERTAINTY_SUM = 9  # quantized probability
SQUARED_CENTRE_SUM = 10  # y**2 + x**2 of the point that the vector points to
CONFIDENT_VOXEL_COUNT = 11
_COLUMN_COUNT = 12
LabelSums = Float[np.ndarray, f"label {_COLUMN_COUNT}"]


@numba_jit
def _follow_vector(maps: QuantizedMaps, z: int, y: int, x: int) -> Voxel:
    """Return the voxel that the vector at (z, y, x) points to, clipped to the array."""
    plane_count, _, row_count, column_count = maps.shape
    return (
        min(max(z + _ROUNDED_OFFSET_TABLE[0, maps[z, _VECTOR_Z, y, x]], 0), plane_count - 1),
        min(max(y + _ROUNDED_OFFSET_TABLE[1, maps[z, _VECTOR_Y, y, x]], 0), row_count - 1),
        min(max(x + _ROUNDED_OFFSET_TABLE[2, maps[z, _VECTOR_X, y, x]], 0), column_count - 1),
    )


@numba_jit
def _find_path_end(maps: QuantizedMaps, foreground_threshold: int, start: Voxel) -> Voxel:
    """Follow vectors from `start` to a fixed point, the background, or `_MAX_STEP_COUNT` steps."""
    previous = current = start
    for step in range(_MAX_STEP_COUNT + 1):
        z, y, x = current
        is_foreground = maps[z, FOREGROUND, y, x] > foreground_threshold
        target = _follow_vector(maps, z, y, x) if is_foreground else current
        if target == previous:  # two voxels may point to each other
            return current if current < previous else previous
        if target == current or step == _MAX_STEP_COUNT:
            break
        previous = current
        current = target
    return current


@numba_jit
def label_basins(maps: QuantizedMaps, foreground_threshold: int, labels: Labels) -> int:
    """Write the basin id of each voxel above `foreground_threshold` into `labels`.

    Returns:
        The number of basins. Their ids start at 1.
    """
    plane_count, row_count, column_count = labels.shape
    basin_ids = {-1: 0}  # by the flat index of a path's end
    # Most voxels of a nucleus point to the same few targets, so each target's basin is cached.
    cache = np.full((_CACHE_SIZE, 2), -1, np.int32)
    for z in range(plane_count):
        for y in range(row_count):
            foreground_row = maps[z, FOREGROUND, y]
            for x in range(column_count):
                if foreground_row[x] > foreground_threshold:
                    target = _follow_vector(maps, z, y, x)
                    target_index = (target[0] * row_count + target[1]) * column_count + target[2]
                    slot = (target_index + 7919 * target[0]) & (_CACHE_SIZE - 1)
                    if cache[slot, 0] != target_index:
                        end_z, end_y, end_x = _find_path_end(maps, foreground_threshold, target)
                        end_index = (end_z * row_count + end_y) * column_count + end_x
                        cache[slot, 0] = target_index
                        cache[slot, 1] = basin_ids.setdefault(end_index, len(basin_ids))
                    labels[z, y, x] = cache[slot, 1]
    return len(basin_ids) - 1


@numba_jit
def sum_by_label(
    maps: QuantizedMaps, labels: Labels, label_count: int, confident_threshold: float
) -> LabelSums:
    """Return a row of sums for each label id from 0 to `label_count`.

    A voxel is confident if its quantized foreground probability is at least `confident_threshold`.
    """
    sums = np.zeros((label_count + 1, _COLUMN_COUNT))
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                label_id = labels[z, y, x]
                if label_id:
                    centre_z = z + OFFSET_TABLE[0, maps[z, _VECTOR_Z, y, x]]
                    centre_y = y + OFFSET_TABLE[1, maps[z, _VECTOR_Y, y, x]]
                    centre_x = x + OFFSET_TABLE[2, maps[z, _VECTOR_X, y, x]]
                    foreground = maps[z, FOREGROUND, y, x]
                    sums[label_id, VOXEL_COUNT] += 1
                    sums[label_id, POSITION_SUM] += z
                    sums[label_id, POSITION_SUM + 1] += y
                    sums[label_id, POSITION_SUM + 2] += x
                    sums[label_id, CENTRE_SUM] += centre_z
                    sums[label_id, CENTRE_SUM + 1] += centre_y
                    sums[label_id, CENTRE_SUM + 2] += centre_x
                    sums[label_id, SQUARED_CENTRE_SUM] += centre_y * centre_y + centre_x * centre_x
                    sums[label_id, FOREGROUND_SUM] += foreground
                    sums[label_id, CONFIDENT_VOXEL_COUNT] += foreground >= confident_threshold
                    sums[label_id, DIAMETER_SUM] += DIAMETER_TABLE[maps[z, SIZE, y, x]]
                    sums[label_id, UNCERTAINTY_SUM] += maps[z, UNCERTAINTY, y, x]
    return sums


@numba_jit
def find_adjacent_labels(labels: Labels, label_count: int) -> np.ndarray:
    """Return the pairs of labels that share a face, possibly with duplicates.

    A pair is encoded as `lower_id * (label_count + 1) + higher_id`.
    """
    plane_count, row_count, column_count = labels.shape
    codes = np.empty(1024, np.int64)
    code_count = 0
    # A cache of four recent neighbours per label removes most duplicates.
    cache = np.zeros((label_count + 1, 4), np.int32)
    for z in range(plane_count):
        for y in range(row_count):
            if code_count + 3 * column_count > len(codes):
                codes = np.concatenate((codes, np.empty(len(codes) + 3 * column_count, np.int64)))
            row = labels[z, y]
            previous_y_row = labels[z, max(y - 1, 0)]
            previous_z_row = labels[max(z - 1, 0), y]
            for x in range(column_count):
                label_id = row[x]
                if label_id:
                    for other in (row[max(x - 1, 0)], previous_y_row[x], previous_z_row[x]):
                        if other and other != label_id and cache[label_id, other & 3] != other:
                            cache[label_id, other & 3] = other
                            lower_id = min(label_id, other)
                            codes[code_count] = lower_id * (label_count + 1) + max(label_id, other)
                            code_count += 1
    return codes[:code_count]
