"""Prediction of maps for any window of an image, assembled from overlapping tiles."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from ranca_jax.config import ModelConfig
from ranca_jax.geometry import Box, ceil_div
from ranca_jax.inference.cascade import run_first_pass, run_later_passes
from ranca_jax.inference.forward import CPU_BATCH_SIZES, Slab, get_batch_sizes
from ranca_jax.inference.padding import get_margin_plane_count, pad_to_compiled_shape
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import WORKING_PERIOD
from ranca_jax.inference.routing import ValidRegion
from ranca_jax.inference.tiling import AxisTiling, Span, select_axis_tiling
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.networks.quantized_maps import BACKGROUND_MAPS, QuantizedMaps

_PREFETCH_COUNT = 2  # slabs queued on the device at each step, while the host processes another


class InferenceTile(NamedTuple):
    """The position of one slab on the working grid."""

    planes: range
    rows: Span
    columns: Span

    @property
    def key(self) -> tuple[int, ...]:
        """The tile's key in a `FirstPassCache`."""
        return self.planes.start, self.planes.stop, *self.rows[:2], *self.columns[:2]

    @property
    def valid_region(self) -> ValidRegion:
        """The rows and columns whose predictions are used, relative to the tile's origin."""
        return self.rows.relative_valid_slice, self.columns.relative_valid_slice


class Predictions(NamedTuple):
    """The networks' predictions for a window of the working grid."""

    maps: QuantizedMaps
    clump_mask: np.ndarray  # sampled every `ClumpRules.step_px` pixels


FirstPassCache = dict[tuple[int, ...], Slab]  # first passes already run, by `InferenceTile.key`


def _prefetch(items: Iterator, count: int) -> Iterator:
    """Yield `items`, while staying `count` items ahead of the consumer."""
    queue: deque = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _get_overlap_slices(span: Span, window: slice, step: int) -> tuple[slice, slice]:
    """Return the overlap of `window` and the valid part of `span`, relative to each of the two.

    The slices index arrays that are sampled every `step` pixels.
    """
    start = max(span.valid_slice.start, window.start)
    stop = min(span.valid_slice.stop, window.stop)
    return (
        slice((start - window.start) // step, ceil_div(stop - window.start, step)),
        slice((start - span.start) // step, ceil_div(stop - span.start, step)),
    )


@dataclass(frozen=True)
class TiledPredictor:
    """Runs the networks on the tiles of one image, whose axes are in `calibration.axes` order."""

    model: Model
    sequence: NetworkSequence
    calibration: Calibration
    shape: tuple[int, ...]
    first_pass_cache: FirstPassCache = field(default_factory=dict)

    @property
    def tilings(self) -> list[AxisTiling]:
        """The tilings of the y and x axes."""
        return get_axis_tilings(self.model.config, self.calibration, self.shape)

    def get_input_box(self, planes: range, rows: slice, columns: slice) -> Box:
        """Return the box of image voxels for these working voxels and their margin planes."""
        grid = self.calibration.grid
        margin = get_margin_plane_count(self.model.config)
        z_slice = slice(
            max(planes.start - margin, 0) * grid.binning, (planes.stop + margin) * grid.binning
        )
        slices_yx = (
            slice(
                axis_slice.start * grid.period // WORKING_PERIOD,
                axis_slice.stop * grid.period // WORKING_PERIOD,
            )
            for axis_slice in (rows, columns)
        )
        return tuple(
            slice(axis_slice.start, min(axis_slice.stop, length))
            for axis_slice, length in zip((z_slice, *slices_yx), self.shape, strict=True)
        )

    def start_first_pass(
        self, tile: InferenceTile, read: Callable[[Box], np.ndarray]
    ) -> Slab | None:
        """Read `tile` and dispatch its first pass. Return None if it has no signal."""
        if cached := self.first_pass_cache.pop(tile.key, None):
            return cached
        binning = self.calibration.grid.binning
        statistics = self.calibration.levels
        planes, rows, columns = tile
        box = self.get_input_box(planes, rows.input_slice, columns.input_slice)
        z_origin = box[0].start // binning
        is_3d = self.shape[0] > binning
        padded = pad_to_compiled_shape(
            self.model.config,
            statistics,
            self.calibration.preprocess(read(box)),
            slice(planes.start - z_origin, planes.stop - z_origin) if is_3d else None,
            (rows.size, columns.size),
            get_batch_sizes().passes_per_slab,
        )
        if not padded.active_passes.any():
            return None
        return run_first_pass(self.model, self.sequence, padded, statistics)

    def _iter_tiles(self, planes: range, rows: slice, columns: slice) -> Iterator[InferenceTile]:
        """Yield the tiles whose valid regions cover these working voxels."""
        depth = get_batch_sizes().passes_per_slab * self.model.config.backbone.planes
        slabs = (planes[start : start + depth] for start in range(0, len(planes), depth))
        spans_yx = map(AxisTiling.iter_spans, self.tilings, (rows, columns), strict=True)
        return (InferenceTile(*position) for position in product(slabs, *spans_yx))

    def get_tile_at(self, voxel: tuple[int, ...]) -> InferenceTile:
        """Return a tile that contains this image voxel near its middle plane.

        The tile has a CPU slab's depth, so that it is the same on every device.
        """
        grid = self.calibration.grid
        planes_per_pass = self.model.config.backbone.planes
        depth = CPU_BATCH_SIZES.passes_per_slab * planes_per_pass
        plane_count, *plane_shape = grid.get_working_shape(self.shape)
        start = max(min(voxel[0] // grid.binning - depth // 2, plane_count - depth), 0)
        start -= start % planes_per_pass
        y, x = (
            min(int(coordinate * grid.zoom), length - 1)
            for coordinate, length in zip(voxel[1:], plane_shape, strict=True)
        )
        planes = range(start, min(start + depth, plane_count))
        return next(self._iter_tiles(planes, slice(y, y + 1), slice(x, x + 1)))

    def _dispatch_tiles(
        self, tiles: Iterator[InferenceTile], read: Callable[[Box], np.ndarray]
    ) -> Iterator[tuple[InferenceTile, Slab, np.ndarray | None]]:
        """Dispatch all passes of each tile with signal, and yield it with its slab and clumps."""
        started = ((tile, slab) for tile in tiles if (slab := self.start_first_pass(tile, read)))
        for tile, slab in _prefetch(started, _PREFETCH_COUNT):
            yield tile, *run_later_passes(self.model, self.sequence, slab, tile.valid_region)

    def predict(
        self,
        output: Predictions,
        planes: range,
        rows: slice,
        columns: slice,
        read: Callable[[Box], np.ndarray],
    ) -> bool:
        """Write the predictions for a window of the working grid into `output`.

        Args:
            output: Arrays of the window's size, which are overwritten.
            planes: The window's working planes.
            rows: Its working rows.
            columns: Its working columns.
            read: Returns the raw image voxels in a box.

        Returns:
            Whether any tile had signal, so that a network was run.
        """
        output.maps[:] = BACKGROUND_MAPS
        output.clump_mask[:] = False
        has_signal = False
        steps_px = (1, self.model.config.clumps.step_px)
        dispatched = self._dispatch_tiles(self._iter_tiles(planes, rows, columns), read)
        for tile, slab, clump_mask in _prefetch(dispatched, _PREFETCH_COUNT):
            has_signal = True
            z = slice(tile.planes.start - planes.start, tile.planes.stop - planes.start)
            sources = (slab.fetch_maps(), clump_mask)
            for target, source, step_px in zip(output, sources, steps_px, strict=True):
                if source is not None:
                    y, tile_y = _get_overlap_slices(tile.rows, rows, step_px)
                    x, tile_x = _get_overlap_slices(tile.columns, columns, step_px)
                    target[z, ..., y, x] = source[: len(tile.planes), ..., tile_y, tile_x]
        return has_signal


def get_axis_tilings(
    config: ModelConfig, calibration: Calibration, shape: tuple[int, ...]
) -> list[AxisTiling]:
    """Return the tilings of y and x for an image of `shape`, in `calibration.axes` order."""
    grid = calibration.grid
    plane_count, *plane_shape = grid.get_working_shape(shape)
    return [
        select_axis_tiling(config, grid, calibration.typical_diameter_px, length, plane_count == 1)
        for length in plane_shape
    ]
