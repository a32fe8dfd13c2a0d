"""`ranca segment --dry-run`: extrapolate time, memory and disk use from a few sampled blocks."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import psutil

from ranca_jax.blockwise.input_image import InputImage, get_crop_box, is_large
from ranca_jax.blockwise.jobs.segment import SegmentJob, calibrate_input, create_segment_job
from ranca_jax.blockwise.sources import ReadRecorder, list_plane_caches
from ranca_jax.blockwise.store import BlockResult
from ranca_jax.geometry import Box, ceil_div, get_box_origin, get_box_shape
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.inputs import Inputs, resolve_inputs
from ranca_jax.io.models import ModelLike, resolve_model
from ranca_jax.io.tiles.assembly import assemble_mosaics
from ranca_jax.io.tiles.detection import flag_overlapping_tiles
from ranca_jax.io.write.output import OutputRequest, get_requested_outputs
from ranca_jax.model import Model
from ranca_jax.options import Options, parse_options
from ranca_jax.results.directory import make_output_predicate
from ranca_jax.workflows.arguments import (
    BlockLike,
    CropLike,
    LengthLike,
    MarkersLike,
    PathLike,
    RegionNamesLike,
    VoxelSizeLike,
)
from ranca_jax.workflows.intake import check_item_size

_BYTES_PER_STORED_RUN = 5
_MAP_TO_LABEL_SIZE_RATIO = 16  # on disk, including the temporary copy in the work directory
_SAMPLED_BLOCK_COUNT = 8
_SAMPLED_IMAGE_COUNT = 4


@dataclass(frozen=True)
class Forecast:
    """The estimated cost of a run.

    Attributes:
        images: The number of images, counting each scene, position and time point.
        blocks: The number of blocks.
        nuclei: The number of nuclei.
        seconds: The run time of one process with this machine's cores or accelerator.
        memory_bytes: The peak memory of that process.
        disk_bytes: The peak disk use, including the work directory.
    """

    images: int
    blocks: int
    nuclei: int
    seconds: float
    memory_bytes: int
    disk_bytes: int


def _estimate_block_bytes(result: BlockResult, box: Box, options: Options) -> float:
    """Estimate the disk use of a block's file, its table rows, and its labels with pyramid."""
    table_bytes = sum(values.nbytes for values in result.columns.values())
    byte_count = 2 * table_bytes + _BYTES_PER_STORED_RUN * len(result.runs.label_ids)
    if result.nucleus_count:
        labels = np.zeros(get_box_shape(box), np.uint32)
        result.runs.translate(-get_box_origin(box)).rasterize(labels)
        size_factor = (
            options.labels + bool(options.expand) + _MAP_TO_LABEL_SIZE_RATIO * options.probabilities
        )
        byte_count += size_factor * len(imagecodecs.zstd_encode(labels.tobytes())) * 4 // 3
    return byte_count


def _sample_blocks(job: SegmentJob, options: Options, sample_size: int) -> np.ndarray:
    """Extrapolate an image's (nucleus count, seconds, disk bytes) from blocks one slab deep."""
    layout = job.layout
    axis = layout.depth_axis
    slab_shape = list(layout.block)
    slab_shape[axis] = min(layout.slab_planes, layout.block[axis])
    slab_layout = replace(layout, block=tuple(slab_shape))
    job = replace(job, layout=slab_layout, cached_predictions={})
    # A full-depth block spends a smaller fraction of its time on the halo than one slab does.
    halo_planes = 2 * layout.halo[axis] * (len(slab_layout) > len(layout))
    time_correction = (1 + halo_planes / layout.block[axis]) / (1 + halo_planes / slab_shape[axis])
    # Stratified sampling: one random block from each of `sample_size` equal ranges of indices.
    sample_size = min(sample_size, len(slab_layout))
    positions = np.arange(sample_size) + np.random.default_rng(0).random(sample_size)
    recorder = ReadRecorder(job.sources, None)

    def time_block(index: int) -> tuple[BlockResult, float]:
        start_time = time.perf_counter()
        return job.process_block(index, recorder), time.perf_counter() - start_time

    totals = np.zeros(3)
    voxel_count = 0
    is_compiled = False
    for index in (positions * len(slab_layout) / sample_size).astype(int).tolist():
        result, seconds = time_block(index)
        if result.nucleus_count and not is_compiled:  # that time included JIT compilation
            result, seconds = time_block(index)
            is_compiled = True
        box = slab_layout.get_block_box(index)
        voxel_count += math.prod(get_box_shape(box))
        totals += [
            result.nucleus_count,
            seconds * (time_correction if result.nucleus_count else 1),
            _estimate_block_bytes(result, box, options),
        ]
    return totals * (math.prod(layout.extent) / voxel_count)


def _forecast_item(model: Model, item: ImageItem, options: Options, sample_size: int) -> np.ndarray:
    """Return the (block count, nucleus count, seconds, disk bytes) of one image item."""
    with tempfile.TemporaryDirectory() as directory:
        image = InputImage(item, options, Path(directory) if is_large(item.shape) else None)
        # These two calls only validate the output and region options against the image.
        get_requested_outputs(
            OutputRequest(
                options,
                item.shape,
                fits_in_memory=True,
                uses_chunked_formats=True,
                has_regions=False,
            )
        )
        if options.regions is not None:
            RegionReader(options.region_names).read_region_map(
                options.regions, None, item.shape, image.header.voxel_um
            )
        estimate = calibrate_input(model, image, ReadRecorder(image.sources, None))
        job = create_segment_job(model, image, estimate, None)
        nucleus_count, seconds, output_bytes = _sample_blocks(job, options, sample_size)
    layout = job.layout
    cached_bytes_per_plane = sum(
        cache.dtype.itemsize * math.prod(cache.shape[1:])
        for source in image.sources.values()
        for cache, _ in list_plane_caches(source)
    )
    cached_plane_count = min(layout.block[0] + 4 * layout.halo[0], layout.shape[0])
    cache_bytes = cached_bytes_per_plane * cached_plane_count
    return np.array([len(layout), nucleus_count, seconds, output_bytes + cache_bytes])


def _count_cropped_voxels(items: Sequence[ImageItem], options: Options) -> int:
    return sum(math.prod(get_box_shape(get_crop_box(item.shape, options))) for item in items)


def _get_peak_memory_bytes() -> int:
    if psutil.WINDOWS:
        return int(psutil.Process().memory_info().peak_wset)  # type: ignore[attr-defined]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def forecast(
    inputs: Inputs,
    model: ModelLike = None,
    *,
    channel: int | str | None = None,
    axes: str | None = None,
    stack: bool = False,
    recursive: bool = False,
    group: bool | None = None,
    pattern: str | None = None,
    tiles: PathLike | None = None,
    voxel_size: VoxelSizeLike = None,
    fast: bool = False,
    diameter: float | None = None,
    planes: float | None = None,
    block: BlockLike = None,
    crop: CropLike = None,
    markers: MarkersLike = None,
    spots: MarkersLike = None,
    regions: Any = None,
    region_names: RegionNamesLike = None,
    expand: LengthLike = None,
    outlines: str | Sequence[str] | None = None,
    probabilities: bool = False,
    labels: bool = True,
) -> Forecast:
    """Estimate the cost of `segment_files` on `inputs`, writing only to a temporary directory.

    The time covers segmentation only. Markers, regions and outlines are validated against the
    sampled images, and add a little to the real run time.

    Args:
        inputs: Files and directories, or a mapping from names to NumPy, Zarr or Dask arrays.
        model: A model or its directory; by default the shipped model.
        channel, axes, voxel_size, fast, diameter, planes, block, crop: As for `segment`.
        markers, spots, regions, region_names, expand: As for `segment`.
        stack, recursive, group, pattern, tiles: As for `segment_files`.
        outlines, probabilities, labels: As for `segment_files`.

    Returns:
        The estimated numbers of blocks and nuclei, the run time, and the memory and disk use.

    Raises:
        RancaError: If an option or a sampled image is invalid.
    """
    options = parse_options(
        channel=channel,
        axes=axes,
        stack=stack,
        recursive=recursive,
        group=group,
        pattern=pattern,
        tiles=tiles,
        voxel_size=voxel_size,
        fast=fast,
        diameter=diameter,
        planes=planes,
        block=block,
        crop=crop,
        markers=markers,
        spots=spots,
        regions=regions,
        region_names=region_names,
        expand=expand,
        outlines=outlines,
        probabilities=probabilities,
        labels=labels,
    )
    model = resolve_model(model)
    entries, _ = resolve_inputs(inputs, make_output_predicate(), **options.naming)
    entries = (
        assemble_mosaics(entries, options) if tiles else flag_overlapping_tiles(entries, options)
    )
    items = [item for entry in entries for item in entry.list_items(options.axes)]
    for item in items:
        check_item_size(item, options)
    sampled_items = items[:: ceil_div(len(items), _SAMPLED_IMAGE_COUNT)]
    sample_size = _SAMPLED_BLOCK_COUNT // len(sampled_items)
    totals = np.sum(
        [_forecast_item(model, item, options, sample_size) for item in sampled_items], axis=0
    )
    scale = _count_cropped_voxels(items, options) / _count_cropped_voxels(sampled_items, options)
    block_count, nucleus_count, seconds, disk_bytes = (totals * scale).tolist()
    return Forecast(
        images=len(items),
        blocks=round(block_count),
        nuclei=round(nucleus_count),
        seconds=seconds,
        memory_bytes=_get_peak_memory_bytes(),
        disk_bytes=round(disk_bytes),
    )
