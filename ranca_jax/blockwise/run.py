"""Running a job over its blocks, with any store and any executor."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from ranca_jax.blockwise.executors import Executor, ThreadExecutor
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import (
    PlaneCache,
    ReadRecorder,
    Source,
    are_reads_unchanged,
    list_plane_caches,
)
from ranca_jax.blockwise.store import BlockMetadata, BlockResult, BlockStore
from ranca_jax.errors import RancaError
from ranca_jax.geometry import round_up
from ranca_jax.progress import ProgressCallback, ignore_progress

_MIN_STAGED_BLOCKS_PER_WORKER = 4  # sets the batch size when planes are cached on disk


class BlockJob(Protocol):
    """Everything that a worker needs to process any block of one image."""

    @property
    def progress_title(self) -> str: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def sources(self) -> Mapping[str, Source]: ...

    def process_block(self, index: int, recorder: ReadRecorder) -> BlockResult:
        """Return the result of block `index`. All voxels must be read through `recorder`."""
        ...


class BlockTotals(NamedTuple):
    """The aggregated metadata of all blocks of a job."""

    block_counts: np.ndarray  # the number of nuclei in each block
    quality_statistics: dict[str, float]
    content_digest: str  # equal for two runs that read the same voxels


def _update_block(job_and_store: tuple[BlockJob, BlockStore], index: int) -> BlockMetadata:
    """Process and save block `index`, unless it is stored and its input voxels are unchanged."""
    job, store = job_and_store
    metadata = store.load_metadata(index)
    if metadata and are_reads_unchanged(metadata.read_records, job.sources):
        return metadata
    recorder = ReadRecorder(job.sources, [] if store.is_persistent else None)
    result = job.process_block(index, recorder)
    metadata = BlockMetadata(
        result.nucleus_count, result.quality_statistics, recorder.read_records or []
    )
    store.save(index, result, metadata)
    return metadata


def _iter_staged_batches(
    job: BlockJob, indices: np.ndarray, executor: Executor
) -> Iterator[list[int]]:
    """Yield `indices` in batches, after staging the planes that each batch reads.

    With a plane cache, a batch is whole layers of the block grid, and earlier planes are evicted.
    Without one, there is a single batch.
    """
    layout = job.layout
    caches = [cache for source in job.sources.values() for cache in list_plane_caches(source)]
    layer_size = math.prod(layout.grid_shape[1:])
    batch_size = (
        round_up(_MIN_STAGED_BLOCKS_PER_WORKER * executor.worker_count, layer_size)
        if caches
        else len(layout)
    )
    margin = (layout.reach[0] + layout.halo[0], 0, 0)
    for batch in np.split(indices, np.flatnonzero(np.diff(indices // batch_size)) + 1):
        z_start = layout.expand_box(layout.get_block_box(batch[0]), margin)[0].start
        z_stop = layout.expand_box(layout.get_block_box(batch[-1]), margin)[0].stop
        for cache, first_z in caches:
            cache.evict_planes_before(z_start - first_z)
            planes = range(max(z_start - first_z, 0), min(z_stop - first_z, cache.shape[0]))
            staging_executor = ThreadExecutor() if cache.wraps_local_array else executor
            list(staging_executor.map(PlaneCache.stage_plane, cache, planes))
        yield batch.tolist()


class _BlockAccumulator:
    """Sums the metadata of blocks in any order, starting with those in `store`, if it is given."""

    def __init__(self, layout: Layout, store: BlockStore | None) -> None:
        self._block_counts = np.full(len(layout), -1, np.int64)  # -1 for a missing block
        self._quality_statistics = Counter[str]()
        self._digest_sum = 0
        for index in range(len(layout)):
            if store and (metadata := store.load_metadata(index)):
                self.add_block(index, metadata)

    def add_block(self, index: int, metadata: BlockMetadata) -> None:
        self._block_counts[index] = metadata.nucleus_count
        self._quality_statistics.update(metadata.quality_statistics)
        digests = [record.digest for record in metadata.read_records]
        self._digest_sum += xxhash.xxh3_64_intdigest(f"{index} {digests}".encode())

    @property
    def missing_indices(self) -> np.ndarray:
        return np.flatnonzero(self._block_counts < 0)

    def get_totals(self) -> BlockTotals | None:
        """Return the totals, or None if any block is missing."""
        if len(self.missing_indices):
            return None
        content_digest = f"{self._digest_sum % 2**64:016x}"
        return BlockTotals(self._block_counts, dict(self._quality_statistics), content_digest)


def load_block_totals(layout: Layout, store: BlockStore) -> BlockTotals | None:
    """Return the totals of the blocks in `store`, or None if any block of `layout` is missing."""
    return _BlockAccumulator(layout, store).get_totals()


def run_blocks(
    job: BlockJob,
    store: BlockStore,
    executor: Executor,
    progress: ProgressCallback = ignore_progress,
    trust_stored: bool = False,
) -> BlockTotals:
    """Process each block that is missing from `store` or whose input voxels have changed.

    Args:
        job: The layout, the sources, and the function that processes one block.
        store: Where results are saved, and where those of an earlier run are looked up.
        executor: Where the blocks are processed.
        progress: Called with the job's title, the number of finished blocks, and the total.
        trust_stored: Reuse stored blocks without checking their input voxels.

    Returns:
        The totals over all blocks, reused and new.
    """
    accumulator = _BlockAccumulator(job.layout, store if trust_stored else None)
    indices = accumulator.missing_indices
    block_count = len(job.layout)
    finished_count = block_count - len(indices)
    progress(job.progress_title, finished_count, block_count)
    for batch in _iter_staged_batches(job, indices, executor) if len(indices) else ():
        for index, metadata in executor.map(_update_block, (job, store), batch):
            accumulator.add_block(index, metadata)
            finished_count += 1
            progress(job.progress_title, finished_count, block_count)
    if (totals := accumulator.get_totals()) is None:
        raise RancaError(
            f"{len(accumulator.missing_indices)} of {block_count} blocks did not finish: "
            "run the same command to resume"
        )
    return totals
