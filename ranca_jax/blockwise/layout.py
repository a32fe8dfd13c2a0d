"""The grid of blocks over an image, and the margins that each block reads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ranca_jax.config import ModelConfig
from ranca_jax.errors import RancaError
from ranca_jax.geometry import (
    Box,
    Shape,
    ceil_div,
    get_box_origin,
    get_box_shape,
    get_relative_box,
    make_box,
    round_up,
)
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import WORKING_PERIOD
from ranca_jax.inference.tiling import (
    COMPILED_TILE_SIZES,
    HALO_PLANES,
    MAX_WINDOW_VOXELS,
    estimate_voxel_cost,
)

_MAX_BLOCK_COUNT = 2**23
_MAX_WINDOW_AREA_PX = 2**26
_DEFAULT_BLOCK_DEPTH = 96  # in working planes
# The default block shapes of an image that is not rescaled.
_UNSCALED_BLOCK_SHAPE_2D = (1, 2048, 2048)
_UNSCALED_BLOCK_SHAPE_3D = (_DEFAULT_BLOCK_DEPTH, 704, 704)
_SLAB_DEPTH_MULTIPLE = 8  # in working planes: a multiple of the depth of a device slab
# The limit on the volume of a window divided by that of its block. It applies only to layouts
# with more than _MAX_UNCHECKED_BLOCK_COUNT blocks.
_MAX_WINDOW_OVERHEAD = 20
_MAX_UNCHECKED_BLOCK_COUNT = 64


def check_block_count(source_name: str, extent: Shape, block_shape: Shape | None) -> None:
    """Raise RancaError if a box of shape `extent` has too many blocks. No voxel is needed.

    Args:
        source_name: The image's path or name, for the error message.
        extent: The (z, y, x) shape to segment, in voxels.
        block_shape: The user's block shape, or None for the default of an unscaled image.
    """
    block_shape = block_shape or (
        _UNSCALED_BLOCK_SHAPE_2D if extent[0] == 1 else _UNSCALED_BLOCK_SHAPE_3D
    )
    block_count = math.prod(map(ceil_div, extent, block_shape, strict=True))
    if block_count > _MAX_BLOCK_COUNT:
        raise RancaError(
            f"{source_name} has the shape {extent}, which gives {block_count:,} blocks of "
            f"{','.join(map(str, block_shape))} voxels, and the limit is {_MAX_BLOCK_COUNT:,}: "
            "pass a larger --block, or count a part with --crop"
        )


@dataclass(frozen=True)
class Layout:
    """A grid of blocks, indexed in raster order. It has no per-block state, so any size is cheap.

    A block's window is the block plus its halo. Lengths are (z, y, x) voxels of the image. The
    field names are keys of stored records.

    Attributes:
        shape: The shape of the full image.
        origin: The origin of the crop that the blocks cover.
        extent: The shape of that crop.
        block: The shape of a block.
        unit: The alignment of windows. An aligned window has the same resampling and pooling
            grids as the full image.
        halo: The maximum distance from a nucleus's centroid to its boundary.
        reach: The maximum context that the networks read beyond the halo.
        depth_axis: The axis along which a block is split into slabs.
        slab_planes: The number of planes in a slab.
    """

    shape: Shape
    origin: Shape
    extent: Shape
    block: Shape
    unit: Shape = (1, 1, 1)
    halo: Shape = (0, 0, 0)
    reach: Shape = (0, 0, 0)
    depth_axis: int = 0
    slab_planes: int = 1

    @classmethod
    def from_calibration(
        cls,
        shape: Shape,
        crop_box: Box,
        calibration: Calibration,
        config: ModelConfig,
        block_shape: Shape | None,
    ) -> Layout:
        """Lay out blocks to segment `crop_box`. If `block_shape` is None, the tiling sets it."""
        from ranca_jax.inference.padding import get_margin_plane_count
        from ranca_jax.inference.predictor import get_axis_tilings

        grid = calibration.grid
        axes = calibration.axes
        tilings = get_axis_tilings(config, calibration, tuple(shape[axis] for axis in axes))

        def to_image_voxels(working_planes: int, *working_px: int) -> Shape:
            lengths = (
                working_planes * grid.binning,
                *(length * grid.period // WORKING_PERIOD for length in working_px),
            )
            return tuple(lengths[axis] for axis in np.argsort(axes))

        periods = (
            round_up(tiling.length + 1, WORKING_PERIOD) if tiling.is_single_block else tiling.period
            for tiling in tilings
        )
        block_shape = block_shape or to_image_voxels(_DEFAULT_BLOCK_DEPTH, *periods)
        max_tile_size = COMPILED_TILE_SIZES[-1]
        layout = cls(
            shape=shape,
            origin=tuple(get_box_origin(crop_box).tolist()),
            extent=get_box_shape(crop_box),
            block=tuple(map(min, block_shape, get_box_shape(crop_box), strict=True)),
            unit=to_image_voxels(config.backbone.planes, WORKING_PERIOD, WORKING_PERIOD),
            halo=to_image_voxels(HALO_PLANES, *(tiling.halo for tiling in tilings)),
            reach=to_image_voxels(get_margin_plane_count(config), max_tile_size, max_tile_size),
            depth_axis=calibration.depth_axis,
        )
        area_px = max(math.prod(layout._window_shape[axis] * grid.zoom for axis in axes[1:]), 1)
        plane_cost = area_px * estimate_voxel_cost(grid)
        layout._check_limits(plane_cost)
        max_depth = int(MAX_WINDOW_VOXELS / plane_cost) - 2 * HALO_PLANES
        slab_depth = max(max_depth // _SLAB_DEPTH_MULTIPLE, 1) * _SLAB_DEPTH_MULTIPLE
        return replace(layout, slab_planes=slab_depth * grid.binning)

    @property
    def _window_shape(self) -> Shape:
        return tuple(
            min(block_length + 2 * halo, length)
            for block_length, halo, length in zip(self.block, self.halo, self.shape, strict=True)
        )

    def _check_limits(self, window_area_px: float) -> None:
        block_text = ",".join(map(str, self.block))
        if len(self) > _MAX_BLOCK_COUNT or window_area_px > _MAX_WINDOW_AREA_PX:
            raise RancaError(
                f"the block shape {block_text} gives {len(self):,} blocks of "
                f"{window_area_px:,.0f} working pixels per plane, and the limits are "
                f"{_MAX_BLOCK_COUNT:,} and {_MAX_WINDOW_AREA_PX:,}: change or omit --block"
            )
        max_window_voxels = _MAX_WINDOW_OVERHEAD * math.prod(self.block)
        if (
            len(self) > _MAX_UNCHECKED_BLOCK_COUNT
            and math.prod(self._window_shape) > max_window_voxels
        ):
            min_block_text = ",".join(map(str, np.minimum(np.multiply(2, self.halo), self.extent)))
            raise RancaError(
                f"the block shape {block_text} is so small that nearly all the work would be in "
                f"the margins: give --block {min_block_text} or more, or omit it"
            )

    @property
    def crop_box(self) -> Box:
        return make_box(self.origin, self.extent)

    @property
    def grid_shape(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(map(ceil_div, self.extent, self.block, strict=True))

    def __len__(self) -> int:
        return math.prod(self.grid_shape)

    def get_block_box(self, index: int) -> Box:
        """Return a block's box without the halo. It owns the nuclei whose centroids it contains."""
        offset = np.multiply(np.unravel_index(index, self.grid_shape), self.block)
        return make_box(offset + self.origin, np.minimum(self.block, self.extent - offset))

    def expand_box(self, box: Box, margin: Shape) -> Box:
        """Return `box` grown by `margin`, aligned outwards to `unit`, and clipped to the image."""
        return tuple(
            slice(
                max((axis_slice.start - axis_margin) // unit * unit, 0),
                min(round_up(axis_slice.stop + axis_margin, unit), length),
            )
            for axis_slice, axis_margin, unit, length in zip(
                box, margin, self.unit, self.shape, strict=True
            )
        )

    def iter_slabs(self, index: int) -> Iterator[Box]:
        """Yield the boxes that partition block `index` along `depth_axis`."""
        box = self.get_block_box(index)
        axis = self.depth_axis
        for start in range(box[axis].start, box[axis].stop, self.slab_planes):
            planes = slice(start, min(start + self.slab_planes, box[axis].stop))
            yield *box[:axis], planes, *box[axis + 1 :]

    def iter_blocks_near(self, box: Box) -> Iterator[int]:
        """Yield the indices of the blocks whose nuclei may overlap `box`."""
        margins = (halo + unit - 1 for halo, unit in zip(self.halo, self.unit, strict=True))
        grid_shape = self.grid_shape
        index_ranges = (
            range(
                max((axis_slice.start - margin) // block_length, 0),
                min((axis_slice.stop + margin - 1) // block_length + 1, block_count),
            )
            for axis_slice, margin, block_length, block_count in zip(
                get_relative_box(box, self.crop_box), margins, self.block, grid_shape, strict=True
            )
        )
        return ((z * grid_shape[1] + y) * grid_shape[2] + x for z, y, x in product(*index_ranges))
