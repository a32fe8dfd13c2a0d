"""The geometry of a mosaic: where each tile lies, and which tile supplies each voxel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranca_jax.geometry import Box, Shape, ceil_div, get_relative_box, make_box

NO_TILE = -1
# The fraction of a side that neighbours share along (z, y, x). With less, they meet at a corner.
_MIN_SHARED_FRACTIONS = np.array([0.3, 0.5, 0.5])
_MIN_STEP_FRACTION = 0.2  # of a side; tiles that are closer along every axis are the same field
_MIN_STACKED_FRACTION = 0.8  # along y and x, of tiles that follow each other along z


class Neighbours(NamedTuple):
    """Two tiles that face each other along `axis`. `first` has the lower coordinate."""

    first: int
    second: int
    axis: int


@dataclass(frozen=True, eq=False)
class TileGrid:
    """Axis-aligned tiles. Nothing is blended: an overlap is cut in its middle, at the seam.

    Attributes:
        origins: The (z, y, x) index of each tile's first voxel, with shape (tile count, 3).
        shapes: The (z, y, x) shape of each tile.
    """

    origins: np.ndarray
    shapes: np.ndarray

    def __len__(self) -> int:
        return len(self.origins)

    @cached_property
    def stops(self) -> np.ndarray:
        return np.asarray(self.origins + self.shapes)

    @property
    def shape(self) -> Shape:
        """The shape of the mosaic, whose first voxel has the index 0."""
        return tuple(self.stops.max(0).tolist())

    @property
    def fill_ratio(self) -> float:
        """The volume of all tiles, divided by that of the mosaic."""
        return float(self.shapes.prod(1, dtype=float).sum() / np.prod(self.shape, dtype=float))

    def find_duplicates(self) -> list[tuple[int, int]]:
        """Return tiles that have nearly the same position as another, each with that other tile."""
        from scipy.spatial import KDTree

        points = self.origins / self.shapes.min(0)
        distances, indices = KDTree(points).query(points, 2, p=np.inf)
        return [
            tuple(sorted(pair)) for pair in indices[distances[:, 1] < _MIN_STEP_FRACTION].tolist()
        ]

    def get_overlap_bounds(self, first: object, second: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop of the overlap of two tiles, or of two arrays of tiles.

        Along an axis on which there is a gap, the start exceeds the stop.
        """
        indices = np.array([first, second])
        return self.origins[indices].max(0), self.stops[indices].min(0)

    def find_pairs(self, max_gap: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of tiles that overlap, or are less than `max_gap` voxels apart.

        Returns:
            The two tile indices of each pair, and the length of its overlap along (z, y, x) as a
            fraction of the shorter tile.
        """
        from scipy.spatial import KDTree

        tree = KDTree(self.origins / (self.shapes.max(0) + max_gap))
        pairs = np.unique(tree.query_pairs(1, np.inf, output_type="ndarray"), axis=0)
        starts, stops = self.get_overlap_bounds(*pairs.T)
        is_near = (stops - starts > -max_gap).all(1)
        return pairs[is_near], ((stops - starts) / self.shapes[pairs].min(1))[is_near]

    def find_neighbours(self, max_gap: float = 0) -> list[Neighbours]:
        """Return those pairs of `find_pairs` that share a side, and not only a corner."""
        neighbours = []
        for pair, fractions in zip(*self.find_pairs(max_gap), strict=True):
            is_stacked = fractions[1:].min() > _MIN_STACKED_FRACTION
            axis = 0 if is_stacked else 1 + int(fractions[1:].argmin())
            if np.delete(fractions >= _MIN_SHARED_FRACTIONS, axis).all():
                first, second = pair[np.argsort(self.origins[pair, axis], kind="stable")].tolist()
                neighbours.append(Neighbours(first, second, axis))
        return neighbours

    def get_seam_coordinate(self, neighbours: Neighbours) -> int:
        """Return the first index along the seam's axis that the second tile supplies."""
        starts, stops = self.get_overlap_bounds(neighbours.first, neighbours.second)
        return int(starts[neighbours.axis] + stops[neighbours.axis]) // 2

    @cached_property
    def _core_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each tile, cut at its outermost seam on each side."""
        starts = np.full(self.origins.shape, np.inf)
        stops = -starts
        for neighbours in self.find_neighbours():
            first, second, axis = neighbours
            coordinate = self.get_seam_coordinate(neighbours)
            stops[first, axis] = max(stops[first, axis], coordinate)
            starts[second, axis] = min(starts[second, axis], coordinate)
        return (
            np.where(np.isfinite(starts), starts, self.origins).astype(int),
            np.where(np.isfinite(stops), stops, self.stops).astype(int),
        )

    def find_tiles_in(self, starts: np.ndarray, stops: np.ndarray) -> list[int]:
        """Return the tiles that overlap the box from the (z, y, x) `starts` to `stops`."""
        return np.flatnonzero(((self.origins < stops) & (self.stops > starts)).all(1)).tolist()

    def _list_layers(
        self, starts: np.ndarray, stops: np.ndarray
    ) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Return the (tile, start, stop) of the boxes that fill a box. A later one takes priority.

        The full tiles come first, and fill the corners that the cores leave.
        """
        tiles = self.find_tiles_in(starts, stops)
        return [
            (tile, layer_starts[tile], layer_stops[tile])
            for layer_starts, layer_stops in ((self.origins, self.stops), self._core_bounds)
            for tile in tiles
        ]

    def find_owners(self, points: np.ndarray) -> np.ndarray:
        """Return the tile that supplies each of the (3, n) `points`, or `NO_TILE`."""
        voxels = np.floor(points.T + 0.5)
        owners = np.full(len(voxels), NO_TILE)
        if len(voxels):
            for tile, starts, stops in self._list_layers(voxels.min(0), voxels.max(0) + 1):
                owners[((voxels >= starts) & (voxels < stops)).all(1)] = tile
        return owners

    def compute_uncovered_fraction(self) -> float:
        """Return the fraction of the mosaic's (y, x) area that no tile covers."""
        edges = [np.unique([self.origins[:, axis], self.stops[:, axis]]) for axis in (1, 2)]
        is_covered = np.zeros([len(axis_edges) - 1 for axis_edges in edges], bool)
        for y_bounds, x_bounds in np.stack([self.origins, self.stops], axis=2)[:, 1:]:
            top, bottom = edges[0].searchsorted(y_bounds)
            left, right = edges[1].searchsorted(x_bounds)
            is_covered[top:bottom, left:right] = True
        covered_area = np.einsum("y,yx,x", np.diff(edges[0]), is_covered, np.diff(edges[1]))
        return float(1 - covered_area / (self.shape[1] * self.shape[2]))

    def get_tile_boxes(self, box: Box) -> dict[int, Box]:
        """Return the part of `box` that each tile has, in that tile's own coordinates."""
        ranges = self._get_ranges(box)
        tile_boxes = {}
        for tile in self.find_tiles_in(*_get_bounds(ranges)):
            selection = _select_positions(ranges, self.origins[tile], self.stops[tile])
            parts = [
                indices[positions] for indices, positions in zip(ranges, selection, strict=True)
            ]
            if all(parts):
                tile_boxes[tile] = tuple(
                    slice(part[0] - origin, part[-1] + 1 - origin, part.step)
                    for part, origin in zip(parts, self.origins[tile].tolist(), strict=True)
                )
        return tile_boxes

    def _get_ranges(self, box: Box) -> list[range]:
        return [range(length)[key] for key, length in zip(box, self.shape, strict=True)]

    def read(
        self,
        read_tile: Callable[[int, Box], np.ndarray],
        box: Box,
        dtype: np.dtype,
        preferred_tile: int | None = None,
        fill_value: float = 0,
    ) -> np.ndarray:
        """Assemble a box of the mosaic from its tiles.

        Args:
            read_tile: Returns a tile's voxels in a box of that tile's own coordinates.
            box: The (z, y, x) slices to read, which may have positive steps.
            dtype: The dtype of the result.
            preferred_tile: A tile that supplies every voxel that it has, even across its seams.
            fill_value: The value where there is no tile.

        Returns:
            The voxels.
        """
        ranges = self._get_ranges(box)
        voxels = np.full(list(map(len, ranges)), fill_value, dtype)
        tile_boxes = self.get_tile_boxes(box)
        layers = self._list_layers(*_get_bounds(ranges))
        if preferred_tile is not None:
            layers.append(
                (preferred_tile, self.origins[preferred_tile], self.stops[preferred_tile])
            )
        selections = [
            (tile, _select_positions(ranges, starts, stops))
            for tile, starts, stops in layers
            if tile in tile_boxes
        ]
        # A layer that fills the box hides the earlier ones, whose tiles need not be read.
        full_box = make_box((0, 0, 0), voxels.shape)
        first_visible = max(
            (k for k, (_, part) in enumerate(selections) if part == full_box), default=0
        )
        pieces: dict[int, np.ndarray] = {}
        for tile, selection in selections[first_visible:]:
            if tile not in pieces:
                pieces[tile] = read_tile(tile, tile_boxes[tile])
            extent = _select_positions(ranges, self.origins[tile], self.stops[tile])
            voxels[selection] = pieces[tile][get_relative_box(selection, extent)]
        return voxels


def _get_bounds(ranges: list[range]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([axis.start for axis in ranges]), np.array([axis.stop for axis in ranges])


def _select_positions(ranges: list[range], starts: np.ndarray, stops: np.ndarray) -> Box:
    """Return the positions within `ranges` of the indices from `starts` up to `stops`."""

    def find_position(indices: range, bound: int) -> int:
        return min(max(ceil_div(bound - indices.start, indices.step), 0), len(indices))

    return tuple(
        slice(find_position(indices, start), find_position(indices, max(start, stop)))
        for indices, start, stop in zip(ranges, starts.tolist(), stops.tolist(), strict=True)
    )
