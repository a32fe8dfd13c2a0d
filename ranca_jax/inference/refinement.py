"""Refinement of selected tiles of a slab by a later network, with the slab kept on the device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from ranca_jax.config import BackboneConfig, Refinement
from ranca_jax.geometry import ceil_div, round_up
from ranca_jax.inference.forward import (
    DeviceMaps,
    Planes,
    Slab,
    average_streams,
    get_batch_sizes,
    get_input_planes,
)
from ranca_jax.model import Model, get_backbone_config, takes_context
from ranca_jax.networks.backbone import Weights, get_backbone, predict_patch, vmap_patches
from ranca_jax.networks.outputs import SIZE, UNCERTAINTY, VECTOR, Maps
from ranca_jax.networks.quantized_maps import BACKGROUND_MAPS, dequantize_maps, quantize_maps
from ranca_jax.trace_cache import jit_with_trace_cache

TileOrigins = Int[np.ndarray, "tile 3"]  # each tile's pass index, first row and first column
RegionMask = Bool[Array, "pass plane y x"]
PlaneShape = tuple[int, int]  # row and column counts

_REFERENCE_TILE_PX = 80  # `BatchSizes.tiles_per_batch` is given for inputs of this width
_MAX_INPUT_PX = 288  # above this, a specialist's working memory is mapped again for each tile
_SIZE_MULTIPLE_PX = 32  # limits the number of input shapes, each of which is compiled


class RefinementTiling(NamedTuple):
    """The geometry of refinement tiles. Shapes are in the slab's pixels."""

    zoom: float  # the factor by which a tile is upsampled for the network
    output_shape: PlaneShape
    input_shape: PlaneShape  # the output with its margins
    use_predicted_uncertainty: bool  # if False, the slab's uncertainty channel is preserved

    @classmethod
    def from_config(cls, refinement: Refinement, zoom: float = 1.0) -> RefinementTiling:
        """Return the tiling with the standard size, `refinement.tile_px`."""
        output_px = refinement.tile_px
        input_px = output_px + 2 * refinement.margin_px
        return cls(zoom, (output_px, output_px), (input_px, input_px), bool(refinement.routing))

    @classmethod
    def from_region(
        cls, refinement: Refinement, zoom: float, region_shape: PlaneShape, extent: PlaneShape
    ) -> RefinementTiling:
        """Return large tiles that cover `region_shape` of a slab's `extent` with little overlap."""
        overlap_px = 2 * refinement.margin_px
        max_input_px = int(_MAX_INPUT_PX / zoom) // _SIZE_MULTIPLE_PX * _SIZE_MULTIPLE_PX
        max_input_px = max(max_input_px, 2 * overlap_px)

        def get_axis_sizes(region_px: int, extent_px: int) -> tuple[int, int]:
            if extent_px <= max_input_px:
                return (round_up(extent_px, _SIZE_MULTIPLE_PX),) * 2
            tile_count = ceil_div(region_px, max_input_px - overlap_px)
            input_px = round_up(ceil_div(region_px, tile_count) + overlap_px, _SIZE_MULTIPLE_PX)
            return input_px - overlap_px, input_px

        sizes_yx = map(get_axis_sizes, region_shape, extent, strict=True)
        output_shape, input_shape = zip(*sizes_yx, strict=True)
        return cls(zoom, output_shape, input_shape, bool(refinement.routing))


def _zoom_planes(planes: Array, zoom: float) -> Array:
    """Resize the last two axes by the factor `zoom`."""
    if zoom == 1:
        return planes
    shape = (*planes.shape[:-2], *(round(length * zoom) for length in planes.shape[-2:]))
    return jax.image.resize(planes, shape, "linear", antialias=zoom < 1)


def _zoom_maps(maps: Maps, zoom: float) -> Maps:
    """Resize `maps` by the factor `zoom`, and scale their vectors and sizes to match."""
    if zoom == 1:
        return maps
    vector_yx = slice(VECTOR.start + 1, VECTOR.stop)
    maps = _zoom_planes(maps, zoom).at[..., vector_yx, :, :].multiply(zoom)
    return maps.at[..., SIZE, :, :].add(np.log2(zoom))


def _pad_to_shape(array: Array, min_shape: tuple[int, ...], fill_value: ArrayLike) -> Array:
    """Pad the end of the last two axes with `fill_value`, to at least `min_shape`."""
    shape = (*array.shape[:-2], *map(max, array.shape[-2:], min_shape, strict=True))
    if shape == array.shape:
        return array
    padded = jnp.broadcast_to(fill_value, shape)
    return jax.lax.dynamic_update_slice(padded, array, (0,) * array.ndim)


def _slice_tile(
    array: Array, start: ArrayLike, count: int, origin: Array, shape: PlaneShape
) -> Array:
    """Slice `count` entries from `start` on axis 0, and `shape` from `origin` on the last two."""
    starts: tuple[ArrayLike, ...] = (start, *[0] * (array.ndim - 3), origin[0], origin[1])
    return jax.lax.dynamic_slice(array, starts, (count, *array.shape[1:-2], *shape))


@jit_with_trace_cache(static_argument_count=3)
def _gather_tiles(
    config: BackboneConfig,
    margin: int,
    shape: PlaneShape,
    planes: Planes,
    maps: DeviceMaps,
    region_mask: RegionMask | None,
    origins: Int[Array, "tile 3"],
) -> tuple[Array, Array, Array | None]:
    """Return the input planes, current maps and region mask of the tile at each of `origins`."""
    planes = _pad_to_shape(planes, shape, np.float32(0))
    maps = _pad_to_shape(maps, shape, BACKGROUND_MAPS)
    region_mask = None if region_mask is None else _pad_to_shape(region_mask, shape, np.False_)

    def gather_tile(origin: Array) -> tuple[Array, Array, Array | None]:
        pass_index = origin[0]
        origin_yx = origin[1:]
        start, count = get_input_planes(config, len(planes), margin, pass_index)
        return (
            _slice_tile(planes, start, count, origin_yx, shape),
            _slice_tile(maps, pass_index, 1, origin_yx, shape)[0],
            None
            if region_mask is None
            else _slice_tile(region_mask, pass_index, 1, origin_yx, shape)[0],
        )

    return jax.vmap(gather_tile)(origins)


@jit_with_trace_cache(static_argument_count=4)
def _predict_tiles(
    config: BackboneConfig,
    tiling: RefinementTiling,
    use_context: bool,
    average_with_previous: bool,
    streams: tuple[Weights, ...],
    tiles: tuple[Array, Array, Array | None],
    output_offsets: Int[Array, "tile 2"],
    extents: Int[Array, "tile 2"],
) -> Array:
    """Return the new quantized maps of `tiles`, cropped to `tiling.output_shape`."""

    def predict_tile(
        planes: Array, previous: Array, region_mask: Array | None, offset: Array, extent: Array
    ) -> Array:
        previous_maps = dequantize_maps(previous)
        in_region = True if region_mask is None else region_mask[:, None]
        context = _zoom_maps(previous_maps * in_region, tiling.zoom) if use_context else None
        inputs = _zoom_planes(planes, tiling.zoom)
        outputs = [predict_patch(config, weights, inputs, context, extent) for weights in streams]
        maps = average_streams([*outputs, previous_maps] if average_with_previous else outputs)
        updated = jnp.where(in_region, quantize_maps(_zoom_maps(maps, 1 / tiling.zoom)), previous)
        if not tiling.use_predicted_uncertainty:
            updated = updated.at[:, UNCERTAINTY].set(previous[:, UNCERTAINTY])
        updated = jax.lax.optimization_barrier(updated)
        return _slice_tile(updated, 0, len(updated), offset, tiling.output_shape)

    return vmap_patches(predict_tile)(*tiles, output_offsets, extents)


@partial(jax.jit, donate_argnums=1)
def _scatter_tiles(tiles: Array, maps: DeviceMaps, origins: Int[Array, "tile 3"]) -> DeviceMaps:
    """Return `maps` with `tiles` written at `origins`."""
    row_count, column_count = maps.shape[-2:]
    dimensions = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4), (0,), (0, 3, 4))
    padded = _pad_to_shape(maps, tiles.shape[-2:], BACKGROUND_MAPS)
    return jax.lax.scatter(padded, origins, tiles, dimensions)[..., :row_count, :column_count]


def _iter_batches(origins: TileOrigins, tile_area_px: int) -> Iterator[TileOrigins]:
    """Yield batches of two fixed sizes, each compiled once. The last tile is repeated to fill."""
    small_size, large_size = (
        max(size * _REFERENCE_TILE_PX**2 // tile_area_px, 1)
        for size in get_batch_sizes().tiles_per_batch
    )
    while len(origins):
        size = large_size if len(origins) > large_size * 2 // 3 else small_size
        yield origins.take(range(size), axis=0, mode="clip")
        origins = origins[size:]


def refine_tiles(
    model: Model,
    names: Sequence[str],
    slab: Slab,
    tiling: RefinementTiling,
    origins: TileOrigins,
    region_mask: RegionMask | None = None,
    average_with_previous: bool = False,
) -> Slab:
    """Replace a slab's maps on some tiles by the mean prediction of some networks.

    Args:
        model: The trained model.
        names: The networks to average, which share one architecture.
        slab: The input planes and the current maps.
        tiling: The tiles' shape and zoom.
        origins: The origin of each tile's output, in the slab's pixels.
        region_mask: If given, the context is zero outside it, and the maps change only inside it.
        average_with_previous: Whether the current maps count as one more stream in the mean.

    Returns:
        A new slab, whose maps are computed asynchronously.
    """
    if not len(origins):
        return slab
    config = get_backbone_config(model.config, names[0])
    streams = tuple(map(model.get_weights, names))
    use_context = takes_context(model.config, names[0])
    stride = get_backbone(config).stride * tiling.zoom.as_integer_ratio()[1]
    input_shape = round_up(tiling.input_shape[0], stride), round_up(tiling.input_shape[1], stride)
    output_shape = np.array(tiling.output_shape)
    max_origin = np.maximum(slab.maps.shape[-2:] - output_shape, 0)
    tile_area_px = round(math.prod(input_shape) * tiling.zoom**2)
    results = []
    for batch in _iter_batches(origins.astype(np.int32), tile_area_px):
        batch[:, 1:] = np.minimum(batch[:, 1:], max_origin)
        # Centre each input on its output, then shift it into the image as far as the output allows.
        centred = batch[:, 1:] - (input_shape - output_shape) // 2
        shifted = np.minimum(centred, slab.extent - input_shape)
        input_origins = batch.copy()
        input_origins[:, 1:] = np.maximum(shifted, batch[:, 1:] + output_shape - input_shape).clip(
            0
        )
        tiles = _gather_tiles(
            config, slab.margin, input_shape, slab.planes, slab.maps, region_mask, input_origins
        )
        offsets = (batch - input_origins)[:, 1:]
        extents = np.ceil((slab.extent - input_origins[:, 1:]) * tiling.zoom).astype(np.int32)
        tile_maps = _predict_tiles(
            config, tiling, use_context, average_with_previous, streams, tiles, offsets, extents
        )
        results.append((tile_maps, batch))
    # Results are written last, so that a tile's context does not depend on its batch.
    maps = jnp.copy(slab.maps)
    for tile_maps, batch in results:
        maps = _scatter_tiles(tile_maps, maps, batch)
    return replace(slab, maps=maps)
