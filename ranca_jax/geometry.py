"""Boxes, axes and integer rounding. Inside the package, the axis order is always (z, y, x)."""

from collections.abc import Sequence

import numpy as np

Box = tuple[slice, ...]  # one slice per axis, with explicit start and stop
Shape = tuple[int, ...]


def get_box_shape(box: Box) -> Shape:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


def get_box_origin(box: Box) -> np.ndarray:
    return np.array([axis_slice.start for axis_slice in box])


def make_box(origin: Shape | np.ndarray, shape: Shape | np.ndarray) -> Box:
    return tuple(
        slice(int(start), int(start + length)) for start, length in zip(origin, shape, strict=True)
    )


def get_relative_box(box: Box, outer_box: Box) -> Box:
    """Return `box` in coordinates that start at the origin of `outer_box`."""
    return make_box(get_box_origin(box) - get_box_origin(outer_box), get_box_shape(box))


def boxes_overlap(first: Box, second: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


def drop_z_if_2d[T](values_zyx: Sequence[T], is_2d: bool) -> tuple[T, ...]:
    """Return per-axis values in the public convention: (y, x) if `is_2d`, otherwise (z, y, x)."""
    return tuple(values_zyx[1:] if is_2d else values_zyx)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
