"""`ranca segment`: segment many inputs into one result directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ranca_jax.blockwise.executors import ExecutorPool
from ranca_jax.blockwise.jobs.segment import calibrate_input, create_segment_job
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.sources import ReadRecorder, are_reads_unchanged
from ranca_jax.calibration.estimate import CalibrationResult
from ranca_jax.config import Precision
from ranca_jax.errors import RancaError
from ranca_jax.io.atomic import remove_path
from ranca_jax.io.inputs import Inputs
from ranca_jax.io.models import ModelLike, resolve_model
from ranca_jax.io.write.output import Output
from ranca_jax.model import METHOD_VERSION, Model
from ranca_jax.networks.precision import get_fastest_precision
from ranca_jax.options import parse_options
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.image_state import CONFLICT_ADVICE
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.results.records import BlockPlan
from ranca_jax.workflows.arguments import (
    BlockLike,
    CropLike,
    LengthLike,
    MarkersLike,
    PathLike,
    RegionNamesLike,
    VoxelSizeLike,
)
from ranca_jax.workflows.batch import Batch, serialize_options
from ranca_jax.workflows.batch_runner import run_batch
from ranca_jax.workflows.image_processor import ImageProcessor
from ranca_jax.workflows.intake import create_tasks, start_image
from ranca_jax.workflows.shared_diameter import resolve_shared_diameters


def _get_worker_precision(_shared: None, _index: int) -> Precision:
    return get_fastest_precision()


def _segment_blocks(
    processor: ImageProcessor,
    model: Model,
    needs_probabilities: bool,
    overwrite: bool,
    shared_diameter_px: float | None,
) -> SegmentationResult:
    """Segment the blocks that are missing, or whose voxels have changed."""
    state = processor.state
    image = processor.input_image
    input_fingerprint = processor.provider.input.compute_stat_fingerprint()
    is_unchanged = state.matches_input(input_fingerprint)
    if not is_unchanged:
        processor.save_array_copy()
        if state.has_results:
            state.invalidate()
    previous = state.record.plan
    if previous and (previous.method_version != METHOD_VERSION or previous.header != image.header):
        previous = None
    # A cluster's workers may have other devices than this process.
    [(_, worker_precision)] = processor.executor.map(_get_worker_precision, None, [0])
    default_precision = model.precision or worker_precision
    if previous and overwrite and previous.precision != default_precision:
        previous = None
    if (
        previous
        and previous.calibration
        and (is_unchanged or are_reads_unchanged(previous.calibration_reads, image.sources))
    ):
        estimate = CalibrationResult(previous.calibration, {})
        calibration_reads = previous.calibration_reads
        precision = previous.precision
    else:
        recorder = ReadRecorder(image.sources)
        estimate = calibrate_input(model, image, recorder, shared_diameter_px)
        calibration_reads = recorder.read_records or []
        precision = default_precision
    # A resumed image keeps its precision, or its blocks would disagree at their seams.
    if precision != default_precision:
        model = replace(model, precision=precision)
    map_store = processor.map_store if processor.options.probabilities else None
    job = create_segment_job(model, image, estimate, map_store)
    if previous and previous.calibration == estimate.calibration:
        job = replace(job, layout=previous.layout)
    plan = BlockPlan(
        header=image.header,
        layout=job.layout,
        method_version=METHOD_VERSION,
        precision=precision,
        calibration=estimate.calibration,
        calibration_reads=calibration_reads,
    )
    state.set_plan(plan, input_fingerprint)
    if needs_probabilities:  # a block whose maps are not stored must be computed again
        for index in processor.map_store.iter_incomplete_blocks(job.layout):
            remove_path(processor.open_store(job.layout).get_block_path(index))
    return processor.run_job(job, input_fingerprint)


def _segment_image(
    batch: Batch,
    model: Model,
    shared_diameters_px: Mapping[str, float],
    processor: ImageProcessor,
    publisher: OutputPublisher,
    outputs: Sequence[Output],
) -> SegmentationResult | None:
    """Bring an image's nuclei up to date; a `NucleusUpdater`."""
    state = processor.state
    plan = state.record.plan
    if (
        plan
        and plan.precision
        and model.precision not in (None, plan.precision)
        and not batch.overwrite
    ):
        raise RancaError(
            f"the stored nuclei were found with precision {plan.precision}, not "
            f"{model.precision}: {CONFLICT_ADVICE}"
        )
    # Results of imported labels, or of another method version, stay until their input changes.
    is_current_method = plan and plan.method_version == METHOD_VERSION
    if state.has_results and not (batch.overwrite or is_current_method):
        if processor.is_input_unchanged():
            return None
        state.invalidate()
    start_image(batch, publisher, outputs)
    state.update_settings({"model": model.hash})
    plan = state.record.plan
    if plan and plan.method_version not in (0, METHOD_VERSION) and not batch.overwrite:
        raise RancaError(
            f"the stored blocks were made by another release (method version "
            f"{plan.method_version}, now {METHOD_VERSION}): finish the image with that release, "
            "or pass --overwrite"
        )
    probability_paths = [
        publisher.get_path(output) for output in outputs if "probabilities" in output.suffix
    ]
    needs_probabilities = bool(probability_paths) and not (
        state.has_results
        and not batch.overwrite
        and processor.is_input_unchanged()
        and all(path.exists() for path in probability_paths)
    )
    return _segment_blocks(
        processor,
        model,
        needs_probabilities,
        batch.overwrite,
        shared_diameters_px.get(state.record.name),
    )


def segment_files(
    inputs: Inputs,
    out: PathLike,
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
    hemispheres: Any = None,
    samples: PathLike | None = None,
    min_diameter: LengthLike = None,
    max_diameter: LengthLike = None,
    min_confidence: float | None = None,
    exclude_border: bool = False,
    expand: LengthLike = None,
    outlines: str | Sequence[str] | None = None,
    probabilities: bool = False,
    labels: bool = True,
    anndata: bool = False,
    workers: int | None = 1,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = ignore_progress,
) -> list[dict[str, Any]]:
    """Segment inputs of any size into a result directory. Repeating the call resumes it.

    Args:
        inputs: files, directories and manifests (see `inspect`), or a mapping from names to
            NumPy, Zarr, Dask or xarray arrays.
        out: the result directory. It is created if necessary.
        model: a `Model` or its directory; None for the shipped model.
        channel: the nuclear channel, by name or by index from 0.
        axes: the axis order, such as "ZCYX", if the input does not state it.
        stack: read each directory as the planes of one volume.
        recursive: search subdirectories too.
        group: whether files whose names differ by a channel, plane or time are one image.
            By default they are, and ambiguous names are refused.
        pattern: a template for the file names, such as "{well}_{channel}.tif", with the fields
            image, channel, z, time, plate, well, site, tile and acquisition; or an
            instrument's name.
        tiles: the positions of overlapping tiles, which are then one image: "metadata", a
            BigStitcher or TeraStitcher XML file, or a CSV file with the columns image, z_um,
            y_um and x_um.
        voxel_size: in micrometres, as (z, y, x), (y, x) or one number; by default the input's.
        fast: run only the first network.
        diameter: the typical nucleus diameter in pixels; by default it is estimated.
        planes: the number of planes that a nucleus spans; by default it is estimated.
        block: the block shape in voxels, as (z, y, x) or one number.
        crop: the box to segment in voxels, as slices or as "Z0:Z1,Y0:Y1,X0:X1".
        markers: channels to call positive or negative, such as "GFP" or "GFP:ring=120".
        spots: channels in which to count each nucleus's foci, such as "GFP" or "GFP=40".
        regions: an atlas or drawn outlines to count in, as a path or an array of region ids.
        region_names: a table of the regions' names, or a mapping from id to name.
        hemispheres: each voxel's hemisphere, as a path or an array.
        samples: a CSV or xlsx sample sheet with a column `image` or `well`.
        min_diameter: exclude smaller nuclei. A length is "5um", "8px" or a number, which is in
            micrometres if the voxel size is known, and else in pixels.
        max_diameter: exclude nuclei that are larger than this length.
        min_confidence: exclude nuclei whose confidence, from 0 to 1, is lower.
        exclude_border: exclude nuclei that touch the image's border.
        expand: grow each nucleus by this length, to approximate its cell.
        outlines: write outlines for "imagej", "qupath" or both.
        probabilities: write the probability maps too.
        labels: write the label image.
        anndata: write the table of nuclei as an AnnData file too. It needs the "anndata" extra.
        workers: the number of processes for a blockwise input; None for as many as fit.
        scheduler: the address of a running Dask scheduler, to use in place of `workers`.
        overwrite: replace results made with other settings or precision, and edited outputs.
        progress: called with a task's name, the amount done and the total.

    Returns:
        The rows of `summary.csv` for these inputs.

    Raises:
        RancaError: on invalid options; or, once the others are finished, naming each failed input.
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
        hemispheres=hemispheres,
        samples=samples,
        min_diameter=min_diameter,
        max_diameter=max_diameter,
        min_confidence=min_confidence,
        exclude_border=exclude_border,
        expand=expand,
        outlines=outlines,
        anndata=anndata,
        probabilities=probabilities,
        labels=labels,
    )
    model = resolve_model(model)
    settings = {"model": model.hash, **serialize_options(options)}
    with ExecutorPool(workers, scheduler) as executors:
        batch = Batch(
            ResultDirectory(out),
            options,
            settings,
            executors,
            overwrite,
            resolve_progress(progress),
        )
        tasks = create_tasks(batch, inputs)
        shared_diameters_px = resolve_shared_diameters(batch, tasks, model)
        return run_batch(batch, tasks, partial(_segment_image, batch, model, shared_diameters_px))
