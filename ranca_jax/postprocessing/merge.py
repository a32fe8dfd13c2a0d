"""Merging of adjacent basins into nuclei. Thresholds scale with the predicted diameter."""

from typing import NamedTuple

import numpy as np

from ranca_jax.networks.outputs import SIZE_UNIT_PX
from ranca_jax.networks.quantized_maps import PROBABILITY_SCALE
from ranca_jax.numba_jit import numba_jit
from ranca_jax.postprocessing.flow_clustering import (
    CENTRE_SUM,
    DIAMETER_SUM,
    POSITION_SUM,
    UNCERTAINTY_SUM,
    VOXEL_COUNT,
    LabelSums,
)

_PLANE_SPACING_PX = 3.0  # the length of one step in z, when distances are measured
_ITERATIONS_PER_PHASE = 3


class MergeRules(NamedTuple):
    """The fields of `Decoding` that control merging, in a form that Numba accepts."""

    merge_px: float
    merge_ratio: float
    fragment_px: float
    merge_doubt: float


@numba_jit
def find_root(parents: np.ndarray, index: int) -> int:
    """Return the root of `index` in the union-find forest `parents`, and halve its path."""
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@numba_jit
def _get_mean(sums: LabelSums, basin: int, column: int) -> float:
    return sums[basin, column] / sums[basin, VOXEL_COUNT]


@numba_jit
def _get_scale(sums: LabelSums, basin: int) -> float:
    """Return the basin's mean predicted diameter, divided by `SIZE_UNIT_PX`."""
    return _get_mean(sums, basin, DIAMETER_SUM) / SIZE_UNIT_PX


@numba_jit
def _compute_distance(sums: LabelSums, a: int, b: int, column: int, spacing_px: float) -> float:
    """Return the distance between two basins' mean (z, y, x), which starts at `column`."""
    squared_distance = 0.0
    for axis in range(3):
        difference = _get_mean(sums, a, column + axis) - _get_mean(sums, b, column + axis)
        squared_distance += (difference * (1 if axis else spacing_px)) ** 2
    return np.sqrt(squared_distance)


@numba_jit
def _compute_merge_cost(sums: LabelSums, a: int, b: int, rules: MergeRules) -> float:
    """Return a cost below 1 if two basins point to one centre, and not each to its centroid."""
    scale = min(_get_scale(sums, a), _get_scale(sums, b))
    centre_distance = _compute_distance(sums, a, b, CENTRE_SUM, _PLANE_SPACING_PX * scale)
    centroid_distance = _compute_distance(sums, a, b, POSITION_SUM, _PLANE_SPACING_PX * scale)
    uncertainty = (_get_mean(sums, a, UNCERTAINTY_SUM) + _get_mean(sums, b, UNCERTAINTY_SUM)) / 2
    radius = max(rules.merge_px * scale, rules.merge_ratio * centroid_distance)
    return centre_distance / (radius * (1 + rules.merge_doubt * uncertainty / PROBABILITY_SCALE))


@numba_jit
def _is_fragment(sums: LabelSums, basin: int, rules: MergeRules) -> bool:
    return sums[basin, VOXEL_COUNT] < rules.fragment_px * _get_scale(sums, basin) ** 2


@numba_jit
def merge_basins(sums: LabelSums, pairs: np.ndarray, rules: MergeRules) -> np.ndarray:
    """Merge adjacent basins in order of increasing cost.

    The first phase merges pairs whose cost is below 1. The second also merges each fragment with
    its neighbour of lowest cost.

    Args:
        sums: Each basin's sums. A merged basin's row is added to its root's row, in place.
        pairs: The ids of adjacent basins, with shape (pair count, 2).
        rules: The thresholds, for a nucleus of `SIZE_UNIT_PX`.

    Returns:
        For each basin, the id of the root basin that represents its nucleus.
    """
    parents: np.ndarray = np.arange(len(sums))
    costs: np.ndarray = np.empty(len(pairs))
    for iteration in range(2 * _ITERATIONS_PER_PHASE):
        is_last = iteration == 2 * _ITERATIONS_PER_PHASE - 1
        for index in range(len(pairs)):
            a = find_root(parents, pairs[index, 0])
            b = find_root(parents, pairs[index, 1])
            costs[index] = np.inf if a == b else _compute_merge_cost(sums, a, b, rules)
        pairs = pairs[costs < np.inf]
        costs = costs[costs < np.inf]
        for index in np.argsort(costs, kind="mergesort"):
            a = find_root(parents, pairs[index, 0])
            b = find_root(parents, pairs[index, 1])
            if sums[a, VOXEL_COUNT] < sums[b, VOXEL_COUNT]:
                a, b = b, a
            # Two fragments are merged unconditionally only in the last iteration. Otherwise
            # the fragments along a boundary could accumulate into a false nucleus.
            merges_fragment = (
                iteration >= _ITERATIONS_PER_PHASE
                and _is_fragment(sums, b, rules)
                and (is_last or not _is_fragment(sums, a, rules))
            )
            if a != b and (merges_fragment or _compute_merge_cost(sums, a, b, rules) < 1):
                parents[b] = a
                for column in range(sums.shape[1]):
                    sums[a, column] += sums[b, column]
    for basin in range(len(parents)):
        parents[basin] = find_root(parents, basin)
    return parents
