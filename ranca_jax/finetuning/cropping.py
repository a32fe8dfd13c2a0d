"""Splitting of labelled images into crops, where they are too few or too large to hold out."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage

from ranca_jax.finetuning.specimens import Dataset
from ranca_jax.geometry import Box, ceil_div, get_box_origin, get_box_shape, get_relative_box
from ranca_jax.measurement.boxes import BoxGrid, are_points_in_box
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.model import Model
from ranca_jax.training.samples import Sample

MIN_SAMPLE_COUNT = 3
_TARGET_CROP_COUNT = 8  # in all, if there are fewer than MIN_SAMPLE_COUNT images
_MAX_SAMPLE_VOXELS = 2**23
_MIN_CROP_SIDE_EXTENTS = 3  # in nucleus extents


def _tile_box(box: Box, nucleus_extent: np.ndarray, crop_count: int) -> BoxGrid:
    """Tile `box` with at least `crop_count` crops, or with as many as are wide enough."""
    shape = np.array(get_box_shape(box))
    counts = np.ones(3, int)
    while counts.prod() < crop_count:
        next_sides = shape / (counts + 1) / nucleus_extent
        if next_sides.max() < _MIN_CROP_SIDE_EXTENTS:
            break
        counts[next_sides.argmax()] += 1
    return BoxGrid.from_box_size(box, shape / counts)


def _crop_sample(sample: Sample, box: Box) -> Sample:
    """Return `box` of `sample`, named by its origin."""
    name = sample.name + "".join(
        f"_{axis}{span.start}" for axis, span in zip("zyx", box, strict=True)
    )
    if sample.centres is None:
        labels = renumber_labels(sample.labels[box])
        return replace(sample, name=name, image=sample.image[box].copy(), labels=labels)
    # A nucleus counts in the crop that has its centre, so the crop must show all of it.
    margins = np.ceil(sample.nucleus_extent).astype(int).tolist()
    window = tuple(
        slice(max(span.start - margin, 0), min(span.stop + margin, length))
        for span, margin, length in zip(box, margins, sample.image.shape, strict=True)
    )
    centres = sample.centres[:, are_points_in_box(sample.centres, box)]
    return replace(
        sample,
        name=name,
        image=sample.image[window].copy(),
        labels=sample.labels[window].copy(),
        centres=centres - get_box_origin(window)[:, None],
        annotated_box=get_relative_box(box, window),
    )


def _iter_crops(model: Model, sample: Sample, min_crop_count: int) -> Iterator[Sample]:
    """Yield crops that tile the annotated part of `sample`, and share its calibration."""
    sample = replace(sample, source_calibration=sample.get_calibration(model))
    sample = sample.transpose_depth_first()
    [box] = ndimage.find_objects((sample.labels >= 0).view(np.uint8))
    crop_count = max(min_crop_count, ceil_div(math.prod(get_box_shape(box)), _MAX_SAMPLE_VOXELS))
    grid = _tile_box(box, sample.nucleus_extent, crop_count)
    crops = (_crop_sample(sample, grid.get_box(index)) for index in range(len(grid)))
    return (crop for crop in crops if (crop.labels >= 0).any())


def split_into_crops(model: Model, dataset: Dataset) -> Dataset:
    """Replace each large image by crops, and every image if there are too few to hold one out.

    Args:
        model: The model that calibrates each whole image.
        dataset: Images that each have at least one labelled nucleus, or are checked boxes.

    Returns:
        The samples. A crop has the origin of its image.
    """
    is_too_few = len(dataset) < MIN_SAMPLE_COUNT
    min_crop_count = ceil_div(_TARGET_CROP_COUNT, len(dataset)) if is_too_few else 1
    cropped: Dataset = {}
    for sample, origin in dataset.items():
        if not sample.annotated_box and (is_too_few or sample.image.size > _MAX_SAMPLE_VOXELS):
            cropped |= dict.fromkeys(_iter_crops(model, sample, min_crop_count), origin)
        else:
            cropped[sample] = origin
    return cropped
