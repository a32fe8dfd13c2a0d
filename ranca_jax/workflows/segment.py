"""Segmenting one image in memory."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ranca_jax.blockwise import hardware
from ranca_jax.blockwise.executors import ThreadExecutor
from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, InputImage, get_crop_box
from ranca_jax.blockwise.jobs.find_spots import SpotJob, get_spot_source
from ranca_jax.blockwise.jobs.measure_markers import MarkerJob
from ranca_jax.blockwise.jobs.segment import calibrate_input, create_segment_job
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.run import run_blocks
from ranca_jax.blockwise.sources import ReadRecorder
from ranca_jax.blockwise.spot_tables import StoredSpots
from ranca_jax.blockwise.store import MemoryMapStore, MemoryStore
from ranca_jax.errors import RancaError
from ranca_jax.geometry import drop_z_if_2d, get_box_shape
from ranca_jax.io.array_sources import create_array_source
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.image_selection import ImageItem, get_single_item
from ranca_jax.io.models import ModelLike, resolve_model
from ranca_jax.io.read.formats import read_image_sources
from ranca_jax.io.urls import parse_location
from ranca_jax.io.write.output import assemble_probabilities
from ranca_jax.io.write.tables import iter_arrow_spot_tables, to_arrow_table
from ranca_jax.measurement.nuclei import concatenate_tables
from ranca_jax.model import Model
from ranca_jax.options import Options, parse_options
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.workflows.arguments import (
    BlockLike,
    CropLike,
    LengthLike,
    MarkersLike,
    RegionNamesLike,
    VoxelSizeLike,
)
from ranca_jax.workflows.pooled_rules import estimate_pooled_rules

_MAX_VOXEL_COUNT = 2**31


class Result:
    """The nuclei of one image. Arrays are (y, x) for a 2D image and (z, y, x) for a volume.

    With a crop, the arrays cover only the crop, and the table's coordinates refer to the full
    image.

    Attributes:
        count: The number of nuclei.
        labels: The int32 label image: 0 for background, and 1 to `count` for the nuclei.
        table: A `pyarrow.Table` with one row per nucleus.
        diameter_px: The estimated or given nucleus diameter in pixels; None if no nucleus was
            detected.
        planes: The estimated or given number of planes that a nucleus spans; None for a 2D image.
        voxel_size: Micrometres per voxel along each axis of `labels`; None if it is unknown.
        left_out: The number of nuclei that each filter excluded.
        notes: Messages about assumptions that were made, and about missing data.
    """

    def __init__(self, segmentation: SegmentationResult, image: InputImage, is_2d: bool) -> None:
        self._segmentation = segmentation
        self._image = image
        nuclei = segmentation.nuclei
        voxel_um = segmentation.header.voxel_um
        self.count = nuclei.count
        self.labels = nuclei.rasterize(dtype=np.int32).reshape(drop_z_if_2d(nuclei.shape, is_2d))
        self.table: pa.Table = to_arrow_table(concatenate_tables(list(segmentation.iter_tables())))
        self.diameter_px = segmentation.diameter_px
        self.planes = segmentation.calibration.planes if segmentation.calibration else None
        self.voxel_size = drop_z_if_2d(voxel_um, is_2d) if voxel_um else None
        self.left_out = dict(nuclei.excluded_counts)
        self.notes = segmentation.get_notes()

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the image has no open sources, whose locks cannot be pickled.
        return self.__dict__ | {"_image": replace(self._image)}

    def __repr__(self) -> str:
        return f"Result(count={self.count}, shape={self.labels.shape})"

    @cached_property
    def flags(self) -> list[str]:
        """Quality flags: the reasons why the count may be unreliable. Empty if there are none."""
        return self._segmentation.get_flags()

    @cached_property
    def density(self) -> float:
        """Nuclei per mm² (2D) or mm³ (3D), or per voxel if the voxel size is unknown."""
        [density] = self._segmentation.get_density_column().values()
        return density

    @cached_property
    def markers(self) -> dict[str, Any]:
        """Each marker's threshold, and the count and percentage for each marker and combination."""
        return self._segmentation.get_marker_summary()

    @cached_property
    def spots(self) -> pa.Table | None:
        """A `pyarrow.Table` with one row per focus; None if `spots` was not given."""
        tables = list(iter_arrow_spot_tables(self._segmentation))
        return pa.concat_tables(tables) if tables else None

    @cached_property
    def spot_summary(self) -> dict[str, Any]:
        """Each channel's threshold, number of foci, and mean number of foci per nucleus."""
        return self._segmentation.get_spot_summary()

    @cached_property
    def regions(self) -> list[dict[str, Any]]:
        """One row of counts per region, if `regions` was given."""
        return self._segmentation.get_region_rows()

    @cached_property
    def cells(self) -> np.ndarray | None:
        """The labels expanded by `expand`; None if `expand` was not given."""
        if not self._segmentation.options.expand:
            return None
        return self._segmentation.cells.rasterize(dtype=np.int32).reshape(self.labels.shape)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Background, edge and nucleus probabilities along a new first axis, in steps of 1/255."""
        segmentation = self._segmentation
        maps = assemble_probabilities(segmentation.probabilities, segmentation.nuclei.shape)
        foreground, nucleus = maps.astype(np.float32) / 255
        class_maps = [1 - foreground, np.maximum(foreground - nucleus, 0), nucleus]
        return np.stack(class_maps).reshape(3, *self.labels.shape)

    def plot(self, z: int | None = None, ax: Any = None) -> Any:
        """Draw the outlines of the nuclei over the image.

        Args:
            z: The index of the plane to draw, for a volume; by default the middle plane.
            ax: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib axes.
        """
        from ranca_jax.report.overlays import render_overlay

        nuclei = self._segmentation.nuclei
        labels = self.labels.reshape(nuclei.shape)
        z_slice, y_slice, x_slice = nuclei.layout.crop_box
        z = len(labels) // 2 if z is None else z
        if z not in range(len(labels)):
            raise RancaError(f"z must be from 0 to {len(labels) - 1}, not {z!r}")
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=(7, 7), layout="constrained")[1]
        plane_slice = slice(z_slice.start + z, z_slice.start + z + 1)
        [plane] = self._image.sources[NUCLEAR_SOURCE][plane_slice, y_slice, x_slice]
        long_side_px = int(np.clip(max(plane.shape), 900, 2400))
        overlay_bgr = render_overlay(plane, labels[z], long_side_px)
        extent = np.array([x_slice.start, x_slice.stop, y_slice.stop, y_slice.start]) - 0.5
        ax.imshow(overlay_bgr[..., ::-1], extent=extent)
        ax.set_title(f"{self.count:,} nuclei" + (f", plane {z}" if len(labels) > 1 else ""))
        return ax


def _open_item(image: Any, axes: str | None) -> ImageItem:
    """Return the single image item of a path or an array-like."""
    if isinstance(image, str | Path):
        return get_single_item(read_image_sources(image), axes, str(parse_location(image)))
    # An array with a NumPy dtype, such as a Zarr or Dask array, is not converted: it stays lazy.
    has_numpy_dtype = hasattr(image, "dtype") and hasattr(image.dtype, "kind")
    try:
        array = image if has_numpy_dtype else np.asarray(image)
    except TypeError, ValueError:
        raise RancaError(
            f"the image must be a path or an array, not this {type(image).__name__}"
        ) from None
    return get_single_item([create_array_source(array)], axes, "the image")


def segment_in_memory(
    model: Model, image: InputImage, progress: ProgressCallback
) -> SegmentationResult:
    """Segment `image` and measure its markers and foci, without writing to disk."""
    options = image.options
    header = image.header
    executor = ThreadExecutor(hardware.get_default_thread_count())
    regions = None
    if options.regions is not None:
        regions = RegionReader(options.region_names).read_region_map(
            options.regions, options.hemispheres, header.shape, header.voxel_um
        )
    store = MemoryStore()
    estimate = calibrate_input(model, image, ReadRecorder(image.sources, None))
    job = create_segment_job(model, image, estimate, MemoryMapStore())
    del estimate  # free its cached predictions, if the job does not reuse them
    totals = run_blocks(job, store, executor, progress)
    nuclei = BlockwiseLabels(job.layout, store, totals.block_counts)
    result = SegmentationResult(
        header,
        options,
        nuclei,
        totals.quality_statistics,
        job.calibration,
        map_store=job.map_store,
        regions=regions,
    )
    for index, spots in enumerate(options.spots):
        spot_job = SpotJob(header, nuclei, result.typical_width_px or 1, {})
        spot_job = spot_job.with_source(get_spot_source(image.sources, options, index))
        stored_spots = StoredSpots(spots.channel, MemoryStore())
        run_blocks(spot_job, stored_spots.store, executor, progress)
        result = replace(result, spots=[*result.spots, stored_spots])
    if options.markers or options.expand:
        marker_job = MarkerJob.from_options(
            header, nuclei, result.typical_width_px or 1, options, image.sources
        )
        marker_store = MemoryStore()
        marker_totals = run_blocks(marker_job, marker_store, executor, progress)
        measurements = BlockwiseLabels(marker_job.layout, marker_store, marker_totals.block_counts)
        result = replace(result, marker_measurements=measurements)
    if not (options.markers or options.spots):
        return result
    return estimate_pooled_rules([result], [0], []).apply(result)


def _is_image_list(value: Any) -> bool:
    """Return whether `value` is a list of paths or arrays, and not the rows of one image."""
    return isinstance(value, list | tuple) and all(
        isinstance(entry, str | Path) or len(getattr(entry, "shape", ())) >= 2 for entry in value
    )


def _segment_image(
    image: Any, model: Model, options: Options, progress: ProgressCallback
) -> Result:
    item = _open_item(image, options.axes)
    if math.prod(get_box_shape(get_crop_box(item.shape, options))) > _MAX_VOXEL_COUNT:
        raise RancaError(
            f"an image of shape {item.shape} is too large for memory: use segment_files, or give "
            f"a crop of at most {_MAX_VOXEL_COUNT:,} voxels"
        )
    input_image = InputImage(item, options, reads_lazily=bool(options.crop))
    # An array of shape (1, y, x) keeps its z axis in the result.
    is_2d = item.shape[0] == 1 and (
        isinstance(image, str | Path) or item.source.array.shape != item.shape
    )
    segmentation = segment_in_memory(model, input_image, progress)
    return Result(segmentation, input_image, is_2d)


def segment(
    image: Any,
    model: ModelLike = None,
    *,
    channel: int | str | None = None,
    axes: str | None = None,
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
    hemispheres: Any = None,
    min_diameter: LengthLike = None,
    max_diameter: LengthLike = None,
    min_confidence: float | None = None,
    exclude_border: bool = False,
    expand: LengthLike = None,
    progress: ProgressCallback | None = ignore_progress,
) -> Any:
    """Segment the nuclei of one image, or of each image in a list.

    Args:
        image: A path, an array (NumPy, Zarr, Dask or xarray), or a list of these. Without `axes`
            or named dimensions, an array must be (y, x) or (z, y, x).
        model: A model or its directory; by default the shipped model.
        channel: The nuclear channel, by name or by zero-based index.
        axes: The axis order, such as "CYX", if the image does not specify it.
        voxel_size: In micrometres: (z, y, x), (y, x), or one number for both y and x.
        fast: Run only the first network of the cascade.
        diameter: The diameter of a typical nucleus in pixels; by default it is estimated.
        planes: The number of planes that a typical nucleus spans; by default it is estimated.
        block: The (z, y, x) shape, in voxels, of the blocks that are processed at once, or one
            number for all three axes.
        crop: Count only inside this box, in voxels: slices, (start, stop) pairs, or
            "Z0:Z1,Y0:Y1,X0:X1".
        markers: The channels in which to call nuclei positive or negative, such as "GFP",
            "GFP=120" (with a threshold) or ["GFP", "RFP:ring"] (with a compartment).
        spots: The channels in which to count each nucleus's foci, such as "GFP", or "GFP=40" (with
            a threshold).
        regions: An image of region ids, as a path or an array; an outline file; or a brainreg
            output directory.
        region_names: The path of a table or tree of region names and parents, or a mapping from
            ids to names.
        hemispheres: An image of hemisphere ids with the shape of `regions`, as a path or an array.
        min_diameter: Exclude smaller nuclei: "5um", "8px", or a number, which is in micrometres
            if the voxel size is known and otherwise in pixels.
        max_diameter: Exclude larger nuclei, in the same units as `min_diameter`.
        min_confidence: Exclude nuclei with a lower confidence, from 0 to 1.
        exclude_border: Exclude nuclei that the image border cuts.
        expand: Expand the nuclei to cells by this length, in the same units as `min_diameter`.
        progress: Called with a task name, the completed count and the total count.

    Returns:
        A `Result` with the label image, the table of nuclei and the counts; for a list of images,
        a list of them.

    Raises:
        RancaError: If the image, the model or an option is invalid.

    >>> from ranca_jax.simulate import CULTURE, simulate
    >>> image, true_labels = simulate((128, 128), CULTURE, seed=3)
    >>> result = segment(image, voxel_size=0.5)
    >>> abs(result.count - int(true_labels.max())) <= 1, result.voxel_size
    (True, (0.5, 0.5))
    """
    options = parse_options(
        channel=channel,
        axes=axes,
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
        hemispheres=hemispheres,
        min_diameter=min_diameter,
        max_diameter=max_diameter,
        min_confidence=min_confidence,
        exclude_border=exclude_border,
        expand=expand,
    )
    model = resolve_model(model)
    progress = resolve_progress(progress)
    if _is_image_list(image):
        return [_segment_image(entry, model, options, progress) for entry in image]
    return _segment_image(image, model, options, progress)
