"""Finding the mosaics among the inputs, with their positions from a file or from metadata."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.inputs import Input
from ranca_jax.io.tiles.csv_positions import read_csv_positions
from ranca_jax.io.tiles.grouping import TileGroup, get_container, group_tiles, list_tiles
from ranca_jax.io.tiles.metadata import read_metadata_positions
from ranca_jax.io.tiles.positions import Tile
from ranca_jax.io.tiles.stitchers import read_xml_positions
from ranca_jax.options import Options

ErrorHandler = Callable[[RancaError, Path], None]
# Above either of these, the tiles in different directories are different samples.
_MAX_FILL_RATIO = 4
_MAX_OVERLAP_FRACTION = 0.35  # of a tile's volume


def _read_metadata_group(tiles: list[Tile]) -> TileGroup:
    if positions := read_metadata_positions(tiles):
        return TileGroup(tiles, positions)
    has_position = [bool(tile.source.stage_position_um or tile.source.placement) for tile in tiles]
    raise RancaError(
        f"--tiles metadata finds no position for {tiles[np.argmin(has_position)].input.files[0]}: "
        "leave out any image that is no tile, or give --tiles a CSV file with the columns image, "
        "z_um, y_um and x_um"
    )


def _may_belong_to(entry: Input, tiles: Sequence[Tile]) -> bool:
    """Return whether the unreadable input `entry` may be a tile of the same mosaic as `tiles`."""
    first = tiles[0]
    return (
        first.is_only_scene
        and entry.origin.location.acquisition == first.input.origin.location.acquisition
        and entry.origin.location.well == first.input.origin.location.well
        and entry.path.is_relative_to(os.path.commonpath({tile.directory for tile in tiles}))
    )


def iter_metadata_groups(
    inputs: Sequence[Input], options: Options, report_error: ErrorHandler
) -> Iterator[TileGroup]:
    """Yield one mosaic for each directory or file, unless each tile has a directory of its own.

    A mosaic with an unreadable tile is left out, after `report_error` is called.
    """
    tiles = []
    unreadable_inputs = []
    for entry in inputs:
        try:
            tiles += list_tiles(entry, options.axes)
        except RancaError as error:
            report_error(error, entry.files[0])
            unreadable_inputs.append(entry)
    groups = group_tiles(tiles, by_container=True)
    for indices in groups if len(groups) < len(tiles) else group_tiles(tiles, by_container=False):
        members = [tiles[index] for index in indices]
        if not any(_may_belong_to(entry, members) for entry in unreadable_inputs):
            try:
                yield _read_metadata_group(members)
            except RancaError as error:
                report_error(error, members[0].input.files[0])


def _select_tiles(group: TileGroup, indices: list[int]) -> TileGroup:
    positions = group.positions._replace(values=group.positions.values[indices])
    return TileGroup([group.tiles[index] for index in indices], positions)


def _do_containers_collide(group: TileGroup, options: Options) -> bool:
    grid = next(group.iter_grids(options.voxel_size))
    if grid.fill_ratio > _MAX_FILL_RATIO:
        return True
    pairs, fractions = grid.find_pairs()
    return any(
        get_container(group.tiles[first]) != get_container(group.tiles[second])
        for first, second in pairs[fractions.prod(1) > _MAX_OVERLAP_FRACTION]
    )


def iter_file_groups(path: Path, inputs: Sequence[Input], options: Options) -> Iterator[TileGroup]:
    """Yield one mosaic for each experiment; or for each directory, if those take the same space."""
    if not path.is_file():
        raise RancaError(f"--tiles {path} is not a file: give a CSV or XML file, or 'metadata'")
    tiles = [tile for entry in inputs for tile in list_tiles(entry, options.axes)]
    read_positions = read_xml_positions if path.suffix.lower() == ".xml" else read_csv_positions
    all_tiles = TileGroup(tiles, read_positions(path, tiles))
    for indices in group_tiles(tiles, by_container=False):
        group = _select_tiles(all_tiles, indices)
        container_groups = group_tiles(group.tiles, by_container=True)
        if 1 < len(container_groups) < len(indices) and _do_containers_collide(group, options):
            yield from (_select_tiles(group, members) for members in container_groups)
        else:
            yield group
