"""Stores of block results: in memory, or one file per block so that a killed run can resume."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import imagecodecs
import numpy as np

from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecord
from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import Box, boxes_overlap, get_box_origin, get_box_shape
from ranca_jax.io.atomic import atomic_write
from ranca_jax.measurement.nuclei import Columns, concatenate_tables
from ranca_jax.run_length import RunLengthLabels


class BlockMetadata(NamedTuple):
    """The part of a block's result that can be loaded without its table and runs."""

    nucleus_count: int
    quality_statistics: dict[str, float]  # additive over blocks
    read_records: list[ReadRecord]


class BlockResult(NamedTuple):
    """The nuclei that a block or a slab owns."""

    columns: Columns
    runs: RunLengthLabels  # in image coordinates; label id k belongs to row k - 1
    quality_statistics: dict[str, float]

    @property
    def nucleus_count(self) -> int:
        return len(next(iter(self.columns.values())))


def merge_slab_results(results: Sequence[BlockResult]) -> BlockResult:
    """Concatenate the results of a block's slabs, offsetting label ids to match the new rows."""
    if len(results) == 1:
        return results[0]
    id_offsets = np.cumsum([0, *(result.nucleus_count for result in results[:-1])])
    statistics = Counter[str]()
    for result in results:
        statistics.update(result.quality_statistics)
    slab_runs = [
        result.runs._replace(label_ids=result.runs.label_ids + offset)
        for result, offset in zip(results, id_offsets, strict=True)
    ]
    columns = concatenate_tables([result.columns for result in results])
    return BlockResult(columns, RunLengthLabels.concatenate(slab_runs), dict(statistics))


class BlockStore(Protocol):
    @property
    def is_persistent(self) -> bool: ...

    def save(self, index: int, result: BlockResult, metadata: BlockMetadata) -> None: ...

    def load_metadata(self, index: int) -> BlockMetadata | None:
        """Return the metadata of block `index`, or None if the block is not stored."""
        ...

    def load_columns(self, index: int) -> Columns: ...

    def load_runs(self, index: int, near_box: Box | None = None) -> RunLengthLabels:
        """Return the runs of block `index`. Runs that do not overlap `near_box` may be omitted."""
        ...


@dataclass(frozen=True)
class MemoryStore:
    blocks: dict[int, tuple[BlockResult, BlockMetadata]] = field(default_factory=dict)
    is_persistent = False

    def save(self, index: int, result: BlockResult, metadata: BlockMetadata) -> None:
        self.blocks[index] = result, metadata

    def load_metadata(self, index: int) -> BlockMetadata | None:
        return self.blocks[index][1] if index in self.blocks else None

    def load_columns(self, index: int) -> Columns:
        return self.blocks[index][0].columns

    def load_runs(self, index: int, near_box: Box | None = None) -> RunLengthLabels:
        return self.blocks[index][0].runs


def _compress_array(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(imagecodecs.zstd_encode(array.tobytes(), level=1), np.uint8)


def _decompress_array(compressed: np.ndarray, dtype: type) -> np.ndarray:
    return np.frombuffer(imagecodecs.zstd_decode(compressed.tobytes()), dtype)


def _save_arrays(path: Path, **arrays: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def _load_arrays(path: Path, *names: str) -> list[np.ndarray]:
    with wrap_read_errors(path), path.open("rb") as file, np.load(file) as arrays:
        return [arrays[name] for name in names]


def _get_run_bounds(packed_runs: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the (z, y, x) start and stop of the bounding box of (id, z, y, x, length) rows."""
    first_voxels = packed_runs[1:4]
    last_voxels = first_voxels + np.outer([0, 0, 1], packed_runs[4] - 1)
    return first_voxels.min(1).tolist(), (last_voxels.max(1) + 1).tolist()


@dataclass(frozen=True)
class DiskStore:
    """Stores each block as an npz file with these keys.

    - `facts`: JSON of [metadata, column names, the bounding box of each partition].
    - `table`: a record array with the fields `c0`, `c1`, ...
    - `zone0`, `zone1`, ...: the compressed runs of each partition.
    """

    directory: Path
    layout: Layout
    cache: MemoryStore | None = None  # a write-through cache, for small images
    is_persistent = True

    def get_block_path(self, index: int) -> Path:
        return self.directory / (f"{index // 1000}/{index}.npz" if index else "0.npz")

    def _partition_runs(self, index: int, runs: RunLengthLabels) -> list[np.ndarray]:
        """Group runs by the block's faces, edges and corners: a neighbour loads only its own."""
        box = self.layout.get_block_box(index)
        packed_runs = np.vstack([runs.label_ids, runs.start, runs.length]).astype(np.int32)
        starts = runs.start.T - get_box_origin(box)
        border = 2 * np.array(self.layout.halo)
        has_neighbours = np.array(self.layout.grid_shape) > 1
        # Along each axis: 0 in the low border, 1 in the interior, 2 in the high border.
        positions = (starts >= border) * (1 + (starts >= get_box_shape(box) - border))
        partition_ids = (positions * has_neighbours) @ [9, 3, 1]
        return [
            packed_runs[:, partition_ids == partition_id]
            for partition_id in np.flatnonzero(np.bincount(partition_ids))
        ]

    def save(self, index: int, result: BlockResult, metadata: BlockMetadata) -> None:
        partitions = self._partition_runs(index, result.runs)
        columns = list(result.columns.values())
        table = np.rec.fromarrays(
            columns, dtype=[(f"c{k}", column.dtype) for k, column in enumerate(columns)]
        )
        header = [metadata, list(result.columns), list(map(_get_run_bounds, partitions))]
        _save_arrays(
            self.get_block_path(index),
            facts=np.frombuffer(json.dumps(header).encode(), np.uint8),
            table=table,
            **{f"zone{k}": _compress_array(partition) for k, partition in enumerate(partitions)},
        )
        if self.cache:
            self.cache.save(index, result, metadata)

    def fill_cache(self) -> None:
        """Load every stored block into `cache`, if there is one."""
        for index in range(len(self.layout)):
            if self.cache and (metadata := self.load_metadata(index)):
                columns = self.load_columns(index)
                result = BlockResult(columns, self.load_runs(index), metadata.quality_statistics)
                self.cache.save(index, result, metadata)

    def clear_cache(self) -> None:
        if self.cache:
            self.cache.blocks.clear()

    def _load_header(self, index: int) -> Any:
        [encoded_header] = _load_arrays(self.get_block_path(index), "facts")
        return json.loads(encoded_header.tobytes())

    def load_metadata(self, index: int) -> BlockMetadata | None:
        try:
            nucleus_count, statistics, records = self._load_header(index)[0]
        except RancaError:  # the file is missing, or was truncated by a power failure
            return None
        return BlockMetadata(nucleus_count, statistics, [ReadRecord(*record) for record in records])

    def load_columns(self, index: int) -> Columns:
        if self.cache and index in self.cache.blocks:
            return self.cache.load_columns(index)
        encoded_header, table = _load_arrays(self.get_block_path(index), "facts", "table")
        column_names = json.loads(encoded_header.tobytes())[1]
        return {name: table[f"c{k}"].copy() for k, name in enumerate(column_names)}

    def load_runs(self, index: int, near_box: Box | None = None) -> RunLengthLabels:
        if self.cache and index in self.cache.blocks:
            return self.cache.load_runs(index)
        keys = (
            f"zone{k}"
            for k, bounds in enumerate(self._load_header(index)[2])
            if near_box is None or boxes_overlap(near_box, tuple(map(slice, *bounds, strict=True)))
        )
        partitions = [
            _decompress_array(compressed, np.int32).reshape(5, -1)
            for compressed in _load_arrays(self.get_block_path(index), *keys)
        ]
        if not partitions:
            return RunLengthLabels.create_empty()
        return RunLengthLabels.from_rows(np.hstack(partitions).T)


class MapStore(Protocol):
    """Stores each slab's foreground and nucleus probabilities, as a (2, z, y, x) uint8 array."""

    def save(self, slab: Box, compute_maps: Callable[[], np.ndarray]) -> None: ...

    def load(self, slab: Box) -> np.ndarray: ...


@dataclass(frozen=True)
class MemoryMapStore:
    """Defers `compute_maps` until `load`, so that unused maps stay on the working grid."""

    factories: dict[tuple[int, ...], Callable[[], np.ndarray]] = field(default_factory=dict)

    def save(self, slab: Box, compute_maps: Callable[[], np.ndarray]) -> None:
        self.factories[tuple(get_box_origin(slab))] = compute_maps

    def load(self, slab: Box) -> np.ndarray:
        return self.factories[tuple(get_box_origin(slab))]()


@dataclass(frozen=True)
class DiskMapStore:
    directory: Path

    def _get_slab_path(self, slab: Box) -> Path:
        return self.directory / "{}/{}-{}.npz".format(*get_box_origin(slab))

    def save(self, slab: Box, compute_maps: Callable[[], np.ndarray]) -> None:
        _save_arrays(self._get_slab_path(slab), maps=_compress_array(compute_maps()))

    def load(self, slab: Box) -> np.ndarray:
        [compressed] = _load_arrays(self._get_slab_path(slab), "maps")
        return _decompress_array(compressed, np.uint8).reshape(2, *get_box_shape(slab))

    def iter_incomplete_blocks(self, layout: Layout) -> Iterator[int]:
        """Yield the index of each block that has a slab without stored maps."""
        return (
            index
            for index in range(len(layout))
            if not all(self._get_slab_path(slab).exists() for slab in layout.iter_slabs(index))
        )
