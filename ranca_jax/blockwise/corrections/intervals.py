"""Runs as intervals of one flat axis, so that sparse edits of any image need no dense array."""

from typing import NamedTuple, Self

import numpy as np

from ranca_jax.geometry import Shape
from ranca_jax.run_length import RunLengthLabels


def _pad_shape(shape: Shape) -> Shape:
    """Add a row and a column, so that no interval is adjacent to one across the image's border."""
    return shape[0], shape[1] + 1, shape[2] + 1


class Intervals(NamedTuple):
    """Sorted, disjoint, half-open intervals of flat voxel indices, each with an integer value."""

    starts: np.ndarray
    stops: np.ndarray
    values: np.ndarray

    @classmethod
    def from_runs(cls, runs: RunLengthLabels, shape: Shape) -> Self:
        """Flatten the runs of an image of (z, y, x) `shape`. The label ids become the values."""
        starts = np.ravel_multi_index(tuple(runs.start), _pad_shape(shape))
        order = np.argsort(starts)
        return cls(starts[order], (starts + runs.length)[order], runs.label_ids[order])

    def to_runs(self, shape: Shape) -> RunLengthLabels:
        """Return the runs in an image of `shape`, joining adjacent intervals of equal value."""
        is_first = np.ones(len(self.starts), bool)
        is_first[1:] = ~self._continues_previous()
        starts = self.starts[is_first]
        lengths = self.stops[np.roll(is_first, -1)] - starts
        first_voxels = np.array(np.unravel_index(starts, _pad_shape(shape)), np.int32)
        return RunLengthLabels(self.values[is_first], first_voxels, lengths.astype(np.int32))

    def _continues_previous(self) -> np.ndarray:
        return (self.starts[1:] == self.stops[:-1]) & (self.values[1:] == self.values[:-1])

    def select(self, mask: np.ndarray) -> Intervals:
        return Intervals(self.starts[mask], self.stops[mask], self.values[mask])

    def get_values_at(self, positions: np.ndarray, default: int) -> np.ndarray:
        """Return the value of the interval that contains each position, or else `default`."""
        indices = np.searchsorted(self.starts, positions, "right")
        is_inside = positions < np.r_[0, self.stops][indices]
        return np.where(is_inside, np.r_[default, self.values][indices], default)

    def find_overlaps(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (index into `starts`, index of an interval) for each pair that overlaps."""
        first_indices = np.searchsorted(self.stops, starts, "right")
        counts = np.searchsorted(self.starts, stops) - first_indices
        query_indices = np.repeat(np.arange(len(starts)), counts)
        offsets = first_indices - (counts.cumsum() - counts)
        return query_indices, np.arange(len(query_indices)) + offsets[query_indices]

    def label_components(self, shape: Shape) -> np.ndarray:
        """Return each interval's connected component. Equal values connect through voxel faces.

        Edges and corners do not connect, since an erased diagonal line leaves such contacts.
        """
        from scipy.sparse import coo_array, csgraph  # slow to import

        _, row_count, column_count = _pad_shape(shape)
        previous_indices = np.flatnonzero(self._continues_previous())
        pairs = [(previous_indices, previous_indices + 1)] + [
            self.find_overlaps(self.starts + stride, self.stops + stride)
            for stride in (column_count, row_count * column_count)
        ]
        edges = np.hstack(pairs)
        edges = edges[:, self.values[edges[0]] == self.values[edges[1]]]
        graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (len(self.starts),) * 2)
        return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
