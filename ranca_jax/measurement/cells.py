"""Expansion of nuclei into approximate cells that do not overlap."""

import numpy as np

from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.numba_jit import numba_jit
from ranca_jax.run_length import RunLengthLabels


@numba_jit
def _assign_nearest_labels(
    labels: np.ndarray,
    label_ids: np.ndarray,
    start: np.ndarray,
    length: np.ndarray,
    radius: float,
    voxel_size: np.ndarray,
) -> None:
    # The margin is the squared radius minus the squared distance to the nearest run. Unlike a
    # distance it starts at zero, so the array needs no initializing write.
    best_margins = np.zeros(labels.shape, np.float32)
    squared_radius = radius * radius * (1 + 1e-5)
    radius_z = int(radius / voxel_size[0] + 1e-6)
    radius_y = int(radius / voxel_size[1] + 1e-6)
    for index in range(len(label_ids)):
        run_z, run_y, first_x = start[0, index], start[1, index], start[2, index]
        last_x = first_x + length[index] - 1
        for z in range(max(run_z - radius_z, 0), min(run_z + radius_z + 1, labels.shape[0])):
            for y in range(max(run_y - radius_y, 0), min(run_y + radius_y + 1, labels.shape[1])):
                row_margin = (
                    squared_radius
                    - ((z - run_z) * min(voxel_size[0], radius)) ** 2
                    - ((y - run_y) * voxel_size[1]) ** 2
                )
                if row_margin <= 0:
                    continue
                radius_x = int(np.sqrt(row_margin) / voxel_size[2])
                stop_x = min(last_x + radius_x + 1, labels.shape[2])
                for x in range(max(first_x - radius_x, 0), stop_x):
                    distance_x = max(first_x - x, x - last_x, 0) * voxel_size[2]
                    margin = np.float32(row_margin - distance_x**2)
                    if margin > best_margins[z, y, x]:
                        best_margins[z, y, x] = margin
                        labels[z, y, x] = label_ids[index]


def expand_nuclei(
    runs: RunLengthLabels, shape: tuple[int, ...], radius: float, voxel_size: Spacing
) -> np.ndarray:
    """Assign each voxel within `radius` of a nucleus to the nearest nucleus.

    Args:
        runs: the nuclei. A tie goes to the earlier run.
        shape: the (z, y, x) shape of the result.
        radius: the maximum distance from a nucleus.
        voxel_size: along (z, y, x), in the unit of `radius`.

    Returns:
        An int32 label image.

    >>> nuclei = RunLengthLabels.from_labels(np.array([[[0, 0, 1, 0, 0, 0, 0, 2]]]))
    >>> expand_nuclei(nuclei, (1, 1, 8), 1, (1, 1, 1))[0, 0].tolist()
    [0, 1, 1, 1, 0, 0, 2, 2]
    """
    labels = np.zeros(shape, np.int32)
    _assign_nearest_labels(labels, *runs, float(radius), np.array(voxel_size, float))
    return labels
