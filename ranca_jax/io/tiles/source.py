"""The lazy array of a mosaic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_selection import resolve_axes
from ranca_jax.io.image_source import ArrayKey, FileArray, ImageSource, Volume, read_by_planes
from ranca_jax.io.tiles.grid import TileGrid
from ranca_jax.io.tiles.layout import MosaicLayout


@dataclass(frozen=True, eq=False)
class MosaicReader:
    """Reads a mosaic whose axes are `leading_axes`, then Z, Y and X."""

    layout: MosaicLayout
    grid: TileGrid
    tiles: Sequence[Volume]
    leading_axes: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def get_tile_volume(self, tile_index: int, fixed_indices: Mapping[str, int]) -> Volume:
        """Return one tile at `fixed_indices` along the mosaic's leading axes."""
        tile = self.tiles[tile_index]
        return replace(tile, fixed_indices={**fixed_indices, **tile.fixed_indices})

    def _read_volume(self, index: tuple[int, ...], box: ArrayKey) -> np.ndarray:
        fixed_indices = dict(zip(self.leading_axes, index, strict=True))
        return self.grid.read(
            lambda tile, tile_box: self.get_tile_volume(tile, fixed_indices)[tile_box],
            box,
            self.dtype,
        )

    def __call__(self, key: ArrayKey) -> np.ndarray:
        return read_by_planes(self.shape, len(self.leading_axes), self._read_volume, key)

    def list_files(self, key: ArrayKey) -> Iterator[Path]:
        fixed_indices = dict(zip(self.leading_axes, key, strict=False))
        for tile, tile_box in self.grid.get_tile_boxes(key[-3:]).items():
            yield from self.get_tile_volume(tile, fixed_indices).list_files(tile_box) or ()


def get_mosaic_reader(source: ImageSource) -> MosaicReader | None:
    """Return the reader of `source` if its voxels come straight from tiles, or else None."""
    reader = getattr(source.array, "read", None)
    return reader if isinstance(reader, MosaicReader) else None


def _get_leading_sizes(source: ImageSource) -> dict[str, int]:
    return {axis: size for axis in "TCS" if (size := source.axis_sizes.get(axis, 1)) > 1}


def _describe_content(tile: Volume) -> str:
    sizes = _get_leading_sizes(tile.source)
    names = ", ".join(filter(None, tile.source.channels)) if "C" in sizes else ""
    channel_text = f"the channels {names}" if names else f"{sizes.get('C', 1)} channel(s)"
    dimension_text = "2D" if tile.shape[0] == 1 else "3D"
    color_text = " in color" if "S" in sizes else ""
    return (
        f"{dimension_text}{color_text}, with {channel_text} and {sizes.get('T', 1)} time point(s)"
    )


def create_mosaic_source(
    layout: MosaicLayout, input_sources: Sequence[Sequence[ImageSource]], source_name: str
) -> ImageSource:
    """Combine tiles into one lazy source.

    Args:
        layout: The tiles' positions.
        input_sources: The scenes of each of the mosaic's inputs.
        source_name: The mosaic's path, for error messages.
    """
    tiles = []
    for tile in layout.tiles:
        name = f"{source_name}, tile {tile.name}"
        scenes = input_sources[tile.input_index][tile.scene_index :]
        volume = scenes and Volume(
            resolve_axes(scenes[0], layout.axes, name), {"P": tile.position_index}, name
        )
        if not volume or volume.shape != tile.shape:
            raise RancaError(f"{name} has changed since it was counted: run `ranca segment` again")
        tiles.append(volume)
    first = tiles[0]
    for other in tiles:
        if _describe_content(other) != _describe_content(first):
            raise RancaError(
                f"{other.name} is {_describe_content(other)}, but tile {layout.tiles[0].name} is "
                f"{_describe_content(first)}: all tiles of an image must match"
            )
    grid = layout.create_grid()
    sizes = _get_leading_sizes(first.source)
    shape = (*sizes.values(), *grid.shape)
    dtype = np.result_type(*{tile.dtype for tile in tiles})
    reader = MosaicReader(layout, grid, tiles, "".join(sizes), shape, dtype)
    has_files = all(getattr(tile.source.array, "list_files", None) for tile in tiles)
    return replace(
        first.source,
        array=FileArray(shape, dtype, reader, reader.list_files if has_files else None),
        axes=f"{reader.leading_axes}ZYX",
        voxel_um=layout.voxel_um,
        scene="",
        decodes_full_planes=False,
        placement=None,
        palette_indices=None,
        is_mosaic=True,
    )
