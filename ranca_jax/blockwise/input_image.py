"""An image item with the options applied: its channels, voxel size and crop."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ranca_jax.blockwise.sources import InMemorySource, MosaicSource, PlaneCache, Source
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, Shape, get_box_shape
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.image_source import CoordinateTransform, Volume
from ranca_jax.io.integer_overflow import correct_overflow
from ranca_jax.io.tiles.source import get_mosaic_reader
from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.options import Options

IN_MEMORY_VOXELS = 2**27
NUCLEAR_SOURCE = "nuclear"  # the key of the nuclear channel in `InputImage.sources`


@dataclass(frozen=True)
class ImageHeader:
    """The metadata of an image item. The field names are keys of stored records."""

    shape: Shape
    dtype: str
    voxel_um: Spacing | None
    placement: CoordinateTransform | None = None
    time: int | None = None  # the index of the time point
    notes: tuple[str, ...] = ()  # assumptions that are reported to the user

    @property
    def is_2d(self) -> bool:
        return self.shape[0] == 1


def get_crop_box(shape: Shape, options: Options) -> Box:
    """Return `options.crop` clipped to an image of `shape`, or the full image if it is None."""
    axis_ranges = options.crop or ((0, None),) * 3
    box = tuple(
        slice(start, min(stop or length, length))
        for (start, stop), length in zip(axis_ranges, shape, strict=True)
    )
    if min(get_box_shape(box)) < 1:
        crop_text = ",".join(f"{start}:{stop or ''}" for start, stop in axis_ranges)
        raise RancaError(
            f"the crop {crop_text} contains no voxel of the image: "
            f"give ranges inside its (z, y, x) shape {shape}"
        )
    return box


def is_large(shape: Shape) -> bool:
    """Return whether an image of `shape` is too large to load into memory at once."""
    return math.prod(shape) > IN_MEMORY_VOXELS


@dataclass(frozen=True, eq=False)
class InputImage:
    """The sources and the header of one image item.

    Attributes:
        item: The scene, position or time point.
        options: The options that select its channels and override its voxel size.
        staging_directory: Where decoded planes are cached; None for no disk cache.
        reads_lazily: Without `staging_directory`, read each box on demand instead of loading
            the full volume.
    """

    item: ImageItem
    options: Options
    staging_directory: Path | None = None
    reads_lazily: bool = False

    def create_source(self, volume: Volume, name: str) -> Source:
        """Wrap `volume` for block-wise reads. `name` is its subdirectory in the plane cache."""
        if reader := get_mosaic_reader(volume.source):
            tiles = [
                self.create_source(
                    replace(
                        reader.get_tile_volume(index, volume.fixed_indices),
                        is_unsigned=volume.is_unsigned,
                    ),
                    f"{name}/{index}",
                )
                for index in range(len(reader.tiles))
            ]
            if name != NUCLEAR_SOURCE:
                return MosaicSource(volume, reader.grid, tiles)
            levels = [(tile.gain, tile.offset) for tile in reader.layout.tiles]
            return MosaicSource(volume, reader.grid, tiles, levels, reader.layout.background)
        if self.staging_directory is None:
            return volume if self.reads_lazily else InMemorySource(volume)
        # An in-memory array is staged too, so that it is not sent to every worker.
        if volume.source.decodes_full_planes or isinstance(volume.source.array, np.ndarray):
            return PlaneCache(volume, self.staging_directory / name)
        return volume

    @cached_property
    def _nuclear_volume_and_notes(self) -> tuple[Volume, list[str]]:
        return self.item.select_nuclear_channel(self.options.channel)

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The nuclear channel, and by index the channels of the markers and then of the foci."""
        marker_volumes = {
            str(index): correct_overflow(self.item.get_channel(marker.channel))
            for index, marker in enumerate(self.options.measured_channels)
        }
        volumes = {NUCLEAR_SOURCE: self._nuclear_volume_and_notes[0], **marker_volumes}
        return {name: self.create_source(volume, name) for name, volume in volumes.items()}

    @cached_property
    def header(self) -> ImageHeader:
        item = self.item
        is_2d = item.shape[0] == 1
        volume, notes = self._nuclear_volume_and_notes
        user_sizes = self.options.voxel_size or (None, None, None)
        z_um, y_um, x_um = (
            user_size or file_size
            for user_size, file_size in zip(user_sizes, item.source.voxel_um, strict=True)
        )
        voxel_um = (z_um or 1.0, y_um, x_um) if y_um and x_um and (z_um or is_2d) else None
        if voxel_um is None and item.shape[0] > 1:
            missing = "no z step" if y_um and x_um else "no voxel size"
            notes = [
                *notes,
                f"{missing} is known: voxels are taken as cubes, and sizes given in them "
                "(--voxel-size)",
            ]
        if is_2d and self.options.planes:
            raise RancaError(
                f"{item.source_name} is a 2D image, so --planes {self.options.planes:g} does not "
                "apply: omit it"
            )
        return ImageHeader(
            shape=item.shape,
            dtype=volume.dtype.name,
            voxel_um=voxel_um,
            placement=item.source.placement,
            time=item.fixed_indices.get("T"),
            notes=tuple(notes),
        )
