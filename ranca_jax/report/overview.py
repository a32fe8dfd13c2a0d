"""Read the central sections of an image of any size, at the resolution of a figure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import cv2
import numpy as np

from ranca_jax.blockwise.sources import PlaneCache, Source
from ranca_jax.geometry import Box, ceil_div, get_box_shape
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.io.image_source import Volume
from ranca_jax.report.overlays import DisplaySize

# Without a pyramid, the xz and yz sections sample as many planes as hold this many voxels.
_MAX_SAMPLED_VOXELS = 2**33
_MIN_SAMPLED_PLANE_COUNT = 48
_MAX_VOXELS_PER_READ = 2**24
_MAX_PLANES_PER_READ = 32
_MAX_THICKNESS_VOXELS = 16


def _select_level(volume: Volume, box: Box, min_length_px: int) -> tuple[Volume, Box]:
    """Return the coarsest pyramid level in which `box` is `min_length_px` across, and that box."""
    selected = (volume, box)
    for array in getattr(volume.source.array, "coarse_levels", ()):
        level = replace(volume, source=replace(volume.source, array=array))
        level_box = tuple(
            slice(span.start * length // full_length, ceil_div(span.stop * length, full_length))
            for span, length, full_length in zip(box, level.shape, volume.shape, strict=True)
        )
        if max(get_box_shape(level_box)[1:]) >= min_length_px:
            selected = (level, level_box)
    return selected


def get_central_span(span: slice, thickness: int = 1) -> slice:
    """Return the `thickness` voxels at the centre of `span`."""
    start = span.start + (span.stop - span.start) // 2 - thickness // 2
    return slice(start, start + thickness)


def _shrink_rows(rows: np.ndarray, max_width: int) -> np.ndarray:
    """Return a 2D array as float32, averaged along its second axis to at most `max_width`."""
    values = fill_non_finite(rows[None])[0].astype(np.float32)
    size = (min(values.shape[1], max_width), len(values))
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA)


def _read_xy_section(source: Source, box: Box, size: DisplaySize) -> np.ndarray:
    z_span, y_span, x_span = box
    row_count = max(_MAX_VOXELS_PER_READ // get_box_shape(box)[2], 1)
    bands = (
        source[get_central_span(z_span), slice(y, min(y + row_count, y_span.stop)), x_span][0]
        for y in range(y_span.start, y_span.stop, row_count)
    )
    section = np.vstack([_shrink_rows(band, size[0]) for band in bands])
    return _shrink_rows(section.T, size[1]).T


def _iter_side_rows(
    volume: Volume, box: Box, z_indices: Sequence[int], thickness: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of the xz and the yz section for `z_indices`, a few planes at a time."""
    _, y_span, x_span = box
    central_y, central_x = (
        get_central_span(span, min(thickness, span.stop - span.start)) for span in box[1:]
    )
    reads_full_planes = volume.source.decodes_full_planes
    planes_per_read = 1 if reads_full_planes else _MAX_PLANES_PER_READ
    for _, group in groupby(z_indices, lambda z: z // planes_per_read):
        indices = np.array(list(group))
        z_span = slice(int(indices[0]), int(indices[-1]) + 1)
        if reads_full_planes:
            plane = volume[z_span, slice(None), slice(None)]
            xz_slab = plane[:, central_y, x_span]
            yz_slab = plane[:, y_span, central_x]
        else:
            xz_slab = volume[z_span, central_y, x_span][indices - z_span.start]
            yz_slab = volume[z_span, y_span, central_x][indices - z_span.start]
        yield xz_slab.mean(1), yz_slab.mean(2)


def read_central_sections(
    source: Source, box: Box, display_sizes: Sequence[DisplaySize]
) -> list[np.ndarray]:
    """Read the central sections of a box, from the coarsest pyramid level that is fine enough.

    Args:
        source: One channel of an image.
        box: The (z, y, x) box, in voxels.
        display_sizes: The size on the screen of the xy section, and optionally of xz and yz.

    Returns:
        A float32 array for each of `display_sizes`, which spans `box` and is at most that size.
    """
    volume: Any = getattr(source, "volume", source)
    level, box = _select_level(volume, box, max(display_sizes[0]))
    is_staged = isinstance(source, PlaneCache) and level is volume
    sections = [_read_xy_section(source if is_staged else level, box, display_sizes[0])]
    if len(display_sizes) == 1:
        return sections
    depth, *plane_shape = get_box_shape(box)
    affordable_count = max(_MAX_SAMPLED_VOXELS // math.prod(plane_shape), _MIN_SAMPLED_PLANE_COUNT)
    plane_count = min(depth, affordable_count, display_sizes[1][1])
    z_indices = box[0].start + ((np.arange(plane_count) + 0.5) * depth / plane_count).astype(int)
    thickness = min(ceil_div(plane_shape[1], display_sizes[0][0]), _MAX_THICKNESS_VOXELS)
    side_rows = zip(*_iter_side_rows(level, box, z_indices.tolist(), thickness), strict=True)
    return sections + [
        _shrink_rows(np.vstack(rows), width)
        for rows, (width, _) in zip(side_rows, display_sizes[1:], strict=True)
    ]
