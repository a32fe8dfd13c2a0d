"""The nucleus diameter that the images of one plate, movie or slide share.

It keeps one odd frame, or a well with only debris, from being segmented at a wrong scale.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import median_low

from ranca_jax.blockwise.input_image import InputImage, is_large
from ranca_jax.blockwise.jobs.segment import calibrate_input
from ranca_jax.blockwise.sources import ReadRecorder
from ranca_jax.errors import RancaError
from ranca_jax.geometry import ceil_div
from ranca_jax.io.atomic import read_versioned_json, write_json
from ranca_jax.model import Model
from ranca_jax.workflows.batch import Batch, ImageTask

FORMAT_VERSION = 1
_MIN_IMAGE_COUNT = 3  # for a median to outvote one image
_MAX_SAMPLE_COUNT = 9


def _estimate_diameter(model: Model, tasks: Sequence[ImageTask]) -> float | None:
    """Return the median diameter over a sample of the images, if enough of them have nuclei."""
    diameters_px = []
    for task in tasks[:: ceil_div(len(tasks), _MAX_SAMPLE_COUNT)]:
        with suppress(RancaError, OSError):  # reported when the image itself is segmented
            image = InputImage(task.provider.image_item, task.options, None)
            calibration, _ = calibrate_input(model, image, ReadRecorder(image.sources, None))
            if calibration.diameter_px:
                diameters_px.append(calibration.diameter_px)
    return median_low(diameters_px) if len(diameters_px) >= _MIN_IMAGE_COUNT else None


def resolve_shared_diameters(
    batch: Batch, tasks: Sequence[ImageTask], model: Model
) -> dict[str, float]:
    """Return the shared diameter in pixels, by the name of each image that has one.

    A diameter is recorded in the result directory when it is first estimated, so that images which
    join the acquisition later use it too. A large image has enough evidence of its own.
    """
    sizing = model.config.sizing
    if batch.options.diameter or sizing is None or sizing.diameter_px:
        return {}
    tasks_by_key = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.name):
        if not is_large(task.shape):
            voxel_um = task.provider.image_item.source.voxel_um
            tasks_by_key[f"{task.acquisition_key} {voxel_um} {model.hash}"].append(task)
    path = batch.directory.shared_diameters_path
    with batch.directory.lock_directory():
        stored = read_versioned_json(path, FORMAT_VERSION)["diameters_px"] if path.exists() else {}
        diameters_px = stored | {
            key: diameter_px
            for key, members in tasks_by_key.items()
            if len(members) >= _MIN_IMAGE_COUNT
            and (batch.overwrite or key not in stored)
            and (diameter_px := _estimate_diameter(model, members))
        }
        if diameters_px != stored:
            write_json(path, {"format_version": FORMAT_VERSION, "diameters_px": diameters_px})
    return {
        task.name: diameters_px[key]
        for key in tasks_by_key.keys() & diameters_px.keys()
        for task in tasks_by_key[key]
    }
