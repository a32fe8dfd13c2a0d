"""Lazy resolution levels of a volume, which napari displays without loading the volume."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ranca_jax.blockwise.input_image import is_large
from ranca_jax.geometry import Box, Shape, ceil_div, get_box_shape
from ranca_jax.io.image_source import Volume
from ranca_jax.results.stored import LazyImage

_MAX_COARSEST_LENGTH = 1024
_MAX_DECODED_VOXELS = 2**28  # for one request, which takes about a second
_TYPICAL_CHUNK_DEPTH = 64


class LayerArray(LazyImage):
    """A `LazyImage` that satisfies napari's array protocol."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class _SubsampledVolume:
    """Every n-th row and column of `volume`. A box that is too slow to decode reads as zeros."""

    volume: Volume
    stride: int
    chunk_depth: int  # the number of planes that are decoded to read one
    _last_read: dict[Box, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        depth, height, width = self.volume.shape
        return depth, ceil_div(height, self.stride), ceil_div(width, self.stride)

    @property
    def dtype(self) -> np.dtype:
        return self.volume.dtype

    def is_readable(self, box: Box) -> bool:
        voxel_count = math.prod(get_box_shape(box)) * self.stride**2
        return voxel_count * self.chunk_depth <= _MAX_DECODED_VOXELS

    def __getitem__(self, box: Box) -> np.ndarray:
        # After each pan or zoom, napari reads the same plane again for the layer's thumbnail.
        if (voxels := self._last_read.get(box)) is None:
            self._last_read.clear()
            voxels = self._last_read[box] = self._read(box)
        return voxels

    def _read(self, box: Box) -> np.ndarray:
        voxels = np.zeros(get_box_shape(box), self.dtype)
        if self.is_readable(box):
            stride = self.stride
            rows, columns = (
                slice(axis_slice.start * stride, (axis_slice.stop - 1) * stride + 1)
                for axis_slice in box[1:]
            )
            for plane, z in zip(voxels, range(box[0].start, box[0].stop), strict=True):
                plane[:] = self.volume[slice(z, z + 1), rows, columns][0, ::stride, ::stride]
        return voxels


def build_pyramid(volume: Volume, is_chunked: bool) -> list[LayerArray]:
    """Return the levels of `volume`, finest first: those in its file, then subsampled ones.

    A small volume has only one level.

    Args:
        volume: the full resolution.
        is_chunked: whether its file has 3D chunks, so that reading one plane decodes many.
    """
    if not is_large(volume.shape):
        return [LayerArray(volume)]
    source = volume.source
    arrays = (source.array, *getattr(source.array, "coarse_levels", ()))
    stored = [replace(volume, source=replace(source, array=array)) for array in arrays]
    # A level with one plane would lose the z axis of the others.
    stored = [level for level in stored if (level.shape[0] == 1) == (volume.shape[0] == 1)]
    levels = list(map(LayerArray, stored))
    coarsest = stored[-1]
    chunk_depth = min(_TYPICAL_CHUNK_DEPTH, coarsest.shape[0]) if is_chunked else 1
    stride = 1
    while max(levels[-1].shape[-2:]) > _MAX_COARSEST_LENGTH:
        stride *= 2
        levels.append(LayerArray(_SubsampledVolume(coarsest, stride, chunk_depth)))
    return levels


def has_overview(levels: list[LayerArray]) -> bool:
    """Return whether a full plane of the coarsest of `levels` shows the image, and not zeros."""
    coarsest = levels[-1].volume
    plane_box = (slice(0, 1), *map(slice, (0, 0), coarsest.shape[1:], strict=True))
    return not isinstance(coarsest, _SubsampledVolume) or coarsest.is_readable(plane_box)
