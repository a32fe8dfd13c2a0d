"""What a record stores about a mosaic: each tile's position, and how well each seam fits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranca_jax.io.image_source import VoxelSize
from ranca_jax.io.tiles.grid import Neighbours, TileGrid

MAX_RESIDUAL_VOXELS = 2.0


class TilePlacement(NamedTuple):
    """One tile. The record stores it as a JSON list, so the field order is part of the format.

    Attributes:
        name: The tile's name in messages and in the report.
        input_index: Which of the mosaic's inputs has the tile.
        scene_index: Which scene of that input is the tile.
        position_index: The tile's index along the scene's P axis.
        shape: Its (z, y, x) shape in voxels.
        origin: The index of its first voxel in the mosaic.
        correction: How far `origin` is from the given position, in voxels.
        gain: The factor that, with `offset`, equalizes its nuclear channel for segmentation.
        offset: The intensity that is added after `gain`.
    """

    name: str
    input_index: int
    scene_index: int
    position_index: int
    shape: tuple[int, ...]
    origin: tuple[int, ...] = (0, 0, 0)
    correction: tuple[int, ...] = (0, 0, 0)
    gain: float = 1.0
    offset: float = 0.0


class Seam(NamedTuple):
    """The comparison of two tiles in their overlap. The field order is part of the format.

    Attributes:
        neighbours: The two tiles.
        has_structure: Whether the overlap shows more than noise.
        correlation: Of the two tiles where they match best; None if they do not match.
        residual: The distance in voxels between that match and the tiles' final positions.
    """

    neighbours: Neighbours
    has_structure: bool
    correlation: float | None
    residual: float | None

    @property
    def is_misfit(self) -> bool:
        if self.residual is None:
            return self.has_structure
        return self.residual > MAX_RESIDUAL_VOXELS


@dataclass(frozen=True)
class MosaicLayout:
    """The tiles of a mosaic.

    Attributes:
        tiles: Each tile's position.
        seams: The fit of each pair of neighbours. Empty until the tiles are registered.
        voxel_um: The voxel size of all tiles.
        axes: The user's axis letters for the tiles' files, or None.
        description: Where the positions come from, as a phrase that follows "positions from".
        keeps_positions: Whether a stitcher had refined the positions, so that they were kept.
        registration_key: A hash of all that the registration depends on.
        background: The equalized intensity that segmentation sees where there is no tile. A step
            down to 0 would flatten the contrast of the nuclei beside it.
    """

    tiles: tuple[TilePlacement, ...]
    seams: tuple[Seam, ...]
    voxel_um: VoxelSize
    axes: str | None
    description: str
    keeps_positions: bool
    registration_key: str = ""
    background: float = 0.0

    def list_placements(self) -> list[TilePlacement]:
        """Return the tiles without the fields that have no effect on the mosaic's voxels."""
        return [tile._replace(name="", correction=()) for tile in self.tiles]

    def create_grid(self) -> TileGrid:
        origins = np.array([tile.origin for tile in self.tiles])
        return TileGrid(origins, np.array([tile.shape for tile in self.tiles]))
