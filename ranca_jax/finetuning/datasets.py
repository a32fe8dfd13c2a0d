"""Fine-tuning data: images with outlines or centres, corrected results, or checked boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.analysis.verification import VerificationDirectory, is_verification_directory
from ranca_jax.errors import RancaError
from ranca_jax.finetuning.active_learning import read_suggestions
from ranca_jax.finetuning.corrections import (
    check_trainable,
    find_corrected_images,
    read_corrected_sample,
)
from ranca_jax.finetuning.point_labels import (
    build_labels_from_centres,
    estimate_nucleus_extent,
    get_voxel_indices,
)
from ranca_jax.finetuning.specimens import Dataset, SampleOrigin
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.inference.resample import Grid
from ranca_jax.io.label_files import (
    LABEL_SUFFIXES,
    find_label_files,
    find_pairs,
    read_calibrations,
    read_pairs,
)
from ranca_jax.io.read.formats import get_stem
from ranca_jax.io.read.points import POINT_SUFFIXES
from ranca_jax.io.sample_sheet import read_sample_sheet
from ranca_jax.measurement.metrics import CentreAnnotations, renumber_labels
from ranca_jax.model import Model
from ranca_jax.options import Options
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.stored import StoredImage, open_results
from ranca_jax.training.samples import Sample

# The predicted nucleus size is used if the model finds more than _MIN_RECALL of the centres, and
# its diameter is below _MAX_DIAMETER_RATIO times the width of the intensity profile.
_MIN_RECALL = 0.6
_MAX_DIAMETER_RATIO = 1.4

# A sample, and the summary columns of the image that it shows.
_DescribedSample = tuple[Sample, dict[str, Any]]


def _iter_verification_samples(verification: VerificationDirectory) -> Iterator[_DescribedSample]:
    for box_id, points in verification.read_checked_points()[0].items():
        box = verification.design.boxes[box_id]
        image = verification.read_crop(box_id).image
        bounds = box.convert_to_crop_coordinates(np.array([box.start, box.stop]).T - 0.5) + 0.5
        annotated_box = tuple(slice(round(start), round(stop)) for start, stop in bounds.tolist())
        if calibration := verification.design.images[box.image].calibration:
            # The stored crop is subsampled by `box.steps`.
            z_step, yx_step = (box.steps[axis] for axis in calibration.axes[:2])
            binning = max(round(calibration.grid.binning / z_step), 1)
            calibration = replace(
                calibration,
                diameter_px=calibration.diameter_px and calibration.diameter_px / yx_step,
                planes=calibration.planes and calibration.planes / z_step,
                grid=Grid.from_zoom(calibration.grid.zoom * yx_step, binning),
            )
        sample = Sample(
            f"box {box_id}",
            image,
            np.zeros(image.shape, np.int32),
            source_calibration=calibration,
            centres=box.convert_to_crop_coordinates(points),
            annotated_box=annotated_box,
        )
        yield sample, {"name": box.image, "image": verification.design.images[box.image].image}


def _iter_paired_samples(
    directory: Path, pairs: dict[str, tuple[Path, Path]], options: Options
) -> Iterator[_DescribedSample]:
    calibrations = read_calibrations(directory)
    source_names = {row.get("crop"): row.get("image") for row in read_suggestions(directory)}
    for name, image, truth in read_pairs(pairs, options.channel, options.axes):
        sample = Sample(
            name,
            fill_non_finite(image),
            np.zeros(image.shape, np.int32),
            source_calibration=calibrations.get(name),
        )
        sample = (
            replace(sample, centres=truth.points.T)
            if isinstance(truth, CentreAnnotations)
            else replace(sample, labels=renumber_labels(truth))
        )
        source_name = source_names.get(name)
        yield sample, {"name": source_name or name, "image": source_name or pairs[name][0].name}


def _has_results(directory: Path) -> bool:
    return bool(ResultDirectory(directory).read_records())


def _iter_corrected_samples(
    model: Model, images: Sequence[StoredImage], options: Options
) -> Iterator[_DescribedSample]:
    if given := options.model_dump(exclude_defaults=True, include={"channel", "axes"}):
        raise RancaError(
            f"--{next(iter(given))} cannot be given with a result directory, which records how "
            "its images were read: omit it"
        )
    check_trainable(images)
    return ((read_corrected_sample(model, image), image.summary) for image in images)


def _iter_file_samples(path: Path, model: Model, options: Options) -> Iterator[_DescribedSample]:
    """Read a label image of a result directory, or an image whose label file is beside it."""
    if _has_results(path.parent):
        results = open_results(path.parent)
        label_path = results.path / path.name
        if images := [image for image in results.values() if image.label_path == label_path]:
            return _iter_corrected_samples(model, images, options)
    name = get_stem(path)
    paths_by_name = find_label_files(path.parent, (*LABEL_SUFFIXES, *POINT_SUFFIXES))
    label_paths = [other for other in paths_by_name.get(name, []) if other != path]
    if len(label_paths) != 1:
        raise RancaError(
            f"{path} must be an image with one label file beside it, such as {name}_labels.tif, "
            f"but has {' and '.join(other.name for other in label_paths) or 'none'}"
        )
    return _iter_paired_samples(path.parent, {name: (path, label_paths[0])}, options)


def _iter_samples(path: Path, model: Model, options: Options) -> Iterator[_DescribedSample]:
    if path.is_file() or path.suffix == ".zarr":
        return _iter_file_samples(path, model, options)
    if is_verification_directory(path):
        return _iter_verification_samples(VerificationDirectory(path))
    if _has_results(path) and not (path / "labels").is_dir():
        return _iter_corrected_samples(model, find_corrected_images(open_results(path)), options)
    return _iter_paired_samples(path, find_pairs(path), options)


def read_dataset(path: Path, model: Model, options: Options) -> Dataset:
    """Read annotated images.

    Args:
        path: Any form of the `data` of `finetune`.
        model: The model that calibrates the images of a result directory.
        options: `channel` and `axes` say how to read the images, and `samples` is a sample sheet.

    Returns:
        The samples, depth axis first, with their origins. Those with centres have empty labels.
    """
    if not path.exists():
        raise RancaError(f"{path} does not exist: give a result directory or labelled images")
    sheet = read_sample_sheet(options.samples) if options.samples else None
    return {
        sample.transpose_depth_first(): SampleOrigin.from_summary(summary, sheet)
        for sample, summary in _iter_samples(path, model, options)
    }


def _select_matched_nuclei(predicted_labels: np.ndarray, points: np.ndarray) -> Sample:
    """Return the predicted nuclei that contain a point, as a sample to read their sizes from."""
    matched_ids = predicted_labels[tuple(get_voxel_indices(points, predicted_labels.shape))]
    return Sample("", predicted_labels, predicted_labels * np.isin(predicted_labels, matched_ids))


def _is_predicted_size_plausible(matched: Sample, image: np.ndarray, points: np.ndarray) -> bool:
    """Compare with the intensity profile: a model may segment the blur around a tiny nucleus."""
    if matched.label_count < 3:
        return False
    profile_width_px = estimate_nucleus_extent([(image, points)])[1]
    return bool(matched.typical_diameter_px < _MAX_DIAMETER_RATIO * profile_width_px)


def add_labels_from_centres(model: Model, samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples`, with labels derived with `model` for those that have only centres."""
    annotated = [(sample, sample.centres) for sample in samples if sample.centres is not None]
    point_count = sum(points.shape[1] for _, points in annotated)
    if not point_count:
        return list(samples)
    predictions = [sample.segment(model).rasterize_labels() for sample, _ in annotated]
    matches = [
        _select_matched_nuclei(predicted_labels, points)
        for (_, points), predicted_labels in zip(annotated, predictions, strict=True)
    ]
    profile_extent = estimate_nucleus_extent(
        [(sample.image, points) for sample, points in annotated]
    )
    recall = sum(matched.label_count for matched in matches) / point_count
    labelled = {}
    for (sample, points), predicted_labels, matched in zip(
        annotated, predictions, matches, strict=True
    ):
        extent = (
            matched.nucleus_extent
            if recall > _MIN_RECALL and _is_predicted_size_plausible(matched, sample.image, points)
            else profile_extent
        )
        extent = np.minimum(extent, sample.image.shape)
        labels = build_labels_from_centres(
            sample.image, points, predicted_labels, extent, sample.annotated_box
        )
        labelled[sample] = replace(sample, labels=labels)
    return [labelled.get(sample, sample) for sample in samples]
