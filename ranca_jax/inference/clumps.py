"""Clump detection by ovality, concavity and area, vectorized over a plane's components."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool

from ranca_jax.config import ClumpRules
from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS
from ranca_jax.networks.quantized_maps import PROBABILITY_SCALE, QuantizedMaps

_DILATION_PX = 2  # so that a clump's region includes its edge


class ComponentShapes(NamedTuple):
    """Arrays indexed by component id; index 0 is the background. Areas are in pixels."""

    area: np.ndarray
    ovality: np.ndarray  # major axis divided by minor axis
    concavity: np.ndarray  # convex hull area minus area


def _find_row_runs(components: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each horizontal run's component id, row, first and last column, sorted by these."""
    mask = np.pad(components > 0, [(0, 0), (1, 1)])
    rows, columns = np.divmod(np.flatnonzero(mask[:, 1:] != mask[:, :-1]), mask.shape[1] - 1)
    rows = rows[::2]
    first_columns = columns[::2]
    last_columns = columns[1::2] - 1
    ids = components[rows, first_columns]
    order = np.argsort(ids, kind="stable")
    return ids[order], rows[order], first_columns[order], last_columns[order]


def _compute_lower_hull(ids: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the lower convex hull of each component's (row, column) points, at each row."""
    vertices = np.arange(len(rows))
    while True:
        dy = np.diff(rows[vertices])
        dx = np.diff(columns[vertices])
        vertex_ids = ids[vertices]
        is_concave = (dx[:-1] * dy[1:] >= dx[1:] * dy[:-1]) & (vertex_ids[:-2] == vertex_ids[2:])
        if not is_concave.any():
            # A connected component has one point in each of its rows, so indices can replace rows.
            return np.interp(np.arange(len(rows)), vertices, columns[vertices])
        vertices = np.delete(vertices, np.flatnonzero(is_concave) + 1)


def _compute_hull_areas(
    ids: np.ndarray, rows: np.ndarray, first_columns: np.ndarray, last_columns: np.ndarray
) -> np.ndarray:
    """Return the number of pixels in each component's convex hull, given its runs."""
    row_starts = np.flatnonzero(np.diff(ids, prepend=0) | np.diff(rows, prepend=-1))
    ids = ids[row_starts]
    rows = rows[row_starts]
    left = _compute_lower_hull(ids, rows, first_columns[row_starts])
    right = -_compute_lower_hull(ids, rows, -np.maximum.reduceat(last_columns, row_starts))
    return np.bincount(ids, np.floor(right + 1e-9) - np.ceil(left - 1e-9) + 1)


def measure_shapes(components: np.ndarray) -> ComponentShapes:
    """Measure each connected component of a 2D label image.

    The definitions are those of `regionprops`, with the hull through pixel centres. This
    implementation is 30 times as fast.
    """
    ids, rows, first_columns, last_columns = _find_row_runs(components)
    if not len(ids):
        return ComponentShapes(*np.zeros((3, 1)))
    lengths = last_columns - first_columns + 1
    midpoints = (first_columns + last_columns) / 2
    area = np.bincount(ids, lengths)

    def average_by_component(values: np.ndarray) -> np.ndarray:
        return np.bincount(ids, values * lengths) / np.maximum(area, 1)

    y = rows - average_by_component(rows)[ids]
    x = midpoints - average_by_component(midpoints)[ids]
    variance_y = average_by_component(y * y)
    variance_x = average_by_component(x * x + (lengths**2 - 1) / 12)
    covariance = average_by_component(x * y)
    # The covariance matrix's eigenvalues are `mean_variance` plus and minus `half_gap`.
    mean_variance = (variance_y + variance_x) / 2
    half_gap = np.hypot((variance_y - variance_x) / 2, covariance)
    ovality = np.sqrt((mean_variance + half_gap) / np.maximum(mean_variance - half_gap, 1e-9))
    hull_area = _compute_hull_areas(ids, rows, first_columns, last_columns)
    return ComponentShapes(area, ovality, hull_area - area)


def find_clumps(mask: np.ndarray, rules: ClumpRules) -> np.ndarray:
    """Return the pixels of the 2D `mask` whose connected component exceeds a limit in `rules`."""
    components = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1]
    shapes = measure_shapes(components)
    pixel_area = rules.step_px**2
    is_clump = (
        (shapes.ovality > rules.ovality)
        | (shapes.concavity * pixel_area > rules.concavity_px)
        | (shapes.area * pixel_area > rules.area_px)
    )
    return is_clump.take(components)


def find_clump_region(maps: QuantizedMaps, rules: ClumpRules) -> Bool[np.ndarray, "z _y _x"]:
    """Return the clump specialists' region, sampled every `rules.step_px` pixels.

    Its complement is the region of the specialist for isolated nuclei.
    """
    step = rules.step_px
    radius = _DILATION_PX // step
    probabilities = maps[:, NUCLEUS if rules.of == "nucleus" else FOREGROUND, ::step, ::step]
    plane_count, row_count, column_count = probabilities.shape
    # The planes are concatenated into one 2D image, separated by `radius` empty rows.
    planes = np.zeros((plane_count, row_count + radius, column_count), bool)
    np.greater(probabilities, PROBABILITY_SCALE // 2, out=planes[:, :-radius])
    mask = planes.reshape(-1, column_count)
    clumps = find_clumps(mask, rules)
    dilated = cv2.dilate(clumps.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)
    return (dilated & (clumps | ~mask)).reshape(planes.shape)[:, :-radius]
