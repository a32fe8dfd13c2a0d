"""`ranca measure`: apply new markers, regions and filters to stored or imported nuclei."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ranca_jax.blockwise.executors import ExecutorPool
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.errors import RancaError
from ranca_jax.io.inputs import Inputs
from ranca_jax.io.label_files import find_label_files, get_image_name, write_label_array
from ranca_jax.io.read.formats import get_stem
from ranca_jax.io.write.output import Output
from ranca_jax.options import (
    MEASUREMENT_OPTIONS,
    NAMING_OPTIONS,
    SEGMENTATION_OPTIONS,
    Options,
    parse_options,
)
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.image_state import ImageState, ImageStatus
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.results.stored import StoredImage
from ranca_jax.workflows.arguments import (
    LengthLike,
    MarkersLike,
    PathLike,
    RegionNamesLike,
    VoxelSizeLike,
    parse_path,
)
from ranca_jax.workflows.batch import Batch, ImageTask, serialize_options
from ranca_jax.workflows.batch_runner import run_batch
from ranca_jax.workflows.corrections import load_corrected_nuclei
from ranca_jax.workflows.image_processor import ImageProcessor
from ranca_jax.workflows.intake import (
    build_identity,
    build_location_columns,
    create_tasks,
    start_image,
)

_IDENTITY_COLUMNS = ("image", "name", "folder", "scene", "position", "time", "time_s")
_MEASURABLE_STATUSES = (ImageStatus.FINISHED, ImageStatus.OUTPUTS_ONLY, ImageStatus.PUBLISHING)
log = logging.getLogger(__name__)


def _select_label_file(
    directory: Path, paths_by_image: dict[str, list[Path]], processor: ImageProcessor
) -> Path:
    name = processor.state.record.name
    image_input = processor.provider.input
    input_name = image_input.name + processor.provider.image_item.suffix
    paths = paths_by_image.get(name) or paths_by_image.get(input_name) or []
    paths = [path for path in paths if path.resolve() not in image_input.files]
    # A result directory has outlines, and possibly a Zarr store, beside each label image.
    paths = (
        [path for path in paths if path.name.endswith("_labels.tif")]
        or [path for path in paths if "_labels" in path.name]
        or paths
    )
    if len(paths) != 1:
        raise RancaError(
            f"--labels {directory} must hold one label file for {name}, and holds "
            f"{', '.join(path.name for path in paths) or 'none'}"
        )
    return paths[0]


def _import_nuclei(
    batch: Batch,
    label_path: Path,
    paths_by_image: dict[str, list[Path]],
    processor: ImageProcessor,
    publisher: OutputPublisher,
    outputs: Sequence[Output],
) -> SegmentationResult:
    """Store the nuclei of an image's label file; a `NucleusUpdater`."""
    if paths_by_image:
        label_path = _select_label_file(label_path, paths_by_image, processor)
    state = processor.state
    if not state.record.settings.get("model"):  # imported labels may be measured in a new way
        state.update_settings(
            {name: batch.settings[name] for name in batch.settings.keys() - SEGMENTATION_OPTIONS}
        )
    start_image(batch, publisher, outputs)
    return processor.import_labels(label_path)


@contextmanager
def _provide_label_path(labels: Any) -> Iterator[Path]:
    """Yield the path `labels`, or a temporary path that holds its array or mapping of arrays."""
    if not (isinstance(labels, Mapping) or hasattr(labels, "shape")):
        yield parse_path(labels, "labels").resolve()
        return
    with tempfile.TemporaryDirectory() as directory:
        arrays = labels if isinstance(labels, Mapping) else {"array": labels}
        paths = [write_label_array(Path(directory), *entry) for entry in arrays.items()]
        yield (Path(directory) if isinstance(labels, Mapping) else paths[0]).resolve()


def _measure_imported_labels(
    batch: Batch, inputs: Inputs, label_path: Path
) -> list[dict[str, Any]]:
    if not label_path.exists():
        raise RancaError(f"--labels {label_path} does not exist")
    is_directory = label_path.is_dir() and label_path.suffix != ".zarr"
    paths_by_image = find_label_files(label_path) if is_directory else {}
    label_files = {path for paths in paths_by_image.values() for path in paths} or {label_path}
    batch.input_paths = label_files
    # Label files may share a directory with the images; a label suffix tells them apart.
    tasks = create_tasks(
        batch, inputs, lambda path: path in label_files and get_image_name(path) != get_stem(path)
    )
    if not paths_by_image and (len(tasks) > 1 or is_directory):
        raise RancaError(
            f"--labels {label_path} must be a directory with a label file for each image"
        )
    return run_batch(batch, tasks, partial(_import_nuclei, batch, label_path, paths_by_image))


def _check_stored_input(processor: ImageProcessor, image: StoredImage) -> None:
    """Raise, and remove the image from the summary, if its input has changed."""
    try:
        image_input = image.input
    except RancaError:  # everything except markers can be measured without the input
        return
    if not processor.is_input_unchanged():
        processor.state.invalidate()
        raise RancaError("the input has changed since it was counted: run `ranca segment` again")
    processor.state.confirm_input(image_input.compute_stat_fingerprint())


def _load_stored_nuclei(
    processor: ImageProcessor, publisher: OutputPublisher, outputs: Sequence[Output]
) -> SegmentationResult:
    """Load an image's stored nuclei, with its corrections applied; a `NucleusUpdater`."""
    _check_stored_input(processor, processor.stored_image)
    return load_corrected_nuclei(processor, publisher, outputs)


def _create_stored_task(
    image: StoredImage, options: Options, write_labels: bool | None
) -> ImageTask:
    """Combine an image's stored segmentation options with this run's measurement options."""
    settings = image.record.settings
    summary = image.summary
    identity = {name: summary[name] for name in _IDENTITY_COLUMNS if name in summary}
    if identity:
        identity |= build_location_columns(image.record.origin.location, summary.get("scene") or "")
    overrides = {name: getattr(options, name) for name in MEASUREMENT_OPTIONS} | {
        "outlines": tuple(dict.fromkeys([*settings["outlines"], *options.outlines])),
        "labels": settings["labels"] if write_labels is None else write_labels,
    }
    return ImageTask(
        image.name,
        identity or build_identity(image.name, image),  # an interrupted run left no summary row
        image.shape,
        image.options.model_copy(update=overrides),
        image,
        image.record.origin.notes,
        image.record.origin.flags,
        precision=summary.get("precision"),
    )


def list_measurable_images(directory: ResultDirectory) -> list[StoredImage]:
    """Return the images that have stored nuclei, even if a run was killed while writing outputs."""
    images = [
        StoredImage(directory, record)
        for record in directory.read_records()
        if ImageState(directory, record).status in _MEASURABLE_STATUSES
        or (record.correction_count and record.plan)
    ]
    if not images:
        raise RancaError(f"{directory.path} holds no finished results: run `ranca segment` first")
    return images


def measure_stored_images(
    batch: Batch, images: Sequence[StoredImage], write_labels: bool | None = None
) -> list[dict[str, Any]]:
    """Measure `images` with the measurement options of `batch`, and return their summary rows."""
    dropped_names = [
        name
        for name in sorted(MEASUREMENT_OPTIONS)
        if not batch.settings[name] and any(image.record.settings.get(name) for image in images)
    ]
    if dropped_names:
        log.warning(
            "these options no longer apply, since they were not given again: %s",
            ", ".join(dropped_names),
        )
    batch.check_preconditions()
    tasks = [_create_stored_task(image, batch.options, write_labels) for image in images]
    return run_batch(batch, tasks, _load_stored_nuclei)


def measure(
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    labels: Any = None,
    channel: int | str | None = None,
    axes: str | None = None,
    stack: bool = False,
    recursive: bool = False,
    group: bool | None = None,
    pattern: str | None = None,
    tiles: PathLike | None = None,
    voxel_size: VoxelSizeLike = None,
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
    write_labels: bool | None = None,
    anndata: bool = False,
    workers: int | None = 1,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = ignore_progress,
) -> list[dict[str, Any]]:
    """Measure stored or imported nuclei, without running a network.

    Args:
        inputs: a result directory, which is rewritten in place; or, with `labels`, the images,
            as for `segment_files` or as one array.
        out: with `labels`, the result directory to write.
        labels: a directory with a label image or outlines for each input, or one file for one
            input; or an array of labels for one input, or a mapping from image names to arrays.
        channel, axes, stack, recursive, group, pattern, voxel_size: with `labels`, how to read the
            images, as for `segment_files`.
        markers, regions, region_names, hemispheres, samples, min_diameter, max_diameter,
            min_confidence, exclude_border, expand: as for `segment_files`. Together they replace
            all measurement options of the previous run.
        spots, anndata: as for `segment_files`. They replace those of the previous run too.
        outlines: outline formats to write, in addition to those of the previous run.
        write_labels: whether to write label images; by default as in the previous run, or True.
        workers, scheduler, overwrite, progress: as for `segment_files`.

    Returns:
        The rows of `summary.csv` for the measured images.

    Raises:
        RancaError: on invalid options; or, once the others are finished, naming each failed image.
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
        labels=write_labels is not False,
    )
    if (labels is None) != (out is None):
        raise RancaError(
            "give a result directory alone, or images with both --labels and an output directory"
        )
    progress = resolve_progress(progress)
    settings = serialize_options(options)
    with ExecutorPool(workers, scheduler) as executors:
        if labels is not None:
            directory = ResultDirectory(parse_path(out, "out"))
            settings = {"given_labels": True, **settings}
            batch = Batch(directory, options, settings, executors, overwrite, progress)
            images = {"image": inputs} if hasattr(inputs, "shape") else inputs
            with _provide_label_path(labels) as label_path:
                return _measure_imported_labels(batch, images, label_path)
        fixed_names = {*SEGMENTATION_OPTIONS, *NAMING_OPTIONS}
        if given := options.model_dump(exclude_defaults=True, include=fixed_names):
            raise RancaError(
                f"{next(iter(given))} was fixed when the nuclei were segmented, so it cannot be "
                "given with a result directory: omit it, or run `ranca segment` again"
            )
        directory = ResultDirectory.open_existing(parse_path(inputs, "the result directory"))
        settings = {name: value for name, value in settings.items() if name in MEASUREMENT_OPTIONS}
        batch = Batch(directory, options, settings, executors, overwrite, progress)
        return measure_stored_images(batch, list_measurable_images(directory), write_labels)
