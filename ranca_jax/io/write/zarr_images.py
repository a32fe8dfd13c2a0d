"""Write nucleus labels, cell labels and probabilities as OME-Zarr 0.5.

Chunks are aligned with the blocks, so no two tasks write to the same chunk.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranca_jax.geometry import Box, ceil_div
from ranca_jax.io.atomic import remove_path
from ranca_jax.io.image_source import CoordinateTransform
from ranca_jax.io.write.output import (
    ImageResults,
    LabelImage,
    Output,
    ProbabilityMaps,
    WriteContext,
)
from ranca_jax.options import FILTER_OPTIONS

_TARGET_CHUNK_SHAPE = (16, 512, 512)
_MAX_COARSEST_LEVEL_PX = 512


def _select_chunk_length(block_length: int, image_length: int, target_length: int) -> int:
    """Return a chunk length near `target_length` that crosses no boundary between blocks."""
    if block_length >= image_length:
        return min(image_length, target_length)
    divisor = max(length for length in range(1, target_length + 1) if block_length % length == 0)
    return divisor if divisor > target_length // 4 else block_length


def _compute_level_factors(shape: tuple[int, ...], scale: tuple[float, ...]) -> list[np.ndarray]:
    """Return each level's (z, y, x) downsampling factors relative to level 0.

    The z axis is downsampled only once the voxels are approximately isotropic.
    """
    factors = [np.ones(3, int)]
    while len(factors) < 2 or max(shape[1:]) / factors[-1][1] > _MAX_COARSEST_LEVEL_PX:
        voxel_depth, voxel_height, _ = factors[-1] * scale
        halves_z = voxel_depth < 1.5 * voxel_height and shape[0] > factors[-1][0]
        factors.append(factors[-1] * [2 if halves_z else 1, 2, 2])
    return factors


class _LeadingAxis(NamedTuple):
    """An axis that precedes z."""

    metadata: dict[str, str]
    length: int
    chunk_length: int
    scale: float = 1.0


def _create_levels(
    path: Path,
    shape: tuple[int, ...],
    chunk_shape: tuple[int, ...],
    dtype: Any,
    transform: CoordinateTransform,
    leading_axes: Sequence[_LeadingAxis] = (),
) -> list[Any]:
    """Open or create the arrays of a label pyramid, finest first. The shapes are (z, y, x).

    With `leading_axes`, the store has a single level. With a channel axis, it is no label image.
    """
    import zarr

    axes = [axis.metadata for axis in leading_axes]
    axes += [
        {"name": name, "type": "space"} | ({"unit": unit} if unit else {})
        for name, unit in zip("zyx", transform.units, strict=True)
    ]
    level_factors = _compute_level_factors(shape, transform.scale)
    level_factors = level_factors[:1] if leading_axes else level_factors
    offsets = [0.0] * len(leading_axes) + list(transform.translation)
    translations = [{"type": "translation", "translation": offsets}] if any(offsets) else []
    leading_scale = [axis.scale for axis in leading_axes]
    datasets = [
        {
            "path": str(level_index),
            "coordinateTransformations": [
                {"type": "scale", "scale": leading_scale + (factors * transform.scale).tolist()},
                *translations,
            ],
        }
        for level_index, factors in enumerate(level_factors)
    ]
    has_channels = axes[0]["type"] == "channel"
    metadata: dict[str, Any] = {"version": "0.5"} | ({} if has_channels else {"image-label": {}})
    metadata["multiscales"] = [{"name": "nuclei", "axes": axes, "datasets": datasets}]
    group = zarr.open_group(path, mode="a", zarr_format=3)
    group.attrs.update({"ome": metadata, "ranca-jax": "result"})
    leading_shape = [axis.length for axis in leading_axes]
    return [
        group.require_array(
            str(level_index),
            shape=(*leading_shape, *map(ceil_div, shape, factors.tolist(), strict=True)),
            chunks=(*(axis.chunk_length for axis in leading_axes), *chunk_shape),
            dtype=dtype,
            dimension_names=[axis["name"] for axis in axes],
        )
        for level_index, factors in enumerate(level_factors)
    ]


def _create_pyramid(
    path: Path,
    image: LabelImage,
    dtype: Any,
    transform: CoordinateTransform,
    channel_count: int = 0,
) -> list[Any]:
    """Return the arrays of `_create_levels` for `image`, with chunks that fit its blocks."""
    chunk_shape = tuple(
        map(_select_chunk_length, image.block_shape, image.shape, _TARGET_CHUNK_SHAPE, strict=True)
    )
    channel_axis = _LeadingAxis({"name": "c", "type": "channel"}, channel_count, channel_count)
    leading_axes = [channel_axis] if channel_count else []
    return _create_levels(path, image.shape, chunk_shape, dtype, transform, leading_axes)


def create_time_series_array(
    path: Path,
    time_count: int,
    shape: tuple[int, ...],
    dtype: Any,
    transform: CoordinateTransform,
    time_step_s: float | None,
) -> Any:
    """Create an OME-Zarr label image with a single level, and return its (t, z, y, x) array.

    Args:
        path: The store's directory.
        time_count: The number of time points.
        shape: The (z, y, x) shape of a time point, in voxels.
        dtype: The type of the label ids.
        transform: The transform from voxels to physical coordinates.
        time_step_s: The interval between time points in seconds, or None if it is unknown.
    """
    metadata = {"name": "t", "type": "time"} | ({"unit": "second"} if time_step_s else {})
    time_axis = _LeadingAxis(metadata, time_count, 1, time_step_s or 1.0)
    chunk_shape = tuple(map(min, shape, _TARGET_CHUNK_SHAPE, strict=True))
    [array] = _create_levels(path, shape, chunk_shape, dtype, transform, [time_axis])
    return array


@dataclass(frozen=True)
class _LevelWriter:
    """Writes one pyramid level, with one task for each tile.

    Attributes:
        array: The Zarr array to write.
        tile_shape: The (z, y, x) shape of a tile, in this level's voxels.
        source: The `LabelImage` for level 0; the next finer Zarr array for any other level.
    """

    array: Any
    tile_shape: tuple[int, ...]
    source: Any

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.array.shape, self.tile_shape, strict=True))

    @property
    def source_strides(self) -> list[int]:
        """The downsampling factor from `source` along each axis: 1 or 2."""
        lengths = zip(self.source.shape, self.array.shape, strict=True)
        return [2 if source_length > length else 1 for source_length, length in lengths]

    def get_tile_box(self, tile_index: int, factors: Any = (1, 1, 1)) -> Box:
        """Return the box of a tile, with its coordinates multiplied by `factors`."""
        grid_index = np.unravel_index(tile_index, self.grid_shape)
        return tuple(
            slice(int(index * step * factor), int(min((index + 1) * step, length) * factor))
            for index, step, length, factor in zip(
                grid_index, self.tile_shape, self.array.shape, factors, strict=True
            )
        )

    def rasterize_tile(self, tile_index: int) -> None:
        """Write a tile of level 0, one layer of chunks at a time."""
        tile_box = self.get_tile_box(tile_index)
        z_slice, *yx_slices = tile_box
        rasterize = self.source.create_rasterizer(tile_box)
        chunk_depth = self.array.chunks[0]
        for z in range(z_slice.start, z_slice.stop, chunk_depth):
            box = (slice(z, min(z + chunk_depth, z_slice.stop)), *yx_slices)
            self.array[box] = rasterize(box, self.array.dtype)

    def downsample_tile(self, tile_index: int) -> None:
        """Write a tile by subsampling the next finer level."""
        source_box = self.get_tile_box(tile_index, self.source_strides)
        strided_box = tuple(
            slice(axis_slice.start, axis_slice.stop, stride)
            for axis_slice, stride in zip(source_box, self.source_strides, strict=True)
        )
        self.array[self.get_tile_box(tile_index)] = self.source[strided_box]


def _write_pyramid(path: Path, image: LabelImage, context: WriteContext) -> None:
    """Write all levels. A completion file for each level lets a resumed run skip it."""
    completion_directory = path.with_suffix(".levels")
    if not path.exists():
        remove_path(completion_directory)
    completion_directory.mkdir(exist_ok=True)
    dtype = np.promote_types(image.id_dtype, np.uint32)
    arrays = _create_pyramid(path, image, dtype, context.placement)
    factors = np.ones(3, int)
    for level_index, array in enumerate(arrays):
        if level_index == 0:
            writer = _LevelWriter(array, image.block_shape, image)
        else:
            tile_shape = tuple(np.multiply(array.chunks, (1, 2, 2)).tolist())
            writer = _LevelWriter(array, tile_shape, arrays[level_index - 1])
            factors = factors * writer.source_strides
        if not (completion_path := completion_directory / str(level_index)).exists():
            tile_indices = [
                tile_index
                for tile_index in range(math.prod(writer.grid_shape))
                if image.may_have_labels(writer.get_tile_box(tile_index, factors))
            ]
            task = _LevelWriter.downsample_tile if level_index else _LevelWriter.rasterize_tile
            context.map_tasks(f"labels, level {level_index}", task, writer, tile_indices)
            completion_path.touch()


def _copy_block_probabilities(shared: tuple[ProbabilityMaps, Any], block_index: int) -> None:
    probabilities, array = shared
    for box, slab in probabilities.iter_slabs(block_index):
        array[:, *box] = slab


def _write_probabilities(path: Path, results: ImageResults, context: WriteContext) -> None:
    probabilities = results.probabilities
    [array] = _create_pyramid(path, results.nuclei, np.uint8, context.placement, channel_count=2)
    block_indices = range(len(probabilities))
    context.map_tasks(
        "probabilities", _copy_block_probabilities, (probabilities, array), block_indices
    )


LABELS = Output(
    "_labels.ome.zarr",
    lambda request: request.uses_chunked_formats and request.options.labels,
    lambda path, results, context: _write_pyramid(path, results.nuclei, context),
    {*FILTER_OPTIONS},
)
OUTPUTS = [
    LABELS,
    Output(
        "_cells.ome.zarr",
        lambda request: request.uses_chunked_formats and request.options.expand,
        lambda path, results, context: _write_pyramid(path, results.cells, context),
        {*FILTER_OPTIONS, "expand"},
    ),
    Output(
        "_probabilities.ome.zarr",
        lambda request: request.uses_chunked_formats and request.options.probabilities,
        _write_probabilities,
        set(),
    ),
]
