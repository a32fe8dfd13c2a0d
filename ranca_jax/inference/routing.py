"""Assignment of a slab's tiles to later networks, by their uncertainty."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ranca_jax.config import ModelConfig, Refinement, Routing
from ranca_jax.geometry import ceil_div, get_box_shape
from ranca_jax.inference.forward import Slab
from ranca_jax.inference.refinement import RefinementTiling, TileOrigins
from ranca_jax.networks.outputs import FOREGROUND, SIZE, SIZE_UNIT_PX, UNCERTAINTY
from ranca_jax.networks.quantized_maps import DIAMETER_TABLE, PROBABILITY_SCALE, QuantizedMaps
from ranca_jax.numba_jit import numba_jit

_SAMPLING_STEP_PX = 2
_SMALL_NUCLEUS_ZOOM = 1.5  # the factor by which small nuclei are upsampled for a specialist
# Indices along the first axis of `TileStatistics.sums`.
_UNCERTAINTY_SUM, _CLUMP_UNCERTAINTY_SUM, _FOREGROUND_AREA, _DIAMETER_SUM, _CLUMP_AREA, _AREA = (
    range(6)
)

ValidRegion = tuple[slice, slice]  # the rows and columns of a slab whose predictions are used
TileValues = Float[np.ndarray, "pass row column"]
TileMask = Bool[np.ndarray, "pass row column"]


@numba_jit
def _accumulate_tile_sums(
    sums: np.ndarray,
    maps: QuantizedMaps,
    clump_mask: np.ndarray,
    bounds: np.ndarray,
    mask_shift: int,
    tile_px: int,
) -> None:
    """Add the sampled pixels within `bounds` to `sums`. `clump_mask` has step 2**`mask_shift`."""
    top, bottom, left, right = bounds
    planes_per_pass = len(maps) // sums.shape[1]
    for z in range(len(maps)):
        for y in range(top, bottom, _SAMPLING_STEP_PX):
            row_sums = sums[:, z // planes_per_pass, (y - top) // tile_px]
            for column in range(sums.shape[3]):
                uncertainty = clump_uncertainty = foreground_area = clump_area = area = 0
                diameter_sum = 0.0
                start = left + column * tile_px
                for x in range(start, min(start + tile_px, right), _SAMPLING_STEP_PX):
                    in_clump = clump_mask[z, y >> mask_shift, x >> mask_shift]
                    is_foreground = maps[z, FOREGROUND, y, x] > PROBABILITY_SCALE // 2
                    uncertainty += maps[z, UNCERTAINTY, y, x]
                    clump_uncertainty += maps[z, UNCERTAINTY, y, x] * in_clump
                    diameter_sum += DIAMETER_TABLE[maps[z, SIZE, y, x]] * is_foreground
                    foreground_area += is_foreground
                    clump_area += in_clump
                    area += 1
                row_sums[_UNCERTAINTY_SUM, column] += uncertainty / PROBABILITY_SCALE
                row_sums[_CLUMP_UNCERTAINTY_SUM, column] += clump_uncertainty / PROBABILITY_SCALE
                row_sums[_FOREGROUND_AREA, column] += foreground_area
                row_sums[_DIAMETER_SUM, column] += diameter_sum
                row_sums[_CLUMP_AREA, column] += clump_area
                row_sums[_AREA, column] += area


class TileStatistics(NamedTuple):
    """Sums over the pixels of each refinement tile in a slab's valid region."""

    sums: Float[np.ndarray, "6 pass row column"]
    valid_region: ValidRegion
    tile_px: int

    @classmethod
    def from_maps(
        cls,
        config: ModelConfig,
        maps: QuantizedMaps,
        clump_mask: np.ndarray,
        valid_region: ValidRegion,
    ) -> TileStatistics:
        """Estimate the sums from every second row and column of `maps`."""
        tile_px = config.refinement.tile_px
        rows, columns = valid_region
        tile_counts = [ceil_div(length, tile_px) for length in get_box_shape(valid_region)]
        sums = np.zeros((6, ceil_div(len(maps), config.backbone.planes), *tile_counts))
        bounds = np.array([rows.start, rows.stop, columns.start, columns.stop])
        _accumulate_tile_sums(sums, maps, clump_mask, bounds, config.clumps.step_px // 2, tile_px)
        return cls(sums * _SAMPLING_STEP_PX**2, valid_region, tile_px)

    def get_origins(self, selected: TileMask) -> TileOrigins:
        """Return the origins of the `selected` tiles, in the slab's pixels."""
        rows, columns = self.valid_region
        offset = [0, rows.start, columns.start]
        return np.argwhere(selected) * [1, self.tile_px, self.tile_px] + offset

    @property
    def diameter_px(self) -> TileValues:
        """The mean predicted diameter, which tends to `SIZE_UNIT_PX` with little foreground."""
        return (self.sums[_DIAMETER_SUM] + 8 * SIZE_UNIT_PX) / (self.sums[_FOREGROUND_AREA] + 8)

    @property
    def uncertainty_px(self) -> TileValues:
        """The summed uncertainty, which is the expected number of wrong pixels."""
        return self.sums[_UNCERTAINTY_SUM]

    def get_region_sums(self, in_clumps: bool) -> tuple[TileValues, TileValues]:
        """Return the summed uncertainty and the area, inside or outside the clump region."""
        uncertainty_px = self.sums[_CLUMP_UNCERTAINTY_SUM]
        area_px = self.sums[_CLUMP_AREA]
        if in_clumps:
            return uncertainty_px, area_px
        return self.uncertainty_px - uncertainty_px, self.sums[_AREA] - area_px


class SpecialistTiles(NamedTuple):
    """Tiles for the clump specialists if `in_clumps`, and otherwise for the isolated one."""

    in_clumps: bool
    tiling: RefinementTiling
    origins: TileOrigins


class TileAssignment(NamedTuple):
    """The tiles for the rest of the cascade, and those for the specialists."""

    cascade_origins: TileOrigins
    specialists: list[SpecialistTiles]


def _get_covering_origins(
    tiling: RefinementTiling, valid_region: ValidRegion, pass_mask: Bool[np.ndarray, " pass"]
) -> TileOrigins:
    """Return the tiles that cover `valid_region` in each pass of `pass_mask`.

    Along an axis on which `tiling` has no margin, the tile starts at the slab's origin.
    """
    starts_yx = (
        range(axis_slice.start if output_px < input_px else 0, axis_slice.stop, output_px)
        for axis_slice, output_px, input_px in zip(
            valid_region, tiling.output_shape, tiling.input_shape, strict=True
        )
    )
    return np.array([*product(np.flatnonzero(pass_mask), *starts_yx)], int).reshape(-1, 3)


def assign_tiles(
    refinement: Refinement,
    routing: Routing,
    statistics: TileStatistics,
    slab: Slab,
    use_specialists: bool,
) -> TileAssignment:
    """Assign each tile to the cascade, to one kind of specialist, or to no further network.

    If a pass has so many specialist tiles that their margins would cost more than the whole pass,
    one specialist covers that pass with a few large tiles.

    Args:
        refinement: The size and margin of a tile.
        routing: The uncertainty thresholds.
        statistics: The first pass's sums for each tile.
        slab: The slab that `statistics` describes.
        use_specialists: If False, tiles are assigned only to the cascade.

    Returns:
        The tiles for each network.
    """
    is_3d = len(slab.planes) > 1
    depth_factor = slab.maps.shape[1] * routing.volume_factor if is_3d else 1
    nucleus_area_px = np.pi / 4 * statistics.diameter_px**2 * depth_factor
    expected_errors = statistics.uncertainty_px / nucleus_area_px  # in nuclei
    if not is_3d:
        mean = expected_errors.sum() * statistics.tile_px**2 / statistics.sums[_AREA].sum()
        expected_errors += routing.pooled_share * (mean - expected_errors)
    # Positive where a tile has more uncertainty inside the clump region than outside it.
    clump_excess = statistics.get_region_sums(True)[0] - statistics.get_region_sums(False)[0]
    thresholds = np.where(clump_excess > 0, routing.clump_doubt, routing.isolated_doubt)
    needs_specialist = (expected_errors >= thresholds) & use_specialists
    is_small = statistics.diameter_px < routing.finer_below_px[is_3d]
    region = statistics.valid_region
    region_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in region)
    large_tiles = []
    standard_tiles = []
    is_uncovered = np.ones((len(expected_errors), 1, 1), bool)
    for zoom, matches_zoom in ((1.0, ~is_small), (_SMALL_NUCLEUS_ZOOM, is_small)):
        selected = needs_specialist & matches_zoom
        standard = RefinementTiling.from_config(refinement, zoom)
        large = RefinementTiling.from_region(refinement, zoom, region_shape, slab.extent.tolist())
        large_count = len(_get_covering_origins(large, region, np.ones(1, bool)))
        standard_cost = selected.sum((1, 2), keepdims=True) * math.prod(standard.input_shape)
        is_covered = standard_cost >= large_count * math.prod(large.input_shape)
        is_clump_pass = np.sum(clump_excess * selected, (1, 2), keepdims=True) > 0
        for in_clumps in (False, True):
            pass_mask = (is_covered & (is_clump_pass == in_clumps)).ravel()
            origins = _get_covering_origins(large, region, pass_mask)
            large_tiles.append(SpecialistTiles(in_clumps, large, origins))
            tile_mask = selected & ~is_covered & ((clump_excess > 0) == in_clumps)
            origins = statistics.get_origins(tile_mask)
            standard_tiles.append(SpecialistTiles(in_clumps, standard, origins))
        is_uncovered &= ~is_covered
    needs_cascade = (expected_errors >= routing.cascade_doubt) & ~needs_specialist & is_uncovered
    return TileAssignment(statistics.get_origins(needs_cascade), large_tiles + standard_tiles)
