"""The types that the readers of tile positions share."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import UNKNOWN_VOXEL_SIZE, ImageSource, Volume, VoxelSize
from ranca_jax.io.inputs import Input


class Tile(NamedTuple):
    """One scene or stage position of an input, before it has a position in a mosaic."""

    input: Input
    scene_index: int
    position_index: int
    source: ImageSource  # with resolved axes
    directory: Path  # that of the input in the manifest

    @property
    def is_only_scene(self) -> bool:
        return len(self.input.sources) == 1 and self.source.axis_sizes.get("P", 1) == 1

    @property
    def name(self) -> str:
        """The base name of its outputs if it is counted alone, without the time point."""
        scene_suffix = f"_s{self.scene_index}" * (len(self.input.sources) > 1)
        position_suffix = f"_p{self.position_index}" * (self.source.axis_sizes.get("P", 1) > 1)
        return self.input.name + scene_suffix + position_suffix

    @property
    def shape(self) -> tuple[int, ...]:
        return Volume(self.source).shape


class TilePositions(NamedTuple):
    """The given positions of some tiles.

    Attributes:
        values: The (z, y, x) position of each tile's first voxel, with shape (tile count, 3).
        description: Their source, as a phrase that follows "positions from".
        voxel_um: The voxel size that the source states.
        is_in_voxels: Whether `values` are in voxels, and not in micrometres.
        is_refined: Whether a stitcher has refined them.
        is_stage: Whether they are along a stage's axes, whose directions in the image are unknown.
    """

    values: np.ndarray
    description: str
    voxel_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    is_in_voxels: bool = False
    is_refined: bool = False
    is_stage: bool = False


def iter_trailing_paths(path: Path) -> Iterator[str]:
    """Yield the name of `path`, that name with its parent's, and so on up to the full path."""
    yield from ("/".join(path.parts[-count:]) for count in range(1, len(path.parts)))
    yield path.as_posix()


def check_entries_match(
    path: Path, tiles: Sequence[Tile], matches: Sequence[Sequence[int]], labels: Sequence[str]
) -> None:
    """Raise RancaError unless each tile has an entry of the file `path`, and each entry a tile.

    Args:
        path: The file of positions.
        tiles: The tiles.
        matches: For each tile, the indices of the entries that name it.
        labels: For each entry, how an error message refers to it.
    """
    for tile, entry_indices in zip(tiles, matches, strict=True):
        if not entry_indices:
            raise RancaError(
                f"{path} has no position for the image {tile.name} ({tile.input.files[0]}): add "
                "one, or leave that image out of the inputs"
            )
    if unmatched := set(range(len(labels))).difference(*matches):
        raise RancaError(
            f"{path} has a position for {labels[min(unmatched)]}, which is not among the inputs: "
            "add that tile, since the count would lack it, or remove its position"
        )
