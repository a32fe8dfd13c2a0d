"""Count the corrections in a result directory, with the options that it was measured with."""

import json
from collections import defaultdict
from typing import Any

from ranca_jax.blockwise.executors import ExecutorPool
from ranca_jax.errors import RancaError
from ranca_jax.options import MEASUREMENT_OPTIONS, Options, parse_options
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.records import ImageRecord
from ranca_jax.results.stored import StoredImage
from ranca_jax.workflows.arguments import PathLike, parse_path
from ranca_jax.workflows.batch import FILE_OPTIONS, Batch, serialize_options
from ranca_jax.workflows.corrections import has_unmeasured_corrections
from ranca_jax.workflows.measure import list_measurable_images, measure_stored_images


def _select_measurement_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in MEASUREMENT_OPTIONS}


def _restore_options(record: ImageRecord) -> Options:
    """Return the measurement options of the last run on `record`."""
    values = _select_measurement_settings(record.settings)
    for name in FILE_OPTIONS:
        if isinstance(values.get(name), str):  # the name and digest of a file or an array
            path = record.option_paths.get(name)
            if not (path and path.exists()):
                raise RancaError(
                    f"{record.name} was measured with --{name.replace('_', '-')} "
                    f"{path or values[name].rpartition(' ')[0]}, which cannot be found: the "
                    "corrections are saved, so run `ranca measure` with the options that you want"
                )
            values[name] = path
    return parse_options(**values)


def measure_corrections(
    results: PathLike, *, progress: ProgressCallback | None = ignore_progress
) -> list[dict[str, Any]]:
    """Count the saved corrections and edited label images of a result directory.

    Unlike `measure`, this keeps each image's markers, regions, filters and sample sheet. Images
    with the same options as a corrected one are measured too, since they share marker thresholds.

    Args:
        results: the result directory, which is rewritten in place.
        progress: called with a task's name, the amount done and the total.

    Returns:
        The rows of `summary.csv` for the measured images; none if nothing was corrected.

    Raises:
        RancaError: if a file that an option named is missing, or naming each failed image.
    """
    directory = ResultDirectory.open_existing(parse_path(results, "the result directory"))
    progress = resolve_progress(progress)
    groups: dict[str, list[StoredImage]] = defaultdict(list)
    for image in list_measurable_images(directory):
        settings = _select_measurement_settings(image.record.settings)
        groups[json.dumps(settings, sort_keys=True)].append(image)
    rows = []
    with ExecutorPool(1, None) as executors:
        for images in groups.values():
            if any(not image.summary or has_unmeasured_corrections(image) for image in images):
                options = _restore_options(images[0].record)
                settings = _select_measurement_settings(serialize_options(options))
                batch = Batch(directory, options, settings, executors, False, progress)
                rows += measure_stored_images(batch, images)
    return rows
