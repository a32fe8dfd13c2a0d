"""Measuring each nucleus of a mosaic in the one tile that supplies its centroid."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE
from ranca_jax.blockwise.sources import MosaicSource, ReadRecorder
from ranca_jax.blockwise.store import BlockResult
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, make_box
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.io.tiles.grid import NO_TILE, TileGrid
from ranca_jax.measurement.nuclei import Columns, RegionProperties
from ranca_jax.run_length import RunLengthLabels

ChannelMeasurer = Callable[[RunLengthLabels, range, RunLengthLabels, Box, ReadRecorder], Columns]


class _TileNuclei(NamedTuple):
    """The nuclei of one tile."""

    tile_index: int
    mask: np.ndarray  # selects them from all nuclei
    nuclei: RegionProperties


def _get_tile_grid(recorder: ReadRecorder) -> TileGrid | None:
    """Return the tiles of the image that `recorder` reads, or None if it is no mosaic."""
    source = recorder.sources.get(NUCLEAR_SOURCE)
    return source.grid if isinstance(source, MosaicSource) else None


def _split_by_tile(grid: TileGrid, nuclei: RegionProperties) -> Iterator[_TileNuclei]:
    """Group `nuclei`, which are in image coordinates. One in a gap gets the nearest tile."""
    owners = grid.find_owners(nuclei.centroids)
    for index in np.flatnonzero(owners == NO_TILE):
        centroid = nuclei.centroids[:, index]
        distances = np.linalg.norm(centroid.clip(grid.origins, grid.stops) - centroid, axis=1)
        owners[index] = distances.argmin()
    for tile_index in np.unique(owners).tolist():
        mask = owners == tile_index
        yield _TileNuclei(tile_index, mask, nuclei.select_nuclei(mask))


def _get_run_ends(runs: RunLengthLabels) -> np.ndarray:
    """Return the first voxel of each run, followed by the last voxel of each."""
    return np.hstack([runs.start, runs.start + np.outer([0, 0, 1], runs.length - 1)])


def _get_bounding_box(points: np.ndarray) -> Box:
    return make_box(points.min(1), np.ptp(points, axis=1) + 1)


def _touches_gap(grid: TileGrid, tile: _TileNuclei, is_2d: bool) -> np.ndarray:
    """Return whether each nucleus of `tile` is next to a voxel that no tile has."""
    runs = tile.nuclei.runs
    ends = _get_run_ends(runs)
    starts, stops = (bounds[tile.tile_index, :, None] for bounds in (grid.origins, grid.stops))
    is_outer = ((ends <= starts) | (ends >= stops - 1))[is_2d:].any(0)
    label_ids = np.tile(runs.label_ids, 2)[is_outer]
    touches_gap = np.zeros(len(tile.nuclei.voxel_counts), bool)
    for step in np.vstack([np.eye(3)[is_2d:], -np.eye(3)[is_2d:]]):
        owners = grid.find_owners(ends[:, is_outer] + step[:, None])
        touches_gap[label_ids[owners == NO_TILE] - 1] = True
    return touches_gap


def remeasure_in_tiles(result: BlockResult, recorder: ReadRecorder) -> BlockResult:
    """Return a slab's `result` with each nucleus's raw intensity in its own tile.

    It also gets the column `tile_index`, and the outer edge of the tiles counts as the image's
    border. If `recorder` does not read a mosaic, `result` is returned as it is.
    """
    if (grid := _get_tile_grid(recorder)) is None:
        return result
    columns = {name: result.columns[name].copy() for name in ("mean_intensity", "touches_border")}
    columns["tile_index"] = np.zeros(result.nucleus_count, np.int64)
    for tile in _split_by_tile(grid, RegionProperties.from_runs(result.runs)):
        runs = tile.nuclei.runs
        box = _get_bounding_box(_get_run_ends(runs))
        voxels = fill_non_finite(
            replace(recorder, tile_index=tile.tile_index).read(NUCLEAR_SOURCE, box)
        )
        run_sums = runs.translate(-get_box_origin(box)).sum_intensities(voxels)
        columns["mean_intensity"][tile.mask] = tile.nuclei.compute_means(run_sums)
        columns["touches_border"][tile.mask] |= _touches_gap(grid, tile, grid.shape[0] == 1)
        columns["tile_index"][tile.mask] = tile.tile_index
    return result._replace(columns=result.columns | columns)


def measure_in_tiles(
    measure: ChannelMeasurer,
    runs: RunLengthLabels,
    owned_ids: range,
    cells: RunLengthLabels,
    window: Box,
    recorder: ReadRecorder,
) -> Columns:
    """Call `measure` on `window`; in a mosaic, once for each tile, on that tile's raw voxels.

    Args:
        measure: Takes the other arguments, and returns a row for each of `owned_ids`.
        runs: The nuclei in `window`, relative to it.
        owned_ids: The label ids of the nuclei to measure. The others are only their neighbours.
        cells: The cells of those nuclei, numbered from 1, relative to `window`.
        window: A box of the image.
        recorder: Reads the image.
    """
    grid = _get_tile_grid(recorder)
    if grid is None or not owned_ids:
        return measure(runs, owned_ids, cells, window, recorder)
    origin = get_box_origin(window)
    row_indices = runs.label_ids - owned_ids.start
    is_owned = (row_indices >= 0) & (row_indices < len(owned_ids))
    owned_runs = runs._replace(label_ids=row_indices + 1).select_runs(is_owned)
    nuclei = RegionProperties.from_runs(owned_runs.translate(origin))
    last_voxel = np.subtract(get_box_shape(window), 1)
    columns: Columns = {}
    for tile in _split_by_tile(grid, nuclei):
        tile_cells = nuclei._replace(runs=cells).select_nuclei(tile.mask).runs
        # The part of the window in this tile, and whatever reaches beyond a narrow overlap.
        corners = np.array([grid.origins, grid.stops - 1])[:, tile.tile_index] - origin
        ends = map(_get_run_ends, [tile.nuclei.runs.translate(-origin), tile_cells])
        box = _get_bounding_box(np.hstack([corners.clip(0, last_voxel).T, *ends]))
        offset = get_box_origin(box)
        # This tile's nuclei get the first ids, and all others become neighbours.
        tile_ids = range(1, np.count_nonzero(tile.mask) + 1)
        label_ids = runs.label_ids + len(tile_ids)
        owned_label_ids = (tile.mask.cumsum() * tile.mask)[row_indices[is_owned]]
        label_ids[is_owned] = np.where(owned_label_ids, owned_label_ids, label_ids[is_owned])
        tile_columns = measure(
            runs._replace(label_ids=label_ids).translate(-offset).clip_to_shape(get_box_shape(box)),
            tile_ids,
            tile_cells.translate(-offset),
            make_box(origin + offset, get_box_shape(box)),
            replace(recorder, tile_index=tile.tile_index),
        )
        for name, values in tile_columns.items():
            columns.setdefault(name, np.empty(len(owned_ids), values.dtype))[tile.mask] = values
    return columns
