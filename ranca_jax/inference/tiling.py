"""The fixed grid of overlapping tiles on which the first stage runs.

The grid depends only on the image, so every block gets the same prediction for the same pixel.
Lengths are in working pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ranca_jax.config import ModelConfig
from ranca_jax.geometry import ceil_div, round_up
from ranca_jax.inference.resample import WORKING_PERIOD, Grid

# Each (height, width) pair is compiled once. A larger tile would not fit in a CPU's cache.
COMPILED_TILE_SIZES = (128, 192, 256, 320, 384, 512)
HALO_PLANES = 6  # enough for a fragment at the tip of a nucleus to be merged with it
MAX_WINDOW_VOXELS = 30e6  # decoded at once; about 850 MB in crowded tissue
# Candidates for (`wide_tile_count`, `wide_tile_size`), from the longest period to the shortest.
_PERIOD_CANDIDATES = ((6, 320), (3, 320), (2, 320), (1, 320), (1, 192), (1, 64))
_MAX_SMALL_DIAMETER_PX = 14  # in 3D, nuclei up to this diameter need half the margin and halo


class Span(NamedTuple):
    """A tile along one axis: its input is `size` pixels from `start`."""

    start: int
    size: int
    valid_slice: slice  # the pixels for which this tile's predictions are used

    @property
    def input_slice(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def relative_valid_slice(self) -> slice:
        """`valid_slice`, relative to `start`."""
        return slice(self.valid_slice.start - self.start, self.valid_slice.stop - self.start)


@dataclass(frozen=True)
class AxisTiling:
    """The tiles along one axis. On a long axis, a narrow tile straddles each default block border.

    The narrow tile spans both blocks' halos, so that neither block runs a wide tile of the other.
    """

    length: int
    margin: int  # input pixels on each side of a tile's valid region
    halo: int
    wide_tile_size: int  # the length of a wide tile's valid region
    wide_tile_count: int  # between two narrow tiles

    @property
    def period(self) -> int:
        """The distance between narrow tiles, which is the default block length."""
        return self.wide_tile_count * self.wide_tile_size + 2 * self.halo

    @property
    def is_single_block(self) -> bool:
        """Whether the axis is at most slightly longer than a block, so splitting costs more."""
        return self.length <= self.period + 2 * (self.halo + self.margin)

    def _iter_equal_spans(self) -> Iterator[Span]:
        """Yield tiles of the one compiled size that minimizes their total input length."""
        overlap = 2 * self.margin

        def count_tiles(size: int) -> int:
            return max(1, ceil_div(self.length - overlap, size - overlap))

        candidates = (size for size in COMPILED_TILE_SIZES if size > overlap)
        size = min(candidates, key=lambda size: (count_tiles(size) * size, -size))
        starts = [index * (size - overlap) for index in range(count_tiles(size))]
        borders = [0, *(start + self.margin for start in starts[1:]), self.length]
        for index, start in enumerate(starts):
            yield Span(start, size, slice(borders[index], borders[index + 1]))

    def _iter_periodic_spans(self, first_period: int) -> Iterator[Span]:
        """Yield narrow and wide tiles, from period number `first_period` to the end of the axis."""
        for border in count(first_period * self.period, self.period):
            start = border - self.halo
            for width in (2 * self.halo, *[self.wide_tile_size] * self.wide_tile_count):
                valid_slice = slice(max(start, 0), min(start + width, self.length))
                if valid_slice.start >= self.length:
                    return
                yield Span(max(start - self.margin, 0), width + 2 * self.margin, valid_slice)
                start += width

    def iter_spans(self, axis_slice: slice) -> Iterator[Span]:
        """Yield the tiles whose valid regions overlap `axis_slice`, in order."""
        spans = (
            self._iter_equal_spans()
            if self.is_single_block
            else self._iter_periodic_spans(axis_slice.start // self.period)
        )
        for span in spans:
            if span.valid_slice.start >= axis_slice.stop:
                return
            if span.valid_slice.stop > axis_slice.start:
                yield span


def estimate_voxel_cost(grid: Grid) -> float:
    """Return the decoding memory per working voxel of `grid`, relative to no resampling."""
    return max(1, grid.binning / grid.zoom**2 / 3)


def select_axis_tiling(
    config: ModelConfig, grid: Grid, diameter_px: float, length: int, is_2d: bool
) -> AxisTiling:
    """Select the tiling of one axis.

    Args:
        config: The model's config.
        grid: The image's working grid.
        diameter_px: The typical nucleus diameter, in image pixels.
        length: The length of the axis, in working pixels.
        is_2d: Whether the working image has a single plane.

    Returns:
        The tiling with the longest period whose blocks fit in `MAX_WINDOW_VOXELS` or, if there is
        none, with the shortest period.
    """
    # Imported here, so that importing this module does not import JAX.
    from ranca_jax.networks.backbone import get_backbone

    needs_full_margin = is_2d or diameter_px * grid.zoom > _MAX_SMALL_DIAMETER_PX
    nucleus_margin = WORKING_PERIOD * (2 if needs_full_margin else 1)
    context_margin = round_up(get_backbone(config.backbone).context_margin_px, WORKING_PERIOD)
    margin = max(nucleus_margin, context_margin)
    plane_count = 4 if is_2d else 6 * HALO_PLANES
    for tile_count, tile_size in _PERIOD_CANDIDATES:
        tiling = AxisTiling(length, margin, 2 * nucleus_margin, tile_size, tile_count)
        voxel_count = (tiling.period + 2 * tiling.halo) ** 2 * plane_count
        if voxel_count * estimate_voxel_cost(grid) <= MAX_WINDOW_VOXELS:
            break
    return tiling
