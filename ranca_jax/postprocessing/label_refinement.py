"""Refinement of labels: boundary smoothing, resampling to the image's grid, and connectivity."""

import numpy as np
from jaxtyping import UInt8

from ranca_jax.numba_jit import numba_jit
from ranca_jax.postprocessing.flow_clustering import Labels
from ranca_jax.postprocessing.merge import find_root

_VOTE_WEIGHTS = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])
_NEIGHBOUR_STEPS = ((2, -1), (2, 1), (1, -1), (1, 1), (0, -1), (0, 1))  # (axis, step)


@numba_jit
def _select_majority_label(plane: np.ndarray, y: int, x: int, other_id: int) -> int:
    """Return `other_id` if it outweighs the label at (y, x) in a 5 x 5 window, else that label."""
    label_id = plane[y, x]
    balance = 0
    for row in range(max(y - 2, 0), min(y + 3, plane.shape[0])):
        for column in range(max(x - 2, 0), min(x + 3, plane.shape[1])):
            vote = (plane[row, column] == label_id) - (plane[row, column] == other_id)
            balance += vote * _VOTE_WEIGHTS[row - y + 2, column - x + 2]
    return label_id if balance >= 0 else other_id


@numba_jit
def relabel_and_smooth(labels: Labels, new_ids: np.ndarray) -> None:
    """Map `labels` through `new_ids` and smooth the boundaries between nuclei, in place."""
    plane_count, row_count, column_count = labels.shape
    plane = np.empty((row_count, column_count), np.int32)
    for z in range(plane_count):
        for y in range(row_count):
            for x in range(column_count):
                plane[y, x] = labels[z, y, x] = new_ids[labels[z, y, x]]
        for y in range(row_count):
            row = plane[y]
            previous_row = plane[max(y - 1, 0)]
            next_row = plane[min(y + 1, row_count - 1)]
            for x in range(column_count):
                label_id = row[x]
                if label_id:
                    left = row[max(x - 1, 0)]
                    right = row[min(x + 1, column_count - 1)]
                    for other_id in (left, right, previous_row[x], next_row[x]):
                        if other_id and other_id != label_id:
                            labels[z, y, x] = _select_majority_label(plane, y, x, other_id)
                            break


@numba_jit
def _compute_interpolation_weights(
    length: int, zoom: float, working_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two nearest working pixels of each image pixel on an axis, and their weights."""
    indices = np.empty((length, 2), np.int32)
    weights = np.empty((length, 2), np.float32)
    for index in range(length):
        # Rounded to 1/256 pixel, so that ties do not depend on where a block starts.
        position = int(((index + 0.5) * zoom - 0.5) * 256 + 0.501) / 256
        position = min(max(position, 0), working_length - 1)
        indices[index, 0] = int(position)
        indices[index, 1] = min(int(position) + 1, working_length - 1)
        weights[index, 0] = 1 - position % 1
        weights[index, 1] = position % 1
    return indices, weights


@numba_jit
def resample_labels(
    labels: Labels,
    foreground: UInt8[np.ndarray, "z y x"],
    foreground_threshold: int,
    zooms: tuple[float, float, float],
) -> Labels:
    """Resample labels from the working grid to the image's grid.

    Args:
        labels: Labels on the working grid.
        foreground: The quantized foreground probability, on the image's grid.
        foreground_threshold: Voxels whose `foreground` is at most this are background.
        zooms: Working voxels per image voxel, along (z, y, x).

    Returns:
        For each foreground voxel, the label with the largest total interpolation weight.
    """
    shape = foreground.shape
    result = np.zeros(shape, np.int32)
    planes, z_weights = _compute_interpolation_weights(shape[0], zooms[0], labels.shape[0])
    rows, y_weights = _compute_interpolation_weights(shape[1], zooms[1], labels.shape[1])
    columns, x_weights = _compute_interpolation_weights(shape[2], zooms[2], labels.shape[2])
    # For the surrounding working voxels. The three bits of an index `k` select z, y and x.
    ids = np.zeros(8, np.int32)
    weights = np.zeros(8, np.float32)
    for z in range(shape[0]):
        neighbour_count = 8 if z_weights[z, 1] else 4
        for y in range(shape[1]):
            for x in range(shape[2]):
                if foreground[z, y, x] <= foreground_threshold:
                    continue
                label_id = 0
                is_ambiguous = False
                for k in range(neighbour_count):
                    ids[k] = labels[planes[z, k >> 2], rows[y, k >> 1 & 1], columns[x, k & 1]]
                    is_ambiguous |= label_id != 0 and ids[k] != 0 and ids[k] != label_id
                    label_id = label_id or ids[k]
                if is_ambiguous:
                    weights[:] = 0
                    for k in range(neighbour_count):
                        zy_weight = z_weights[z, k >> 2] * y_weights[y, k >> 1 & 1]
                        for other in range(neighbour_count):
                            if ids[other] == ids[k] != 0:
                                weights[other] += zy_weight * x_weights[x, k & 1]
                    label_id = ids[weights.argmax()]
                result[z, y, x] = label_id
    return result


@numba_jit
def is_in_largest_component(runs: np.ndarray, label_count: int) -> np.ndarray:
    """Return whether each run belongs to the largest face-connected component of its label.

    `runs` has rows of (label id, z, y, x, length) in raster order, as from `encode_runs`.
    """
    parents = np.arange(len(runs))
    for dz, dy in ((0, 1), (1, 0)):
        first = 0  # the first run that does not end before this run's start in the adjacent row
        for index in range(len(runs)):
            row = (runs[index, 1] - dz, runs[index, 2] - dy)
            start = (*row, runs[index, 3])
            stop_x = runs[index, 3] + runs[index, 4]
            while (runs[first, 1], runs[first, 2], runs[first, 3] + runs[first, 4] - 1) < start:
                first += 1
            other = first
            while (runs[other, 1], runs[other, 2]) == row and runs[other, 3] < stop_x:
                if runs[other, 0] == runs[index, 0]:
                    other_root = find_root(parents, other)
                    root = find_root(parents, index)
                    parents[max(other_root, root)] = min(other_root, root)
                other += 1
    sizes = np.zeros(len(runs), np.int64)
    for index in range(len(runs)):
        parents[index] = find_root(parents, index)
        sizes[parents[index]] += runs[index, 4]
    largest_roots = np.full(label_count + 1, -1)
    for index in range(len(runs)):
        label_id = runs[index, 0]
        if largest_roots[label_id] < 0 or sizes[index] > sizes[largest_roots[label_id]]:
            largest_roots[label_id] = index
    is_selected = np.empty(len(runs), np.bool_)
    for index in range(len(runs)):
        is_selected[index] = parents[index] == largest_roots[runs[index, 0]]
    return is_selected


def dilate_labels(labels: np.ndarray, flat_indices: np.ndarray, step_count: int) -> None:
    """Dilate `labels` in place by `step_count` voxels, into the unlabelled `flat_indices` only."""
    flat_labels = labels.reshape(-1)
    strides = np.array(labels.strides) // labels.itemsize
    coordinates = np.stack(np.unravel_index(flat_indices, labels.shape))
    for _ in range(step_count):
        new_ids = np.zeros(len(flat_indices), labels.dtype)
        for axis, step in _NEIGHBOUR_STEPS[: 4 if len(labels) == 1 else 6]:
            has_neighbour = coordinates[axis] != (0 if step < 0 else labels.shape[axis] - 1)
            neighbour_ids = flat_labels[flat_indices + has_neighbour * step * strides[axis]]
            new_ids = np.where(new_ids > 0, new_ids, neighbour_ids)
        if not new_ids.any():
            return
        flat_labels[flat_indices] = new_ids
        flat_indices = flat_indices[new_ids == 0]
        coordinates = coordinates[:, new_ids == 0]
