"""Detection of overlapping tiles that are counted as separate images."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.inputs import Input
from ranca_jax.io.tiles.grouping import TileGroup, group_tiles, list_tiles
from ranca_jax.io.tiles.metadata import read_metadata_positions
from ranca_jax.io.tiles.positions import Tile
from ranca_jax.measurement.quality_flags import OVERLAP_FLAG
from ranca_jax.options import Options

# Fields at unrelated positions may overlap by chance, but only tiles line up.
_MIN_ALIGNED_FRACTION = 0.9
_OVERLAP_FRACTION_RANGE = (0.01, 0.6)
_MAX_FILL_RATIO = 10  # with more, the images share a position, such as the default of 0
_OVERLAP_NOTE = (
    "the metadata shows that these images are overlapping tiles, so the nuclei in the overlaps "
    "are counted twice: to count them as one image, pass --tiles metadata"
)
log = logging.getLogger(__name__)


def _are_overlapping(tiles: list[Tile], options: Options) -> bool:
    try:
        positions = read_metadata_positions(tiles) if len(tiles) > 1 else None
        if positions is None:
            return False
        grid = next(TileGroup(tiles, positions).iter_grids(options.voxel_size))
    except RancaError:
        return False
    if grid.fill_ratio > _MAX_FILL_RATIO:
        return False
    narrowest, widest = np.sort(grid.find_pairs()[1][:, 1:], axis=1).T
    low, high = _OVERLAP_FRACTION_RANGE
    return bool(((low < narrowest) & (narrowest < high) & (widest > _MIN_ALIGNED_FRACTION)).any())


def flag_overlapping_tiles(inputs: Sequence[Input], options: Options) -> list[Input]:
    """Return `inputs`, with a flag and a note on those whose metadata shows that they overlap."""
    tiles = []
    for entry in inputs:
        with suppress(RancaError):  # reported when the input is processed
            tiles += list_tiles(entry, options.axes) if entry.files else []
    groups = ([tiles[k] for k in indices] for indices in group_tiles(tiles, by_container=True))
    overlapping = {
        tile.input for group in groups if _are_overlapping(group, options) for tile in group
    }
    if overlapping:
        log.warning("%s: %s", min(entry.path for entry in overlapping), _OVERLAP_NOTE)

    def add_flag(entry: Input) -> Input:
        origin = replace(entry.origin, flags=(OVERLAP_FLAG,), notes=(_OVERLAP_NOTE,))
        return replace(entry, origin=origin, read_sources=lambda: entry.sources)

    return [add_flag(entry) if entry in overlapping else entry for entry in inputs]
