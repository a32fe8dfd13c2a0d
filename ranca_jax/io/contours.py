"""Polygon outlines of nuclei. They follow pixel edges, so the conversion is lossless."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranca_jax.numba_jit import numba_jit
from ranca_jax.run_length import RunLengthLabels

# Bounds the memory of the vertex arrays and geometries that exist at one time.
OUTLINES_PER_BATCH = 4096
# An object that fills less of its bounding box than this is not rasterized for tracing.
_MIN_FILL_FRACTION = 0.02


class Outline(NamedTuple):
    """The outline of one object in one plane."""

    id: int
    z: int
    geometry: Any  # a shapely geometry, as (x, y) in pixels
    kind: str = "nucleus"

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.id}"


@numba_jit
def _trace_boundary(mask: np.ndarray, run_count: int, vertices: np.ndarray) -> int:
    """Write the (x, y) corners of the object in `mask`, which has a margin of one empty pixel.

    The order is that of `shapely.normalize`: from the smallest (x, y), first along y.

    Returns:
        The number of vertices, or 0 unless one ring that never touches itself is the boundary.
    """
    start_y = 1
    while not mask[start_y, 1]:
        start_y += 1
    x = 1
    y = start_y
    step_x = 0
    step_y = 1
    vertices[0, 0] = x
    vertices[0, 1] = y
    vertex_count = 1
    vertical_length = 0
    while True:
        x += step_x
        y += step_y
        vertical_length += abs(step_y)
        if x == 1 and y == start_y:
            # If this ring is the whole boundary, it has passed both ends of every run.
            return vertex_count if vertical_length == 2 * run_count else 0
        # The two pixels ahead of this corner: on the object's side of the edge, and on the other.
        is_inner_set = mask[y + (step_y - step_x - 1) // 2, x + (step_x + step_y - 1) // 2]
        is_outer_set = mask[y + (step_y + step_x - 1) // 2, x + (step_x - step_y - 1) // 2]
        if is_outer_set and not is_inner_set:
            return 0
        if is_outer_set or not is_inner_set:
            vertices[vertex_count, 0] = x
            vertices[vertex_count, 1] = y
            vertex_count += 1
            step_x, step_y = (-step_y, step_x) if is_outer_set else (step_y, -step_x)


@numba_jit
def _trace_simple_objects(
    runs: np.ndarray, offsets: np.ndarray, vertices: np.ndarray
) -> np.ndarray:
    """Write the rings of consecutive objects to `vertices`, which has four rows for each run.

    Object `index` is the rows `offsets[index]:offsets[index + 1]` of `runs`: (y, left, right).

    Returns:
        Each object's vertex count, which is 0 if it has holes or several components.
    """
    vertex_counts = np.zeros(len(offsets) - 1, np.int64)
    total_count = 0
    for index in range(len(vertex_counts)):
        top, left, right = runs[offsets[index]]
        bottom = top
        pixel_count = 0
        for y, start, stop in runs[offsets[index] : offsets[index + 1]]:
            top = min(top, y)
            bottom = max(bottom, y + 1)
            left = min(left, start)
            right = max(right, stop)
            pixel_count += stop - start
        if pixel_count < _MIN_FILL_FRACTION * (bottom - top) * (right - left):
            continue
        mask = np.zeros((bottom - top + 2, right - left + 2), np.uint8)
        for y, start, stop in runs[offsets[index] : offsets[index + 1]]:
            for x in range(start, stop):
                mask[y - top + 1, x - left + 1] = 1
        run_count = offsets[index + 1] - offsets[index]
        vertex_counts[index] = _trace_boundary(mask, run_count, vertices[total_count:])
        for _ in range(vertex_counts[index]):
            vertices[total_count, 0] += left - 1
            vertices[total_count, 1] += top - 1
            total_count += 1
    return vertex_counts


def _trace_geometries(runs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a shapely geometry for each object. The arguments are `_trace_simple_objects`'s."""
    import shapely

    vertices = np.empty((4 * (offsets[-1] - offsets[0]), 2), np.int64)
    vertex_counts = _trace_simple_objects(runs, offsets, vertices)
    geometries = np.empty(len(vertex_counts), object)
    if (is_simple := vertex_counts > 0).any():
        ring_indices = np.arange(is_simple.sum()).repeat(vertex_counts[is_simple])
        rings = shapely.linearrings(vertices[: len(ring_indices)], indices=ring_indices)
        geometries[is_simple] = shapely.polygons(rings)
    for index in np.flatnonzero(~is_simple):
        y, left, right = runs[offsets[index] : offsets[index + 1]].T
        union = shapely.normalize(shapely.union_all(shapely.box(left, y, right, y + 1)))
        geometries[index] = shapely.simplify(union, 0, preserve_topology=False)
    return geometries


def trace_outlines(runs: RunLengthLabels) -> Iterator[Outline]:
    """Yield the outlines of `runs`, sorted by label id and then by plane."""
    if not len(runs.label_ids):
        return
    runs = runs.select_runs(np.lexsort((runs.start[0], runs.label_ids)))
    z, y, x = runs.start.astype(np.int64)
    rows = np.column_stack([y, x, x + runs.length])
    is_last = (runs.label_ids[1:] != runs.label_ids[:-1]) | (z[1:] != z[:-1])
    all_offsets = np.r_[0, np.flatnonzero(is_last) + 1, len(z)]
    for start in range(0, len(all_offsets) - 1, OUTLINES_PER_BATCH):
        offsets = all_offsets[start : start + OUTLINES_PER_BATCH + 1]
        label_ids = runs.label_ids[offsets[:-1]].tolist()
        planes = z[offsets[:-1]].tolist()
        yield from map(Outline, label_ids, planes, _trace_geometries(rows, offsets), strict=True)


def get_single_rings(outlines: Sequence[Outline]) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices of those `outlines` that are one ring with integer coordinates.

    Returns:
        The (x, y) vertices of the closed rings, and offsets: outline `index` has the vertices
        `offsets[index]:offsets[index + 1]`, which are none if it is not such a ring.
    """
    import shapely

    geometries = np.array([outline.geometry for outline in outlines], object)
    is_ring = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
    is_ring &= shapely.get_num_interior_rings(geometries) == 0
    vertices, indices = shapely.get_coordinates(geometries, return_index=True)
    integer_vertices = vertices.astype(np.int64)
    is_ring[indices[np.flatnonzero(vertices != integer_vertices) // 2]] = False
    vertex_counts = shapely.get_num_coordinates(geometries) * is_ring
    return integer_vertices.compress(is_ring[indices], axis=0), np.r_[0, vertex_counts.cumsum()]
