"""Estimate each marker channel's shift against the nuclei, from a fixed number of patches."""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np

from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.sources import Source
from ranca_jax.geometry import Box, get_relative_box, make_box
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.measurement.channel_shift import MIN_PATCH_COUNT, estimate_shift
from ranca_jax.measurement.nuclei import (
    Columns,
    concatenate_tables,
    estimate_typical_width_px,
    get_centroids,
    get_voxel_counts,
)

_MAX_BLOCK_COUNT = 4
_MAX_PATCH_COUNT = 32
_MAX_SHIFT_DIAMETERS = 1.5
_CORE_DIAMETERS = 6  # the spacing of the patches, along each axis
_MIN_BINNED_DIAMETER_PX = 5


class MarkerShift(NamedTuple):
    """A marker's (z, y, x) position minus that of the nuclei."""

    voxels: np.ndarray
    diameters: float  # the length, relative to a typical nucleus's extent in that direction


def _sample_nuclei(nuclei: BlockwiseLabels) -> Columns:
    """Return the rows of the fullest blocks in the fullest layer, so that few planes are read."""
    counts = nuclei.block_counts.reshape(nuclei.layout.grid_shape[0], -1)
    layer = counts.sum(1).argmax()
    is_one_layer = counts.shape[1] >= _MAX_BLOCK_COUNT
    candidates = counts * (np.arange(len(counts)) == layer)[:, None] if is_one_layer else counts
    indices = np.argsort(-candidates.ravel(), kind="stable")[:_MAX_BLOCK_COUNT]
    return concatenate_tables([nuclei.store.load_columns(index) for index in indices.tolist()])


def _estimate_nucleus_extent(rows: Columns, is_2d: bool) -> np.ndarray:
    """Return the (z, y, x) extent of a typical nucleus in voxels, as that of a spheroid."""
    width = estimate_typical_width_px(rows) or 1
    depth = 0 if is_2d else max(6 * np.median(get_voxel_counts(rows)) / (np.pi * width**2), 1)
    return np.array([depth, width, width])


def _select_patch_boxes(
    nuclei: BlockwiseLabels, centroids: np.ndarray, core_shape: np.ndarray, margin: np.ndarray
) -> list[Box]:
    """Return the cells of a grid that have the most `centroids`, each expanded by `margin`."""
    grid_shape = (nuclei.shape - 2 * margin) // core_shape
    origin = np.array(nuclei.layout.origin)
    cells = ((centroids.T - origin - margin) // core_shape).astype(int)
    cells = cells[((cells >= 0) & (cells < grid_shape)).all(1)]
    cells, counts = np.unique(cells, axis=0, return_counts=True)
    return [
        make_box(origin + cell * core_shape, core_shape + 2 * margin)
        for cell in cells[np.argsort(-counts, kind="stable")[:_MAX_PATCH_COUNT]]
    ]


def _bin_voxels(voxels: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the mean of each bin of `factors` voxels, which must divide the shape."""
    depth, height, width = (voxels.shape // factors).tolist()
    rows = voxels.reshape(-1, voxels.shape[2]).astype(np.float32)
    planes = cv2.resize(rows, (width, len(voxels) * height), interpolation=cv2.INTER_AREA)
    return np.asarray(planes.reshape(depth, -1, height, width).mean(1))


def estimate_marker_shifts(
    nuclei: BlockwiseLabels, sources: Mapping[str, Source]
) -> dict[str, MarkerShift]:
    """Estimate the shift of each channel. The cost does not depend on the size of the image.

    Args:
        nuclei: All nuclei of an image.
        sources: The marker channels, by any name.

    Returns:
        The shifts by name, without the channels that give no evidence of theirs.
    """
    if nuclei.count < MIN_PATCH_COUNT:
        return {}
    rows = _sample_nuclei(nuclei)
    extent = _estimate_nucleus_extent(rows, nuclei.shape[0] == 1)
    factors = np.maximum(extent // _MIN_BINNED_DIAMETER_PX, 1).astype(int)
    # These are in binned voxels. A small image gets a smaller range of shifts, and 2 x 2 patches.
    shape = nuclei.shape // factors
    max_shift = np.minimum(np.ceil(_MAX_SHIFT_DIAMETERS * extent / factors), shape // 4).astype(int)
    available = shape - 2 * max_shift
    cell_counts = np.maximum(available * factors // (_CORE_DIAMETERS * extent.clip(1)), (1, 2, 2))
    core_shape = np.maximum(available // cell_counts, 1).astype(int)
    boxes = _select_patch_boxes(
        nuclei, get_centroids(rows), core_shape * factors, max_shift * factors
    )
    if len(boxes) < MIN_PATCH_COUNT:
        return {}
    crop_box = nuclei.layout.crop_box
    masks = [
        _bin_voxels(nuclei.rasterize(get_relative_box(box, crop_box)) > 0, factors) for box in boxes
    ]
    shifts = {}
    for name, source in sources.items():
        patches = [_bin_voxels(fill_non_finite(source[box]), factors) for box in boxes]
        if (shift := estimate_shift(masks, patches, extent / factors, max_shift)) is not None:
            voxels = shift * factors
            shifts[name] = MarkerShift(voxels, float(np.linalg.norm(voxels / extent.clip(1))))
    return shifts
