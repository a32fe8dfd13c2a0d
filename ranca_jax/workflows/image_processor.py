"""Bring the stored nuclei, marker measurements and foci of one image up to date."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from ranca_jax.blockwise.executors import Executor, ExecutorPool, ThreadExecutor
from ranca_jax.blockwise.input_image import ImageHeader, InputImage, get_crop_box, is_large
from ranca_jax.blockwise.jobs.find_spots import SpotJob, get_spot_source
from ranca_jax.blockwise.jobs.import_labels import create_import_job
from ranca_jax.blockwise.jobs.measure_markers import MarkerJob
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.run import BlockJob, BlockTotals, load_block_totals, run_blocks
from ranca_jax.blockwise.sources import are_reads_unchanged
from ranca_jax.blockwise.spot_tables import StoredSpots
from ranca_jax.blockwise.store import DiskMapStore, DiskStore, MemoryStore
from ranca_jax.errors import RancaError
from ranca_jax.geometry import get_box_shape, make_box
from ranca_jax.io.atomic import atomic_write, remove_path
from ranca_jax.io.fingerprints import compute_file_digest
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.inputs import Input
from ranca_jax.io.read.formats import list_images
from ranca_jax.io.read.zarr_stores import is_zarr
from ranca_jax.measurement.nuclei import Columns, concatenate_tables
from ranca_jax.migrations.records import compute_listing_fingerprint
from ranca_jax.options import Options
from ranca_jax.progress import ProgressCallback, ignore_progress
from ranca_jax.results.image_state import ImageState
from ranca_jax.results.records import BlockPlan
from ranca_jax.results.stored import ARRAY_COPY_FILENAME, StoredImage
from ranca_jax.run_length import RunLengthLabels

_MAX_SMALL_IMAGE_VOXELS = 2**23
_MAX_ARRAY_COPY_BYTES = 2**28
# Increment these with any change to the stored measurements. The markers of 0.2.0 have no version.
_MARKER_VERSION = 2
_SPOT_VERSION = 1


def compute_cache_key(*key_parts: Any) -> str:
    """Return a hash of JSON-like values. Stored keys depend on this serialization."""
    return xxhash.xxh3_64_hexdigest(json.dumps(key_parts, default=str, sort_keys=True).encode())


def _remove_other_stores(directory: Path, kept_keys: list[str]) -> None:
    for path in directory.glob("*"):
        if path.name not in kept_keys:
            remove_path(path)


def is_small_image(shape: tuple[int, ...], options: Options, executors: ExecutorPool) -> bool:
    """Return whether an image is processed on one thread, concurrently with other images."""
    is_blockwise = options.block or executors.scheduler
    return math.prod(shape) <= _MAX_SMALL_IMAGE_VOXELS and not is_blockwise


class ItemProvider(Protocol):
    """An image item and its input. A `StoredImage` opens them on first access."""

    @property
    def input(self) -> Input: ...

    @property
    def image_item(self) -> ImageItem: ...


@dataclass(eq=False)
class ImageProcessor:
    """Runs the block jobs of one image, whose lock the caller holds.

    The input is opened only if a job needs it.
    """

    state: ImageState
    options: Options
    shape: tuple[int, ...]
    provider: ItemProvider
    executors: ExecutorPool
    progress: ProgressCallback = ignore_progress
    nuclei_key: str = ""  # changes whenever the stored nuclei change
    markers_key: str = ""  # changes whenever the stored marker measurements change
    stores: dict[str, DiskStore] = field(default_factory=dict)  # the last opened, by name

    @property
    def stored_image(self) -> StoredImage:
        return StoredImage(self.state.directory, self.state.record)

    @property
    def is_remeasuring(self) -> bool:
        """Whether the run's input is the result directory itself."""
        return isinstance(self.provider, StoredImage)

    @cached_property
    def executor(self) -> Executor:
        if is_small_image(self.shape, self.options, self.executors):
            return ThreadExecutor()
        crop_shape = get_box_shape(get_crop_box(self.shape, self.options))
        return self.executors.select_executor(is_large(crop_shape), bool(self.options.block))

    @cached_property
    def input_image(self) -> InputImage:
        if not is_large(self.shape) and self.executor.shares_memory:
            return InputImage(self.provider.image_item, self.options, None)
        staging_directory = self.state.work_directory / "planes"
        if not self.provider.input.files:
            remove_path(staging_directory)  # an array may differ from the one that was staged
        return InputImage(self.provider.image_item, self.options, staging_directory)

    @property
    def header(self) -> ImageHeader:
        """The stored header when remeasuring, so that the input need not be opened."""
        plan = self.state.record.plan
        return plan.header if plan and self.is_remeasuring else self.input_image.header

    @property
    def map_store(self) -> DiskMapStore:
        return DiskMapStore(self.state.work_directory / "maps")

    def open_store(self, layout: Layout, name: str = "blocks") -> DiskStore:
        """Return the block store in this subdirectory of the work directory."""
        is_cached = self.executor.shares_memory and not is_large(layout.extent)
        previous_cache = self.stores[name].cache if name in self.stores else None
        cache = (previous_cache or MemoryStore()) if is_cached else None
        self.stores[name] = DiskStore(self.state.work_directory / name, layout, cache)
        return self.stores[name]

    def clear_block_caches(self) -> None:
        """Free the cached blocks. A result reads them from disk again when it needs them."""
        for store in self.stores.values():
            store.clear_cache()

    def remove_temporary_files(self) -> None:
        """Delete the staged planes and the probability maps."""
        for name in ("planes", "maps"):
            remove_path(self.state.work_directory / name)

    def save_array_copy(self) -> None:
        """Store an in-memory input array, so that `measure` and `verify` can read it later."""
        array = self.provider.input.array
        if (
            isinstance(array, np.ndarray)
            and array.nbytes <= _MAX_ARRAY_COPY_BYTES
            and not isinstance(array, np.memmap)
        ):
            self.state.work_directory.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.state.work_directory / ARRAY_COPY_FILENAME) as temporary_path:
                np.save(temporary_path, array)

    def _build_result(self, plan: BlockPlan, totals: BlockTotals) -> SegmentationResult:
        model_hash = self.state.record.settings.get("model")
        self.nuclei_key = compute_cache_key(
            totals.content_digest, plan.dump_block_settings(), model_hash
        )
        store = self.open_store(plan.layout)
        imported_id_store = store if plan.label_file_digest else None
        return SegmentationResult(
            plan.header,
            self.options,
            BlockwiseLabels(plan.layout, store, totals.block_counts, imported_id_store),
            totals.quality_statistics,
            plan.calibration,
            map_store=self.map_store,
        )

    def run_job(self, job: BlockJob, input_fingerprint: str | None) -> SegmentationResult:
        """Compute the missing or outdated blocks of the stored plan.

        Args:
            job: computes a block.
            input_fingerprint: the input's stat fingerprint from before any of it was read.
        """
        plan = self.state.record.plan
        assert plan
        trust_stored = self.state.matches_input(input_fingerprint)
        store = self.open_store(job.layout)
        totals = run_blocks(job, store, self.executor, self.progress, trust_stored)
        if self.provider.input.compute_stat_fingerprint() != input_fingerprint:
            raise RancaError(
                "the input was modified while it was being read: run the command again once the "
                "input is completely written"
            )
        self.state.confirm_input(input_fingerprint)
        return self._build_result(plan, totals)

    def import_labels(
        self, label_path: Path, previous_columns: Columns | None = None
    ) -> SegmentationResult:
        """Store the nuclei of a label file. `previous_columns`, sorted by id, are carried over."""
        input_fingerprint = self.provider.input.compute_stat_fingerprint()
        job = create_import_job(self.input_image, label_path, previous_columns)
        digest = compute_file_digest(label_path)
        plan = BlockPlan(header=job.header, layout=job.layout, label_file_digest=digest)
        self.state.set_plan(plan, input_fingerprint)
        return self.run_job(job, input_fingerprint)

    def load_stored_result(self) -> SegmentationResult | None:
        """Return the stored nuclei, or None if any block is missing."""
        plan = self.state.record.plan
        totals = plan and load_block_totals(plan.layout, self.open_store(plan.layout))
        return self._build_result(plan, totals) if plan and totals else None

    def _can_keep_unversioned_markers(self, result: SegmentationResult, key: str) -> bool:
        """Return whether a resumed run may leave the markers of release 0.2.0 as they are.

        Their rings and cells have another background, which must not enter a pooled threshold.
        """
        markers = self.options.markers
        if self.is_remeasuring or any(marker.where != "nucleus" for marker in markers):
            return False
        layout = result.unfiltered_nuclei.layout
        return all(
            metadata and are_reads_unchanged(metadata.read_records, self.input_image.sources)
            for metadata in map(
                DiskStore(self.state.work_directory / "marks" / key, layout).load_metadata,
                range(len(layout)),
            )
        )

    def find_spots(self, result: SegmentationResult, trust_stored: bool) -> SegmentationResult:
        """Return `result` with the candidate foci of each channel that the options name.

        Args:
            result: the image's nuclei.
            trust_stored: reuse stored candidates without checking them against the input.
        """
        channels = [spots.channel for spots in self.options.spots]
        keys = [compute_cache_key(self.nuclei_key, channel, _SPOT_VERSION) for channel in channels]
        _remove_other_stores(self.state.work_directory / "spots", keys)
        stored_spots = []
        for index, (channel, key) in enumerate(zip(channels, keys, strict=True)):
            job = SpotJob(result.header, result.unfiltered_nuclei, result.typical_width_px or 1, {})
            store = self.open_store(job.layout, f"spots/{key}")
            totals = load_block_totals(job.layout, store) if trust_stored else None
            if totals is None:
                job = job.with_source(
                    get_spot_source(self.input_image.sources, self.options, index)
                )
                totals = run_blocks(job, store, self.executor, self.progress, trust_stored)
            stored_spots.append(StoredSpots(channel, store, totals.content_digest))
        return replace(result, spots=stored_spots) if stored_spots else result

    def measure_markers(self, result: SegmentationResult, trust_stored: bool) -> SegmentationResult:
        """Return `result` with the marker measurements and cell outlines that the options request.

        Args:
            result: the image's nuclei.
            trust_stored: reuse stored measurements without checking them against the input.
        """
        options = self.options
        marker_directory = self.state.work_directory / "marks"
        if not (options.markers or options.expand):
            remove_path(marker_directory)
            return result
        channels = [marker.channel for marker in options.markers]
        key = compute_cache_key(self.nuclei_key, channels, options.expand)
        version = None
        if channels and not self._can_keep_unversioned_markers(result, key):
            version = _MARKER_VERSION
            key = compute_cache_key(key, version)
        _remove_other_stores(marker_directory, [key])
        # The job gets its sources, which opens the input, only if it has to run.
        job = MarkerJob.from_options(
            result.header, result.unfiltered_nuclei, result.typical_width_px or 1, options, {}
        )
        store = self.open_store(job.layout, f"marks/{key}")
        totals = load_block_totals(job.layout, store) if trust_stored else None
        if totals is None:
            job = replace(job, sources=self.input_image.sources if options.markers else {})
            totals = run_blocks(job, store, self.executor, self.progress, trust_stored)
        self.markers_key = totals.content_digest + str(version or "")
        measurements = BlockwiseLabels(job.layout, store, totals.block_counts)
        return replace(result, marker_measurements=measurements)

    def is_input_unchanged(self) -> bool:
        """Return whether the input still has the voxels that the stored results came from."""
        plan = self.state.record.plan
        if plan is None:
            return _matches_outputs(self.stored_image, self.provider)
        if self.state.matches_input(self.provider.input.compute_stat_fingerprint()):
            return True
        store = self.open_store(plan.layout)
        sources = self.input_image.sources
        return plan.header.shape == self.input_image.header.shape and all(
            metadata is not None
            and are_reads_unchanged(
                [read for read in metadata.read_records if read.source in sources], sources
            )
            for metadata in map(store.load_metadata, range(len(plan.layout)))
        )


def _matches_outputs(image: StoredImage, provider: ItemProvider) -> bool:
    """Check an input without blocks: by its file listing, or by the intensities in the table."""
    path = provider.input.path
    item = provider.image_item
    # The listing of a Zarr store omits its chunks, so it proves nothing.
    if provider.input.files and not is_zarr(path):
        files = list_images(path) if path.is_dir() else [path]
        if compute_listing_fingerprint(files) == image.record.listing_fingerprint:
            return True
    if item.shape != image.shape or is_large(item.shape) or not (image.count and image.label_path):
        return False
    full_box = make_box((0, 0, 0), item.shape)
    table = concatenate_tables(list(image.iter_column_chunks()))
    runs = RunLengthLabels.from_labels(image.read_labels(full_box))
    volume, _ = item.select_nuclear_channel(image.options.channel)
    intensity_sums, voxel_counts = (
        np.bincount(runs.label_ids, weights, image.count + 1)[1 : image.count + 1]
        for weights in (runs.sum_intensities(volume[full_box]), runs.length)
    )
    # Skip the nuclei whose labels the user has corrected.
    is_unedited = voxel_counts == table.get("area_px", table.get("volume_px"))
    means = intensity_sums[is_unedited] / voxel_counts[is_unedited]
    return bool(
        is_unedited.any() and np.allclose(means, table["mean_intensity"][is_unedited], rtol=1e-5)
    )


def is_input_unchanged(image: StoredImage) -> bool:
    """Return whether a finished image's input still has the voxels that were segmented."""
    state = ImageState(image.directory, image.record)
    processor = ImageProcessor(state, image.options, image.shape, image, ExecutorPool(1, None))
    return processor.is_input_unchanged()
