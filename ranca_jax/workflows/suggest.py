"""`ranca suggest`: the crops that are most useful to label, with predicted labels to correct."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, InputImage, is_large
from ranca_jax.blockwise.jobs.segment import calibrate_input
from ranca_jax.blockwise.sources import ReadRecorder
from ranca_jax.errors import RancaError
from ranca_jax.finetuning.active_learning import (
    SUGGESTIONS_FILENAME,
    CropScore,
    generate_candidate_boxes,
    read_suggestions,
    score_crop,
    select_crops,
)
from ranca_jax.geometry import ceil_div
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.atomic import atomic_write, create_directory
from ranca_jax.io.contours import trace_outlines
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.inputs import Inputs, resolve_inputs
from ranca_jax.io.label_files import add_calibrations, find_label_files
from ranca_jax.io.models import ModelLike, resolve_model
from ranca_jax.io.read.formats import get_stem, list_files
from ranca_jax.io.text import write_csv
from ranca_jax.io.write.imagej import write_rois
from ranca_jax.io.write.qupath import write_geojson
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.model import Model
from ranca_jax.options import Options, parse_options
from ranca_jax.pipeline import segment_array
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.report.overlays import render_contact_sheet, render_overlay
from ranca_jax.results.directory import make_output_predicate
from ranca_jax.run_length import RunLengthLabels
from ranca_jax.workflows.arguments import PathLike, VoxelSizeLike, check_number, parse_path

# Scoring either number of candidate crops takes about 10 s on 2 cores.
_CANDIDATE_COUNT_2D = 1500
_CANDIDATE_COUNT_3D = 150
_MIN_CANDIDATES_PER_CROP = 5


@dataclass(frozen=True)
class _Candidate:
    name: str
    image_name: str
    array_path: Path  # the crop's voxels, in the scratch directory
    calibration: Calibration
    voxel_um: Spacing | None
    score: CropScore


def _iter_candidates(
    model: Model, name: str, item: ImageItem, options: Options, count: int, scratch_directory: Path
) -> Iterator[_Candidate]:
    """Segment and score up to about `count` crops of one image. Each is named by its origin."""
    with tempfile.TemporaryDirectory(dir=scratch_directory) as staging_directory:
        image = InputImage(item, options, Path(staging_directory) if is_large(item.shape) else None)
        calibration = calibrate_input(model, image, ReadRecorder(image.sources, None)).calibration
        named_axes = range(1 if item.shape[0] == 1 else 0, 3)
        for box in generate_candidate_boxes(item.shape, calibration, count):
            crop_name = name + "".join(f"_{'zyx'[axis]}{box[axis].start}" for axis in named_axes)
            segmentation = segment_array(model, image.sources[NUCLEAR_SOURCE][box], calibration)
            array_path = scratch_directory / f"{crop_name}.npy"
            np.save(array_path, segmentation.raw)
            yield _Candidate(
                crop_name,
                Path(item.source_name).name,
                array_path,
                calibration,
                image.header.voxel_um,
                score_crop(segmentation),
            )


def _write_crop(model: Model, crop: _Candidate, output_directory: Path) -> np.ndarray:
    """Write a crop with its predicted labels and outlines, and return its thumbnail."""
    image = np.load(crop.array_path)
    labels = renumber_labels(segment_array(model, image, crop.calibration).rasterize_labels())
    outlines = list(trace_outlines(RunLengthLabels.from_labels(labels)))
    features = [(outline, {"objectType": "annotation"}) for outline in outlines]
    writers: dict[str, Callable[[Path], None]] = {
        f"labels/{crop.name}.tif": partial(write_tiff, volume=labels, voxel_um=crop.voxel_um),
        f"images/{crop.name}.tif": partial(write_tiff, volume=image, voxel_um=crop.voxel_um),
        f"outlines/{crop.name}.zip": partial(write_rois, outlines=outlines),
        f"outlines/{crop.name}.geojson": partial(write_geojson, features=features),
    }
    for relative_path, write_file in writers.items():
        with atomic_write(output_directory / relative_path) as temporary_path:
            write_file(temporary_path)
    return render_overlay(image[len(image) // 2], labels[len(image) // 2], 300)


def suggest(
    inputs: Inputs,
    out: PathLike,
    count: int = 12,
    model: ModelLike = None,
    *,
    channel: int | str | None = None,
    axes: str | None = None,
    stack: bool = False,
    recursive: bool = False,
    group: bool | None = None,
    pattern: str | None = None,
    voxel_size: VoxelSizeLike = None,
    diameter: float | None = None,
    planes: float | None = None,
    progress: ProgressCallback | None = ignore_progress,
) -> list[dict[str, Any]]:
    """Select the crops that are most useful to label, and write them with predicted labels.

    Crops that are already in `out` are neither selected again nor modified.

    Args:
        inputs: The images, as for `segment_files`.
        out: The output directory. Crops are added to its images/, labels/ and outlines/.
        count: The maximum number of crops to add, from 1 to 1000.
        model: A model or its directory; by default the shipped model.
        channel: The nuclear channel, as for `segment_files`.
        axes: The axis order of the image files, such as "ZYX"; by default from their metadata.
        stack: Whether a directory of 2D files is read as one volume.
        recursive: Whether subdirectories are searched too.
        group: Whether files that belong to one image are grouped, as for `segment_files`.
        pattern: A template for the file names, as for `segment_files`.
        voxel_size: The voxel size in micrometres, as (z, y, x), (y, x) or one number.
        diameter: The typical nucleus diameter in pixels; by default estimated.
        planes: The typical nucleus depth in planes; by default estimated.
        progress: Called with "images", the number of images scored and their total.

    Returns:
        The rows of suggestions.csv, one for each new crop, most useful first.

    Raises:
        RancaError: If no new crop with nuclei is found.
    """
    options = parse_options(
        channel=channel,
        axes=axes,
        stack=stack,
        recursive=recursive,
        group=group,
        pattern=pattern,
        voxel_size=voxel_size,
        diameter=diameter,
        planes=planes,
    )
    model = resolve_model(model)
    output_directory = parse_path(out, "out")
    progress = resolve_progress(progress)
    check_number(count, "count", 1, 1000)
    entries, _ = resolve_inputs(inputs, make_output_predicate(), **options.naming)
    named_items = [
        (entry.name + item.suffix, item)
        for entry in entries
        for item in entry.list_items(options.axes)
    ]
    for subdirectory in ("images", "labels", "outlines"):
        create_directory(output_directory / subdirectory)
    existing_names = {
        *map(get_stem, list_files(output_directory / "images")),
        *find_label_files(output_directory / "labels"),
    }
    has_3d_image = any(item.shape[0] > 1 for _, item in named_items)
    candidate_count = max(
        _CANDIDATE_COUNT_3D if has_3d_image else _CANDIDATE_COUNT_2D,
        _MIN_CANDIDATES_PER_CROP * count,
    )
    # Subsample the images, so that each contributes about 4 candidates or more.
    named_items = named_items[:: ceil_div(4 * len(named_items), candidate_count)]
    count_per_image = candidate_count // len(named_items)
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory) as scratch_directory:
        candidates: list[_Candidate] = []
        for completed_count, (name, item) in enumerate(named_items, 1):
            crops = _iter_candidates(
                model, name, item, options, count_per_image, Path(scratch_directory)
            )
            candidates += [crop for crop in crops if crop.name not in existing_names]
            progress("images", completed_count, len(named_items))
        indices = select_crops([crop.score for crop in candidates], count)
        selected = [candidates[index] for index in indices]
        if not selected:
            raise RancaError(
                f"no crop with nuclei was found that {output_directory} does not already have: "
                "add more images, or check --channel and --diameter"
            )
        add_calibrations(output_directory, {crop.name: crop.calibration for crop in selected})
        thumbnails = [_write_crop(model, crop, output_directory) for crop in selected]
    with atomic_write(output_directory / "contact_sheet.png") as temporary_path:
        contact_sheet = render_contact_sheet(thumbnails)
        temporary_path.write_bytes(cv2.imencode(".png", contact_sheet)[1].tobytes())
    rows = [
        {
            "rank": rank,
            "crop": crop.name,
            "image": crop.image_name,
            "nuclei": crop.score.nucleus_count,
            "in_clumps": crop.score.clumped_count,
            "doubt": round(crop.score.uncertainty, 2),
        }
        for rank, crop in enumerate(selected, 1)
    ]
    write_csv(output_directory / SUGGESTIONS_FILENAME, [*read_suggestions(output_directory), *rows])
    return rows
