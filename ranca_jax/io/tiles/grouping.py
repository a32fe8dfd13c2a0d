"""Which tiles form one mosaic, and their given positions in voxels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_selection import resolve_axes
from ranca_jax.io.image_source import VoxelSize
from ranca_jax.io.inputs import Input
from ranca_jax.io.tiles.grid import TileGrid
from ranca_jax.io.tiles.positions import Tile, TilePositions

_MAX_VOXEL_SIZE_DEVIATION = 0.002
_MAX_OFFSET_VOXELS = 2**31


class TileGroup(NamedTuple):
    """The tiles of one mosaic, with their given positions."""

    tiles: list[Tile]
    positions: TilePositions

    @property
    def inputs(self) -> list[Input]:
        """The inputs that have the tiles, each once."""
        return list(dict.fromkeys(tile.input for tile in self.tiles))

    def get_voxel_um(self, user_voxel_um: VoxelSize | None) -> VoxelSize:
        """Return the user's voxel size, or else that of the positions' source or of the files."""
        sources = (user_voxel_um, self.positions.voxel_um, self.tiles[0].source.voxel_um)
        if self.positions.is_in_voxels:  # a stitcher's voxel size is often its default of 1
            sources = (sources[0], sources[2], sources[1])
        z, y, x = (
            next(filter(None, sizes), None) for sizes in zip(*filter(None, sources), strict=True)
        )
        return z, y, x

    def check_voxel_sizes(self) -> None:
        """Raise RancaError if the tiles' files state different voxel sizes."""
        first = self.tiles[0]
        for tile in self.tiles:
            sizes = np.array([first.source.voxel_um, tile.source.voxel_um], float)
            if (abs(sizes[1] / sizes[0] - 1) > _MAX_VOXEL_SIZE_DEVIATION).any():
                raise RancaError(
                    f"the tile {tile.name} has the voxel size {tile.source.voxel_um} um, but "
                    f"{first.name} has {first.source.voxel_um}: tiles cannot be scaled, so leave "
                    "out the images of another magnification"
                )

    def iter_grids(self, user_voxel_um: VoxelSize | None) -> Iterator[TileGrid]:
        """Yield the tiles' grid as given, and for a stage, under its other seven orientations."""
        shapes = np.array([tile.shape for tile in self.tiles])
        # The tiles of a 2D scan may differ in focus.
        values = (self.positions.values - self.positions.values[0]) * [shapes[:, 0].max() > 1, 1, 1]
        voxel_um = np.array(self.get_voxel_um(user_voxel_um), float)
        if self.positions.is_in_voxels:
            voxel_um = np.ones(3)
        elif np.isnan(voxel_um[1:]).any() or (np.isnan(voxel_um[0]) and values[:, 0].any()):
            raise RancaError(
                f"the tile positions from {self.positions.description} are in micrometres, but "
                f"the voxel size of {self.tiles[0].name} is unknown: pass --voxel-size"
            )
        orientations = list(product(([0, 1, 2], [0, 2, 1]), (1, -1), (1, -1)))
        for axes, y_sign, x_sign in orientations if self.positions.is_stage else orientations[:1]:
            offsets = values[:, axes] * [1, y_sign, x_sign] / np.nan_to_num(voxel_um, nan=1)
            origins = np.rint(offsets.clip(-_MAX_OFFSET_VOXELS, _MAX_OFFSET_VOXELS)).astype(int)
            yield TileGrid(origins - origins.min(0), shapes)


def list_tiles(image_input: Input, axes: str | None) -> list[Tile]:
    """Return each scene and stage position of `image_input`. `axes` overrides its metadata."""
    sources = (resolve_axes(source, axes, str(image_input.path)) for source in image_input.sources)
    directory = image_input.directory or image_input.path.parent
    return [
        Tile(image_input, scene_index, position_index, source, directory)
        for scene_index, source in enumerate(sources)
        for position_index in range(source.axis_sizes.get("P", 1))
    ]


def get_experiment_key(tile: Tile) -> tuple[str, ...]:
    """Return what all tiles of a mosaic share, wherever their files are."""
    location = tile.input.origin.location
    scene_well = tile.source.scene.rpartition("/")[0]  # in an OME-Zarr plate
    return location.acquisition, location.plate, location.well, scene_well


def get_container(tile: Tile) -> Path:
    """Return the tile's file if that has several tiles, or else its directory."""
    return tile.directory if tile.is_only_scene else tile.input.path


def group_tiles(tiles: Sequence[Tile], by_container: bool) -> list[list[int]]:
    """Return the indices of the `tiles` of each experiment, and of each container if asked."""
    groups = defaultdict(list)
    for index, tile in enumerate(tiles):
        groups[get_experiment_key(tile), by_container and get_container(tile)].append(index)
    return list(groups.values())
