"""`ranca verify`: sample random boxes of a run's images, and write a page to check them on."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from skimage.measure import block_reduce

from ranca_jax.analysis import verification
from ranca_jax.analysis.box_sampler import BoxSampler, SelectedBox, iterate_stored_centroids
from ranca_jax.analysis.verification import Crop, SampledBox, SampledImage, SamplingDesign
from ranca_jax.blockwise.input_image import is_large
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, get_box_origin, get_box_shape
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.io.read.points import ImageGeometry
from ranca_jax.io.text import encode_csv
from ranca_jax.measurement.boxes import are_points_in_box
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.measurement.regions import OUTSIDE_REGION_ID
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.report.verification_page import export_box_outlines, render_verification_page
from ranca_jax.results.manifest import OutputManifest
from ranca_jax.results.stored import StoredImage, open_results
from ranca_jax.workflows.arguments import PathLike, check_number, parse_path
from ranca_jax.workflows.image_processor import compute_cache_key, is_input_unchanged

DEFAULT_BOX_COUNT = 133  # about 700 nuclei
MAX_BOX_COUNT = 2000
_CONTEXT_MARGIN_DIAMETERS = 1.5
# A crop is binned as far as a typical nucleus still spans this many voxels along (z, y, x).
_MIN_BINNED_NUCLEUS_EXTENT = (4, 22, 22)


def _add_context_margin(box: Box, bounds: Box, nucleus_extent: Sequence[float]) -> Box:
    margins = (math.ceil(_CONTEXT_MARGIN_DIAMETERS * length) for length in nucleus_extent)
    return tuple(
        slice(max(inner.start - margin, outer.start), min(inner.stop + margin, outer.stop))
        for inner, outer, margin in zip(box, bounds, margins, strict=True)
    )


def _compute_binning(description: SampledImage) -> tuple[int, ...]:
    """Return the (z, y, x) binning factors of an image's crops."""
    depth_axis = description.calibration.depth_axis if description.calibration else 0
    min_extent = np.roll(_MIN_BINNED_NUCLEUS_EXTENT, depth_axis)
    binning = tuple(
        max(int(length / min_length), 1)
        for length, min_length in zip(description.extent, min_extent, strict=True)
    )
    return (1, *binning[1:]) if description.is_2d else binning


def _read_crop(image: StoredImage, box: Box, binning: tuple[int, ...]) -> Crop:
    voxels = fill_non_finite(np.asarray(image.source.volume[box]))
    labels = image.read_labels(box) if image.label_path else np.zeros(voxels.shape, np.uint8)
    if max(binning) > 1:
        padding = [(0, -length % step) for length, step in zip(voxels.shape, binning, strict=True)]
        voxels = block_reduce(np.pad(voxels, padding, "edge"), binning, np.mean).astype(np.float32)
        bin_centres = tuple(slice(step // 2, None, step) for step in binning)
        labels = np.pad(labels, padding, "edge")[bin_centres]
    return Crop(voxels, renumber_labels(labels).astype(np.uint16))


def _read_centroids(image: StoredImage, boxes: Sequence[Box]) -> list[list[Any]]:
    """Return the (z, y, x) centroids in each of `boxes`, in one pass over the stored table."""
    centroids_by_box: list[list[Any]] = [[] for _ in boxes]
    for points in iterate_stored_centroids(image):
        minima = points.min(1, initial=np.inf)
        maxima = points.max(1, initial=-np.inf)
        for centroids, box in zip(centroids_by_box, boxes, strict=True):
            if all(
                axis_slice.start - 1 <= maximum and minimum <= axis_slice.stop
                for axis_slice, minimum, maximum in zip(box, minima, maxima, strict=True)
            ):
                centroids += points[:, are_points_in_box(points, box)].T.tolist()
    return centroids_by_box


def _get_image_group_names(image: StoredImage) -> list[str]:
    """Return the groups that contain the whole image, such as "well B03" or "genotype wt"."""
    columns = {"image": image.name, "well": image.summary.get("well")} | image.record.sample_columns
    return [
        f"{column} {value}"
        for column, value in columns.items()
        if value and column not in ("atlas", "hemispheres")
    ]


def _get_region_group_name(region_row: dict[str, Any]) -> str:
    return f"region {region_row['name'] or region_row['id']}"


def _find_region_group_names(
    image: StoredImage, boxes: Sequence[Box], notes: list[str]
) -> list[list[str]]:
    """Return the regions that contain each box's centre. A read error is appended to `notes`."""
    try:
        region_map = image.read_region_map()
    except RancaError as error:
        region_map = None
        notes.append(f"there is no estimate by region: {error}")
    if region_map is None:
        return [[] for _ in boxes]
    names_by_id = {row["id"]: _get_region_group_name(row) for row in image.regions}
    centres = [get_box_origin(box) + (np.array(get_box_shape(box)) - 1) / 2 for box in boxes]
    return [
        [
            names_by_id[region_id]
            for region_id in region_map.get_partition(partition_id).region_ids
            if region_id in names_by_id and region_id != OUTSIDE_REGION_ID
        ]
        for partition_id in region_map.get_partition_ids(np.array(centres).T).tolist()
    ]


def _count_nuclei_by_group(images: Sequence[StoredImage], group_names: set[str]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for image in images:
        counts.update(dict.fromkeys(_get_image_group_names(image), image.count))
        for row in image.regions if image.record.region_files else ():
            counts[_get_region_group_name(row)] += row["count"] or 0
    return {name: count for name, count in counts.items() if name in group_names}


def _read_boxes(
    image: StoredImage,
    description: SampledImage,
    selected_boxes: Sequence[SelectedBox],
    notes: list[str],
) -> Iterator[tuple[SampledBox, Crop]]:
    """Yield the description and the crop of each selected box of one image."""
    # A large input is not checked: that would take hours, and the page reveals a wrong image.
    if not is_large(image.shape) and not is_input_unchanged(image):
        raise RancaError(
            f"{image.input.path} has changed since it was counted: run `ranca segment` again"
        )
    boxes = [selected.box for selected in selected_boxes]
    crop_boxes = [_add_context_margin(box, image.crop_box, description.extent) for box in boxes]
    binning = _compute_binning(description)
    for (box, inclusion_probability, rank), crop_box, centroids, region_names in zip(
        selected_boxes,
        crop_boxes,
        _read_centroids(image, crop_boxes),
        _find_region_group_names(image, boxes, notes),
        strict=True,
    ):
        geometry: dict[str, Any] = {
            "start": get_box_origin(box).tolist(),
            "stop": (get_box_origin(box) + get_box_shape(box)).tolist(),
            "origin": get_box_origin(crop_box).tolist(),
            "steps": binning,
        }
        sampled_box = SampledBox(
            image=image.name,
            inclusion_probability=inclusion_probability,
            rank=rank,
            group_names=[*_get_image_group_names(image), *region_names],
            centres=centroids,
            **geometry,
        )
        yield sampled_box, _read_crop(image, crop_box, binning)


def _add_geometry(description: SampledImage, image: StoredImage) -> SampledImage:
    geometry = ImageGeometry.from_source(image.image_item.source)
    return description.model_copy(update={"geometry": geometry})


def _build_box_rows(design: SamplingDesign) -> list[dict[str, Any]]:
    """Return the rows of boxes.csv. The columns z0 and z1 are the start and stop along z."""
    return [
        {"box": int(box_id), "image": design.images[box.image].image}
        | {
            f"{axis_name}{bound_index}": bound[axis]
            for axis, axis_name in enumerate("zyx")
            for bound_index, bound in enumerate((box.start, box.stop))
        }
        | {
            "name": box.image,
            "probability": box.inclusion_probability,
            "found": int(are_points_in_box(box.predicted_points, box.box).sum()),
        }
        for box_id, box in design.boxes.items()
    ]


def _check_replaceable(directory: Path, design: SamplingDesign, overwrite: bool) -> None:
    """Raise if writing `design` would replace a different sample, or orphan its marked points."""
    if (
        not verification.is_verification_directory(directory)
        or verification.VerificationDirectory(directory).design.boxes == design.boxes
    ):
        return
    if not overwrite:
        raise RancaError(
            f"{directory} already contains other boxes, which may be partly checked: "
            "choose another output directory, or pass --overwrite"
        )
    if any(directory.glob("points*")):
        raise RancaError(
            f"{directory} contains points that were marked in other boxes: "
            "move its points files elsewhere, or choose another output directory"
        )


def verify(
    results: PathLike,
    out: PathLike,
    boxes: int = DEFAULT_BOX_COUNT,
    *,
    seed: int = 0,
    blind: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = ignore_progress,
) -> list[dict[str, Any]]:
    """Sample random boxes of a run's images, for a person to check.

    Check the boxes in `verify.html` in the output directory, and then call `estimate`.

    Args:
        results: The result directory of the run.
        out: The output directory.
        boxes: The number of boxes to sample. If the images have fewer, all are included.
        seed: The random seed. Samples with different seeds can be combined by `estimate`.
        blind: Whether the page starts with the detected nuclei hidden.
        overwrite: Whether to replace a different sample in `out`. Points are never deleted.
        progress: Called with a task's name, its completed count and its total count.

    Returns:
        The rows of `boxes.csv`, one for each box, with coordinates in voxels.

    Raises:
        RancaError: If an argument is invalid, an input has changed since it was segmented, or
            `out` contains a different sample.
    """
    check_number(boxes, "boxes", 2, MAX_BOX_COUNT)
    check_number(seed, "seed", 0)
    progress = resolve_progress(progress)
    if not (images := list(open_results(results).values())):
        raise RancaError(f"{results} contains no finished results: run `ranca segment` first")
    manifest = OutputManifest.for_command(parse_path(out, "out"), "verify", overwrite)
    rng = np.random.default_rng(seed)
    sampler = BoxSampler(images)
    descriptions = sampler.image_descriptions
    selections = sampler.sample_boxes(rng, boxes)  # by image index
    notes: list[str] = []
    samples = []
    for index, selected_boxes in selections.items():
        for sample in _read_boxes(images[index], descriptions[index], selected_boxes, notes):
            samples.append(sample)
            progress("boxes", len(samples), sum(map(len, selections.values())))
    if any(
        count
        for image in images
        for column, count in image.summary.items()
        if column.startswith("left_out_")
    ):
        notes.append(
            "the run's filters left out some nuclei, "
            "but the estimate counts every nucleus that you mark"
        )
    # Shuffle, so that the boxes checked so far are a random sample wherever the user stops.
    samples_by_id = {
        str(box_id): samples[index] for box_id, index in enumerate(rng.permutation(len(samples)), 1)
    }
    group_names = {name for box, _ in samples for name in box.group_names}
    design = SamplingDesign(
        release=version("ranca-jax"),
        results_key=compute_cache_key(
            [(image.name, image.count, image.summary["model"]) for image in images]
        ),
        seed=seed,
        predicted_count=sum(image.count for image in images),
        predicted_group_counts=_count_nuclei_by_group(images, group_names),
        images={
            images[index].name: _add_geometry(descriptions[index], images[index])
            for index in selections
        },
        boxes={box_id: box for box_id, (box, _) in samples_by_id.items()},
        notes=list(dict.fromkeys(notes)),
        population_size=sampler.population_size,
    )
    _check_replaceable(manifest.directory, design, overwrite)
    crops = {box_id: crop for box_id, (_, crop) in samples_by_id.items()}
    rows = _build_box_rows(design)
    # All local pages share the browser's storage, and a second check must not see the first's.
    storage_key = compute_cache_key(rows, design.results_key, blind, manifest.directory.resolve())
    manifest.write_files(
        {
            verification.CROPS_FILENAME: verification.serialize_crops(crops),
            verification.PAGE_FILENAME: render_verification_page(design, crops, storage_key, blind),
            **export_box_outlines(design),
            "boxes.csv": encode_csv(rows),
            verification.DESIGN_FILENAME: verification.serialize_design(design),
        }
    )
    return rows
