"""Voxel sources for block-wise reads, and records of those reads for cache invalidation."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ranca_jax.geometry import Box, Shape
from ranca_jax.io.atomic import atomic_write, remove_path
from ranca_jax.io.fingerprints import compute_array_digest
from ranca_jax.io.image_source import FULL_BOX, ArrayKey, FileArray, Volume
from ranca_jax.io.tiles.grid import TileGrid


class Source(Protocol):
    """One channel of an image, indexed by (z, y, x) box."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, box: Box) -> np.ndarray: ...

    def compute_stat_fingerprint(self, box: Box) -> str | None:
        """Return a fingerprint of the files that store `box`, or None if they are unknown."""
        ...


@dataclass(eq=False)
class InMemorySource:
    """Loads the full volume on the first read, and serves all reads from memory."""

    volume: Volume
    _voxels: np.ndarray | None = None
    _stat_fingerprint: str | None = None  # taken when `_voxels` was loaded
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def shape(self) -> Shape:
        return self.volume.shape

    @property
    def dtype(self) -> np.dtype:
        return self.volume.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        with self._lock:
            if self._voxels is None:
                self._stat_fingerprint = self.volume.compute_stat_fingerprint(FULL_BOX)
                self._voxels = self.volume[FULL_BOX]
        return self._voxels[box]

    def compute_stat_fingerprint(self, box: Box) -> str | None:
        if self._voxels is None:
            return self.volume.compute_stat_fingerprint(FULL_BOX)
        return self._stat_fingerprint


def _raise_plane_not_staged(key: ArrayKey) -> np.ndarray:
    raise FileNotFoundError(
        "a worker cannot find the staged planes in the output directory: "
        "choose an output directory on a file system that all workers share"
    )


@dataclass(frozen=True)
class PlaneCache:
    """A disk cache of decoded planes, for formats that decode a full plane to read any crop."""

    volume: Volume
    directory: Path

    @property
    def shape(self) -> Shape:
        return self.volume.shape

    @property
    def dtype(self) -> np.dtype:
        return self.volume.dtype

    @property
    def wraps_local_array(self) -> bool:
        """Whether the volume is in this process's memory, so that no worker can stage it."""
        return isinstance(self.volume.source.array, np.ndarray)

    def __reduce__(self) -> tuple:
        volume = self.volume
        if self.wraps_local_array:  # workers read the staged planes, so do not pickle the array
            placeholder = FileArray(volume.source.array.shape, self.dtype, _raise_plane_not_staged)
            volume = replace(volume, source=replace(volume.source, array=placeholder))
        return PlaneCache, (volume, self.directory)

    def stage_plane(self, z: int) -> Path:
        """Return the path of plane `z`, after decoding it if it is not cached."""
        box = (slice(z, z + 1), *FULL_BOX[1:])
        path = self.directory / f"{z}-{self.compute_stat_fingerprint(box)}.npy"
        if not path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary_path:
                np.save(temporary_path, self.volume[box][0])
        return path

    def evict_planes_before(self, z: int) -> None:
        for path in self.directory.glob("[0-9]*.npy"):
            if int(path.stem.partition("-")[0]) < z:
                remove_path(path)

    def __getitem__(self, box: Box) -> np.ndarray:
        paths = map(self.stage_plane, range(*box[0].indices(self.shape[0])))
        return np.stack([np.array(np.load(path, mmap_mode="r")[box[1:]]) for path in paths])

    def compute_stat_fingerprint(self, box: Box) -> str | None:
        return self.volume.compute_stat_fingerprint(box)


@dataclass(frozen=True, eq=False)
class MosaicSource:
    """One channel of a mosaic. Each tile has its own source, so that no fused plane is staged.

    Attributes:
        volume: The channel.
        grid: The tiles' positions.
        tiles: A source for each tile.
        levels: The gain and the offset that equalize each tile; empty to keep the intensities.
        fill_value: The intensity where there is no tile.
        preferred_tile: A tile that supplies every voxel that it has, even across its seams.
    """

    volume: Volume
    grid: TileGrid
    tiles: Sequence[Source]
    levels: Sequence[tuple[float, float]] = ()
    fill_value: float = 0
    preferred_tile: int | None = None

    @property
    def shape(self) -> Shape:
        return self.volume.shape

    @property
    def dtype(self) -> np.dtype:
        return self.volume.dtype

    def _read_tile(self, tile_index: int, box: Box) -> np.ndarray:
        voxels = self.tiles[tile_index][box]
        if not self.levels or self.levels[tile_index] == (1, 0):
            return voxels
        gain, offset = self.levels[tile_index]
        equalized = voxels * np.float32(gain)
        np.add(equalized, offset, out=equalized, where=voxels != 0)  # zeros may be padding
        if self.dtype.kind in "iu":
            np.rint(equalized, out=equalized).clip(max=np.iinfo(self.dtype).max, out=equalized)
        return equalized.astype(self.dtype, copy=False)

    def __getitem__(self, box: Box) -> np.ndarray:
        return self.grid.read(
            self._read_tile, box, self.dtype, self.preferred_tile, self.fill_value
        )

    def compute_stat_fingerprint(self, box: Box) -> str | None:
        fingerprints = [
            self.tiles[tile_index].compute_stat_fingerprint(tile_box)
            for tile_index, tile_box in self.grid.get_tile_boxes(box).items()
        ]
        return (
            None
            if None in fingerprints
            else compute_array_digest(np.array([*fingerprints, ""], "S"))
        )


def list_plane_caches(source: Source) -> list[tuple[PlaneCache, int]]:
    """Return the plane caches of `source`, each with the index in `source` of its first plane."""
    parts = (
        zip(source.tiles, source.grid.origins[:, 0].tolist(), strict=True)
        if isinstance(source, MosaicSource)
        else [(source, 0)]
    )
    return [(part, z) for part, z in parts if isinstance(part, PlaneCache)]


def _select_tile(source: Source, tile_index: int | None) -> Source:
    """Return `source`, or if it is a mosaic, its raw voxels with priority for one tile."""
    if tile_index is None or not isinstance(source, MosaicSource):
        return source
    return replace(source, levels=(), preferred_tile=tile_index)


class ReadRecord(NamedTuple):
    """One read of a box. It is stored as a JSON list, so the field order is part of the format."""

    source: str
    starts: tuple[int, ...]
    stops: tuple[int, ...]
    stat_fingerprint: str | None
    digest: str  # of the voxels
    tile_index: int | None = None  # that of the `ReadRecorder`


@dataclass(frozen=True)
class ReadRecorder:
    """Reads from `sources` and records each read, so that a later run can detect changes."""

    sources: Mapping[str, Source]
    read_records: list[ReadRecord] | None = field(default_factory=list)  # None disables recording
    tile_index: int | None = None  # a mosaic gives this tile's raw voxels wherever it has any

    def read(self, source_name: str, box: Box) -> np.ndarray:
        source = _select_tile(self.sources[source_name], self.tile_index)
        if self.read_records is None:
            return source[box]
        fingerprint = source.compute_stat_fingerprint(box)
        voxels = source[box]
        starts = tuple(int(axis_slice.start) for axis_slice in box)
        stops = tuple(int(axis_slice.stop) for axis_slice in box)
        digest = compute_array_digest(voxels)
        self.read_records.append(
            ReadRecord(source_name, starts, stops, fingerprint, digest, self.tile_index)
        )
        return voxels


def are_reads_unchanged(read_records: list[ReadRecord], sources: Mapping[str, Source]) -> bool:
    """Return whether every box in `read_records` still has its recorded content.

    A box is read and hashed again only if its stat fingerprint is missing or has changed.
    """

    def is_unchanged(record: ReadRecord) -> bool:
        source = _select_tile(sources[record.source], record.tile_index)
        box = tuple(map(slice, record.starts, record.stops, strict=True))
        return (
            record.stat_fingerprint is not None
            and source.compute_stat_fingerprint(box) == record.stat_fingerprint
        ) or compute_array_digest(source[box]) == record.digest

    return all(map(is_unchanged, read_records))
