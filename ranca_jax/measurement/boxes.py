"""Random sampling of boxes from images, each with a known inclusion probability."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import brentq

from ranca_jax.geometry import Box
from ranca_jax.measurement.regions import Points

TARGET_NUCLEI_PER_BOX = 6
# The dimensions of a box, as multiples of a nucleus's extent.
_BOX_WIDTH_RANGE = (2, 12)
_INITIAL_BOX_WIDTH = 4.0
_BOX_DEPTH = 2
_MAX_EMPTY_BOX_RATIO = 1.0  # sampled boxes with no predicted nucleus, per other sampled box
_MAX_DENSITY_POINT_COUNT = 200_000


def round_to_voxels(points: Points) -> Int[np.ndarray, "3 point"]:
    """Return the index of the voxel nearest to each point. Halves round up."""
    return np.floor(points + 0.5).astype(np.int64)


def are_points_in_box(points: Points, box: Box) -> np.ndarray:
    """Return whether the voxel nearest to each point is in `box`."""
    starts = np.array([[axis_slice.start] for axis_slice in box])
    stops = np.array([[axis_slice.stop] for axis_slice in box])
    voxels = round_to_voxels(points)
    return np.all((voxels >= starts) & (voxels < stops), axis=0)


def _split_axis(axis_slice: slice, box_length: float) -> np.ndarray:
    """Return the edges that split `axis_slice` into intervals of about `box_length` voxels."""
    length = axis_slice.stop - axis_slice.start
    box_count = min(max(round(length / box_length), 1), length)
    return axis_slice.start + np.arange(box_count + 1) * length // box_count


@dataclass(frozen=True, eq=False)
class BoxGrid:
    """Boxes of nearly equal size that tile a crop of an image, indexed in raster order."""

    edges: Sequence[np.ndarray]  # for each axis, in voxels

    @classmethod
    def from_box_size(cls, crop_box: Box, box_size: Iterable[float]) -> BoxGrid:
        """Tile `crop_box` with boxes of about `box_size` voxels along (z, y, x)."""
        return cls(list(map(_split_axis, crop_box, box_size, strict=True)))

    @classmethod
    def from_point_density(
        cls, crop_box: Box, nucleus_extent: Sequence[float], points: Points
    ) -> BoxGrid:
        """Tile `crop_box` so that a typical point's box has `TARGET_NUCLEI_PER_BOX` points.

        `nucleus_extent` is the (z, y, x) size of a nucleus, in voxels.
        """

        def build_grid(width: float) -> BoxGrid:
            box_size = np.multiply(nucleus_extent, (_BOX_DEPTH, width, width))
            return cls.from_box_size(crop_box, box_size)

        width = _INITIAL_BOX_WIDTH
        for _ in range(2):
            box_indices = build_grid(width).get_box_indices(points[:, :_MAX_DENSITY_POINT_COUNT])
            counts = np.unique_counts(box_indices).counts
            mean_neighbour_count = (counts**2).sum() / max(int(counts.sum()), 1) - 1
            scale = math.sqrt((TARGET_NUCLEI_PER_BOX - 1) / max(mean_neighbour_count, 0.1))
            width = float(np.clip(width * scale, *_BOX_WIDTH_RANGE))
        return build_grid(width)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def get_box_indices(self, points: Points) -> np.ndarray:
        """Return the index of the box that contains each point, or of the nearest box."""
        grid_indices = [
            np.searchsorted(edges, coordinates, "right") - 1
            for edges, coordinates in zip(self.edges, round_to_voxels(points), strict=True)
        ]
        return np.asarray(np.ravel_multi_index(grid_indices, self.shape, mode="clip"))

    def get_box(self, box_index: int) -> Box:
        return tuple(
            slice(int(edges[index]), int(edges[index + 1]))
            for edges, index in zip(
                self.edges, np.unravel_index(box_index, self.shape), strict=True
            )
        )


class BoxSample(NamedTuple):
    box_indices: Int[np.ndarray, " box"]  # in ascending order
    inclusion_probabilities: Float[np.ndarray, " box"]


def _sample_one_box_per_stratum(
    rng: np.random.Generator,
    sample_size: int,
    find_interval: Callable[[float], tuple[int, float, float]],
) -> list[int]:
    """Return box indices by Deville's systematic sampling.

    The boxes are consecutive intervals, each as long as its inclusion probability, and a stratum
    is a unit interval. `find_interval` maps a position to the (box index, start, stop) of its
    interval. The probabilities are exact, and a box that spans two strata is never sampled twice.
    """
    box_indices: list[int] = []
    for stratum in range(sample_size):
        boundary_index, start, stop = find_interval(stratum + 1e-9)
        length_before = stratum - start
        length_within = min(stop - stratum, 1)
        is_available = box_indices[-1:] != [boundary_index]
        if is_available and rng.random() * (1 - length_before) < length_within:
            box_indices.append(boundary_index)
        else:
            position = stratum + length_within + 1e-9 + rng.random() * (1 - length_within - 2e-9)
            box_indices.append(find_interval(position)[0])
    return box_indices


def _compute_inclusion_probabilities(
    box_count: int, nucleus_counts: np.ndarray, sample_size: int
) -> tuple[float, np.ndarray]:
    """Return the probabilities of an empty box and of each occupied box.

    Over all boxes they sum to `sample_size`.
    """
    # An empty box may be in a region whose nuclei were all missed. So it has the weight of a
    # typical box, unless empty boxes are so numerous that they would fill the sample.
    empty_count = box_count - len(nucleus_counts)
    total_count = max(nucleus_counts.sum(), 1)
    typical_count = (nucleus_counts**2).sum() / total_count or 1
    empty_weight = min(_MAX_EMPTY_BOX_RATIO * total_count / typical_count / max(empty_count, 1), 1)
    relative_counts = nucleus_counts / typical_count
    weights = np.maximum(
        relative_counts, np.sqrt(empty_weight * np.maximum(relative_counts, empty_weight))
    )

    def scale_weights(scale: float) -> tuple[float, np.ndarray]:
        return min(scale * empty_weight, 1), np.minimum(scale * weights, 1)

    def compute_size_error(scale: float) -> float:
        empty_probability, probabilities = scale_weights(scale)
        return float(empty_probability * empty_count + probabilities.sum() - sample_size)

    return scale_weights(brentq(compute_size_error, 0, 1.01 / empty_weight, xtol=1e-14))


def sample_boxes(
    rng: np.random.Generator,
    box_count: int,
    occupied_indices: np.ndarray,
    nucleus_counts: np.ndarray,
    sample_size: int,
) -> BoxSample:
    """Sample boxes, stratified by index, with probabilities that rise with their nucleus count.

    Only occupied boxes are listed, so the cost does not depend on the number of empty ones.

    Args:
        rng: the random generator.
        box_count: the number of boxes, including empty ones.
        occupied_indices: the ascending indices of the boxes that contain nuclei.
        nucleus_counts: the number of nuclei in each occupied box.
        sample_size: the number of boxes to sample.

    Returns:
        The sample, which has every box if `sample_size` is at least `box_count`.
    """
    if sample_size >= box_count:
        return BoxSample(np.arange(box_count), np.ones(box_count))
    empty_probability, probabilities = _compute_inclusion_probabilities(
        box_count, nucleus_counts, sample_size
    )
    stops = np.cumsum(probabilities - empty_probability) + empty_probability * (
        occupied_indices + 1
    )

    def find_interval(position: float) -> tuple[int, float, float]:
        row = int(np.searchsorted(stops, position, "right"))
        if row < len(stops) and position >= stops[row] - probabilities[row]:
            return int(occupied_indices[row]), stops[row] - probabilities[row], stops[row]
        first_empty_index = int(occupied_indices[row - 1]) + 1 if row else 0
        start = stops[row - 1] if row else 0
        skipped_count = int((position - start) / empty_probability)
        return (
            min(first_empty_index + skipped_count, box_count - 1),
            start + skipped_count * empty_probability,
            start + (skipped_count + 1) * empty_probability,
        )

    box_indices = np.array(_sample_one_box_per_stratum(rng, sample_size, find_interval))
    rows = np.searchsorted(occupied_indices, box_indices)
    is_occupied = np.append(occupied_indices, -1)[rows] == box_indices
    return BoxSample(
        box_indices, np.where(is_occupied, np.append(probabilities, 0)[rows], empty_probability)
    )
