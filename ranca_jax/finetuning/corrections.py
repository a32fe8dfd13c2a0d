"""Fine-tuning data from the label images that were corrected in a result directory."""

import math
from collections.abc import Sequence

import numpy as np

from ranca_jax.analysis.commands import format_measure_command
from ranca_jax.analysis.comparability import check_corrections_measured
from ranca_jax.calibration.estimate import calibrate_image
from ranca_jax.errors import RancaError
from ranca_jax.geometry import get_box_shape
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.model import Model
from ranca_jax.options import FILTER_OPTIONS
from ranca_jax.results.stored import Results, StoredImage
from ranca_jax.training.samples import Sample

_MAX_VOXEL_COUNT = 2**28  # of all corrected images, which are read into memory


def _is_edited(image: StoredImage) -> bool:
    return image.label_path is not None and not image.is_output_unmodified(image.label_path)


def _is_imported(image: StoredImage) -> bool:
    """Return whether `measure` took the nuclei from a label file: a corrected or a given one."""
    return bool(image.record.plan and image.record.plan.label_file_digest)


def find_corrected_images(results: Results) -> list[StoredImage]:
    """Return the images of `results` whose labels were edited or imported; at least one."""
    for image in results.values():
        check_corrections_measured(image)
    images = [image for image in results.values() if _is_edited(image) or _is_imported(image)]
    if not images:
        raise RancaError(
            f"no label image in {results.path} has been corrected: correct and save at least one "
            "*_labels.tif, or give the path of one that needs no correction"
        )
    return images


def check_trainable(images: Sequence[StoredImage]) -> None:
    """Raise if `images` are too large to read, or if filters removed nuclei from their labels."""
    voxel_count = sum(math.prod(get_box_shape(image.crop_box)) for image in images)
    if voxel_count > _MAX_VOXEL_COUNT:
        raise RancaError(
            f"the corrected images have {voxel_count:,} voxels, and the limit is "
            f"{_MAX_VOXEL_COUNT:,}: correct a result of `ranca segment --crop`, or the crops of "
            "`ranca suggest`"
        )
    for image in images:
        if any(count for name, count in image.summary.items() if name.startswith("left_out_")):
            settings = image.record.settings
            unfiltered = {name: settings[name] for name in settings.keys() - FILTER_OPTIONS}
            record = image.record.model_copy(update={"settings": unfiltered})
            raise RancaError(
                f"filters removed nuclei from the labels of {image.name}, and they would be "
                "learned as background: to restore them, run "
                f"`{format_measure_command(image.directory.path, record)}`"
            )


def read_corrected_sample(model: Model, image: StoredImage) -> Sample:
    """Read an image and its labels, and calibrate it for `model` with the options of its run."""
    from skimage.measure import label  # slow to import

    labels = renumber_labels(image.read_labels(image.crop_box))
    if _is_edited(image):  # an erased line or a reused id leaves several nuclei with one id
        labels = np.where(labels < 0, -1, label(labels.clip(0), connectivity=1)).astype(np.int32)
    volume = image.source.volume
    estimate = calibrate_image(
        model,
        volume.__getitem__,
        image.shape,
        diameter=image.options.diameter,
        planes=image.options.planes,
        voxel_um=image.voxel_um,
    )
    voxels = fill_non_finite(np.asarray(volume[image.crop_box]))
    return Sample(image.name, voxels, labels, source_calibration=estimate.calibration)
