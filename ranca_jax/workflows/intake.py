"""Turn the inputs that a user names into the tasks of a batch, each with a record."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ranca_jax.blockwise.input_image import get_crop_box
from ranca_jax.blockwise.layout import check_block_count
from ranca_jax.blockwise.sources import are_reads_unchanged
from ranca_jax.errors import RancaError, format_error
from ranca_jax.geometry import get_box_shape
from ranca_jax.io.image_selection import ImageItem, iter_items_and_errors
from ranca_jax.io.inputs import Input, Inputs, resolve_inputs
from ranca_jax.io.manifest.csv_files import COLUMNS, iter_table_rows
from ranca_jax.io.manifest.rows import Location, Manifest
from ranca_jax.io.names import get_well_columns, normalize_well
from ranca_jax.io.text import encode_csv
from ranca_jax.io.tiles.assembly import assemble_mosaics
from ranca_jax.io.tiles.detection import flag_overlapping_tiles
from ranca_jax.io.write.output import Output
from ranca_jax.options import Options
from ranca_jax.results.directory import make_output_predicate
from ranca_jax.results.failures import Failure
from ranca_jax.results.image_state import ImageState, ImageStatus
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.results.registry import RecordAssignment, RecordRegistry
from ranca_jax.results.stored import StoredImage
from ranca_jax.workflows.batch import FILE_OPTIONS, Batch, ImageTask
from ranca_jax.workflows.image_processor import ImageProcessor, ItemProvider

_ZARR_FIELD_PATTERN = re.compile(r"([A-Z]{1,2})/(\d{1,2})/(\d+)")  # row, column and site
log = logging.getLogger(__name__)
manifest_log = logging.getLogger("ranca_jax.manifest")  # one line for each run


def build_location_columns(location: Location, scene: str) -> dict[str, Any]:
    """Return the summary columns for `location`. A `scene` of an OME-Zarr plate gives the well."""
    if match := _ZARR_FIELD_PATTERN.fullmatch(scene):
        location = location._replace(well=normalize_well(match[1] + match[2]), site=match[3])
    columns: dict[str, Any] = {"plate": location.plate} if location.plate else {}
    if location.well:
        columns |= get_well_columns(location.well)
    if location.well or location.site:
        columns["site"] = int(location.site) if location.site.isdecimal() else location.site or None
    return columns | ({"tile": location.tile} if location.tile else {})


def build_identity(name: str, provider: ItemProvider) -> dict[str, Any]:
    """Return the summary columns that identify an image."""
    image_input = provider.input
    item = provider.image_item
    return {
        "image": image_input.path.name,
        "name": name,
        "folder": str(image_input.path.parent) if image_input.files else None,
        "scene": item.source.scene,
        "position": item.fixed_indices.get("P"),
        "time": item.fixed_indices.get("T"),
        **({} if item.time_s is None else {"time_s": item.time_s}),
        **build_location_columns(image_input.origin.location, item.source.scene),
    }


def _is_same_image(batch: Batch, state: ImageState, candidate: RecordAssignment) -> bool:
    """Return whether `candidate` is the moved input of a record whose input no longer exists."""
    record = state.record
    if record.input_fingerprint == candidate.input.compute_stat_fingerprint():
        return True
    has_same_name = record.input_filename == candidate.input.path.name
    if state.status in (ImageStatus.NEW, ImageStatus.UNRESUMABLE):
        return has_same_name and state.status is ImageStatus.NEW
    image = StoredImage(batch.directory, record)
    # Blank images may be equal by chance, so only one with nuclei is recognized under a new name.
    if not (has_same_name or (state.status is ImageStatus.FINISHED and image.count)):
        return False
    try:
        shape = candidate.image_item.shape
        processor = ImageProcessor(state, image.options, shape, candidate, batch.executors)
        if record.plan and not state.has_results:
            return are_reads_unchanged(record.plan.calibration_reads, processor.input_image.sources)
        return processor.is_input_unchanged()
    except RancaError:
        return False


def check_item_size(item: ImageItem, options: Options) -> None:
    """Raise RancaError, from the header alone, if `item` has too many blocks to segment."""
    extent = get_box_shape(get_crop_box(item.shape, options))
    check_block_count(item.source_name, extent, options.block)


def _add_failure(batch: Batch, error: RancaError, path: Path) -> None:
    batch.failures.add(Failure(format_error(error), str(path)))


def _list_items(batch: Batch, inputs: Sequence[Input]) -> list[tuple[Input, ImageItem]]:
    """Return the readable image items, and add the errors of the others to `batch.failures`."""
    items = []
    for image_input in inputs:
        try:
            outcomes = list(
                iter_items_and_errors(
                    image_input.sources, batch.options.axes, str(image_input.path)
                )
            )
        except RancaError as error:
            outcomes = [error]
        for outcome in outcomes:
            if isinstance(outcome, RancaError):
                first_file = (image_input.files or [image_input.path])[0]
                _add_failure(batch, outcome, first_file)
            else:
                items.append((image_input, outcome))
    return items


def _is_tagged_as_result(image_input: Input) -> bool:
    try:
        is_result = any(source.is_result for source in image_input.sources)
    except RancaError:  # `_list_items` reports it
        return False
    if is_result:
        log.warning("%s is an earlier run's result, so it is skipped", image_input.path.name)
    return is_result


def _keep_manifest(batch: Batch, manifest: Manifest, input_count: int) -> None:
    """Save `manifest` in the result directory, and log how the files were read."""
    content = encode_csv(list(iter_table_rows(manifest, None)), COLUMNS)
    path = batch.directory.save_input_manifest(content)
    level = logging.WARNING if manifest.skipped else logging.DEBUG
    description = manifest.describe(input_count if batch.options.tiles else None)
    manifest_log.log(level, "%s (manifest: %s)", description, path)


def create_tasks(
    batch: Batch, inputs: Inputs, is_excluded: Callable[[Path], bool] = lambda path: False
) -> list[ImageTask]:
    """Find the image items of `inputs`, create the result directory, and assign their records.

    Args:
        batch: gets the paths of the inputs, and a failure for each unreadable one.
        inputs: as for `segment_files`.
        is_excluded: whether to skip a file. The outputs of earlier runs are always skipped.
    """
    options = batch.options
    directory = batch.directory
    is_output = make_output_predicate()
    candidates, manifest = resolve_inputs(
        inputs, lambda path: is_output(path) or is_excluded(path), **options.naming
    )
    image_inputs = [candidate for candidate in candidates if not _is_tagged_as_result(candidate)]
    if not image_inputs:
        raise RancaError("the inputs hold no images, other than the results of an earlier run")
    option_values = [getattr(options, name) for name in FILE_OPTIONS]
    batch.input_paths = {
        *batch.input_paths,
        *(file.resolve() for image_input in image_inputs for file in image_input.files),
        *(value.resolve() for value in option_values if isinstance(value, Path)),
    }
    batch.input_files = {
        path for image_input in image_inputs for path in image_input.files or [image_input.path]
    }
    batch.check_preconditions()
    if options.tiles:
        stored_origins = [record.origin for record in directory.read_records()]
        image_inputs = assemble_mosaics(
            image_inputs, options, stored_origins, partial(_add_failure, batch)
        )
    else:
        image_inputs = flag_overlapping_tiles(image_inputs, options)
    items = _list_items(batch, image_inputs)
    directory.create()
    is_same_image = partial(_is_same_image, batch)
    registry = RecordRegistry(directory, batch.settings, batch.overwrite, is_same_image)
    with directory.lock_directory():
        assignments, stale_names = registry.assign_records(items, image_inputs)
    if manifest:
        _keep_manifest(batch, manifest, len(image_inputs))
    for name in stale_names:
        with ImageState.lock(directory, name) as state:
            state.invalidate()
    return [
        ImageTask(
            assignment.name,
            build_identity(assignment.name, assignment),
            assignment.image_item.shape,
            options,
            assignment,
            (*assignment.input.notes, *assignment.input.origin.notes),
            (*assignment.input.flags, *assignment.input.origin.flags),
            assignment.input.get_acquisition_key(assignment.image_item),
        )
        for assignment in assignments
    ]


def start_image(batch: Batch, publisher: OutputPublisher, outputs: Sequence[Output]) -> None:
    """Before any long job, raise if it would destroy results or files, and apply the settings."""
    state = publisher.state
    if not batch.overwrite:
        state.check_settings(batch.settings)  # again, since another run may have finished meanwhile
    state.discard_corrections(batch.overwrite)
    needs_restart = state.needs_restart(batch.settings)
    manifest = publisher.manifest
    for output in outputs:
        name = publisher.get_path(output).name
        # An edited output is no obstacle if it turns out to be up to date.
        if needs_restart or name not in state.record.outputs or manifest.is_input(name):
            manifest.check_replaceable(name)
    state.apply_settings(batch.settings)
