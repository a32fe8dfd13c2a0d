"""The offset between two neighbouring tiles, from OpenCV's normalized cross-correlation.

Only a few small samples of each overlap are read, so the cost does not grow with the tiles' size.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from ranca_jax.geometry import Box, make_box
from ranca_jax.io.image_source import Volume
from ranca_jax.io.tiles.grid import Neighbours, TileGrid
from ranca_jax.io.tiles.layout import MAX_RESIDUAL_VOXELS

MIN_SEARCH_RADIUS = 12  # in voxels; along z, it is the only radius
MIN_TEMPLATE_WIDTH = 3  # across the seam, in voxels
_MAX_SEARCH_RADIUS = 64
_SEARCH_RADIUS_FRACTION = 0.04  # of a tile's side
_MAX_TEMPLATE_WIDTH = 32
_MAX_TEMPLATE_SHAPE_2D = (1, 384, 384)
_MAX_TEMPLATE_SHAPE_3D = (10, 128, 128)
_TEMPLATE_PLANE_COUNT = 4  # the planes are OpenCV's channels, of which it takes at most 4
_CANDIDATE_COUNTS = (3, 5, 5)  # along (z, y, x): the samples that are scored for each seam
_SAMPLE_COUNT = 3  # those of them that are matched
_BAND_SIGMAS_PX = (1, 8)
_STRUCTURE_SIGMAS_PX = (2, 12)
_NOISE_AVERAGING_PX = 7  # the box that reduces white noise as much as the first of these
_MIN_STRUCTURE = 4  # the band-pass variance, over that which the pixel noise would give
_CORRELATION_RANGE = (0.4, 0.9999)
_MIN_PEAK_LEAD = 0.25  # in Fisher's z of the correlation


class Match(NamedTuple):
    """The best match of one sample of an overlap.

    Attributes:
        offset: The second tile's origin minus the first's, in voxels.
        correlation: That of the band-pass filtered voxels.
        is_reliable: Whether chance, or a similar nucleus nearby, cannot explain it.
        means: The mean intensity of the matched voxels in the first and in the second tile.
        deviations: Their standard deviations.
    """

    offset: np.ndarray
    correlation: float
    is_reliable: bool
    means: np.ndarray
    deviations: np.ndarray

    def agrees_with(self, offset: np.ndarray) -> bool:
        return bool(np.linalg.norm(self.offset - offset) <= MAX_RESIDUAL_VOXELS)


class SeamMatches(NamedTuple):
    neighbours: Neighbours
    has_structure: bool
    matches: list[Match]

    @property
    def reliable_matches(self) -> list[Match]:
        return [match for match in self.matches if match.is_reliable]


def _read_finite(tile: Volume, box: Box) -> np.ndarray:
    return np.nan_to_num(tile[box].astype(np.float32), posinf=0, neginf=0)


def _read_bandpass(
    tile: Volume, starts: np.ndarray, stops: np.ndarray, seam_axis: int, smooths_across: bool
) -> np.ndarray:
    """Return a filtered box of `tile`. Across the seam, no voxel beyond the box has any effect.

    The two tiles end at different positions, so a filter that reached their edges would bias the
    match. With `smooths_across`, the box is averaged over 3 voxels, and is 2 voxels narrower.
    """
    from scipy.ndimage import gaussian_filter

    axes = [axis for axis in (1, 2) if axis != seam_axis]
    margin = np.isin(range(3), axes) * 2 * _BAND_SIGMAS_PX[1]
    padded_starts = np.maximum(starts - margin, 0)
    padded_box = make_box(padded_starts, np.minimum(stops + margin, tile.shape) - padded_starts)
    voxels = _read_finite(tile, padded_box)
    fine, coarse = (
        gaussian_filter(voxels, sigma, axes=axes, truncate=2) for sigma in _BAND_SIGMAS_PX
    )
    filtered = (fine - coarse)[make_box(starts - padded_starts, stops - starts)]
    if not smooths_across:
        return np.asarray(filtered)
    layers = filtered.swapaxes(0, seam_axis)
    return np.asarray(layers[:-2] + layers[1:-1] + layers[2:]).swapaxes(0, seam_axis)


def _score_structure(tile: Volume, starts: np.ndarray, stops: np.ndarray) -> float:
    """Return the band-pass variance of a box's middle plane, or 0 if it shows only noise."""
    z = (starts[0] + stops[0]) // 2
    [plane] = _read_finite(tile, (slice(z, z + 1), *make_box(starts, stops - starts)[1:]))
    plane -= plane.mean()
    fine, coarse = (cv2.GaussianBlur(plane, (0, 0), sigma) for sigma in _STRUCTURE_SIGMAS_PX)
    variance = float(np.var(fine - coarse))
    # A second difference has 6 times the variance of white noise.
    differences = np.diff(plane, 2, axis=int(np.argmax(plane.shape)))
    noise_variance = np.square(differences).sum() / max(6 * differences.size, 1)
    averaged_count = np.minimum(plane.shape, _NOISE_AVERAGING_PX).prod()
    return variance if variance > _MIN_STRUCTURE * noise_variance / averaged_count else 0


def _correlate(volume: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Return the correlation of some planes of `template` at each of its positions in `volume`."""
    planes = np.unique(np.linspace(0, len(template) - 1, _TEMPLATE_PLANE_COUNT).astype(int))
    channels = np.dstack(template[planes])
    return np.stack(
        [
            cv2.matchTemplate(np.dstack(volume[planes + z]), channels, cv2.TM_CCOEFF_NORMED)
            for z in range(len(volume) - len(template) + 1)
        ]
    )


def _has_distinct_peak(correlations: np.ndarray, chance_correlation: float) -> bool:
    """Return whether the best correlation leads both the next best peak and chance."""
    from scipy.ndimage import maximum_filter

    *other_peaks, best = np.sort(correlations[correlations == maximum_filter(correlations, 5)])
    rival = max([chance_correlation, *other_peaks[-1:]])
    scores = np.arctanh(np.clip([rival, best], 0, _CORRELATION_RANGE[1]))
    return bool(scores[1] - scores[0] > _MIN_PEAK_LEAD)


def _get_search_radii(grid: TileGrid) -> np.ndarray:
    radii = (_SEARCH_RADIUS_FRACTION * grid.shapes.min(0)).astype(int) * [0, 1, 1]
    return np.asarray(radii.clip(MIN_SEARCH_RADIUS, _MAX_SEARCH_RADIUS))


def _iter_templates(grid: TileGrid, neighbours: Neighbours) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the start and stop of boxes of the second tile that the first should have too."""
    first, second, seam_axis = neighbours
    overlap_starts, overlap_stops = grid.get_overlap_bounds(first, second)
    max_shape = _MAX_TEMPLATE_SHAPE_2D if grid.shapes[second, 0] == 1 else _MAX_TEMPLATE_SHAPE_3D
    lengths = []
    axis_starts = []
    for axis, radius in enumerate(_get_search_radii(grid).tolist()):
        overlap = int(overlap_stops[axis] - overlap_starts[axis])
        if axis == seam_axis:
            min_overlap = overlap - radius - 1  # the true overlap may be this narrow
            length = np.clip(min_overlap, MIN_TEMPLATE_WIDTH, _MAX_TEMPLATE_WIDTH)
            length = min(length, grid.shapes[second, axis])
            starts = [max(min((overlap - length) // 2, min_overlap - length), 0)]
        else:
            length = min(max(overlap - 2 * radius, overlap // 3, 1), max_shape[axis])
            margin = min(radius, (overlap - length) // 2)
            slack = overlap - 2 * margin - length
            count = min(1 + round(slack / length), _CANDIDATE_COUNTS[axis])
            offsets = np.linspace(0, slack, count).astype(int) if count > 1 else [slack // 2]
            starts = list(overlap_starts[axis] - grid.origins[second, axis] + margin + offsets)
        lengths.append(length)
        axis_starts.append(starts)
    for template_starts in map(np.array, product(*axis_starts)):
        yield template_starts, template_starts + lengths


def _match_template(
    tiles: Sequence[Volume],
    grid: TileGrid,
    neighbours: Neighbours,
    starts: np.ndarray,
    stops: np.ndarray,
) -> Match | None:
    """Search the first tile for the box of the second tile from `starts` to `stops`."""
    first, second, seam_axis = neighbours
    shape = stops - starts
    given_offset = grid.origins[second] - grid.origins[first]
    radii = _get_search_radii(grid)
    search_starts = np.maximum(starts + given_offset - radii, 0)
    search_stops = np.minimum(stops + given_offset + radii, grid.shapes[first])
    if (search_stops - search_starts < shape).any():
        return None
    smooths_across = shape[seam_axis] >= 2 * MIN_TEMPLATE_WIDTH
    volume = _read_bandpass(tiles[first], search_starts, search_stops, seam_axis, smooths_across)
    template = _read_bandpass(tiles[second], starts, stops, seam_axis, smooths_across)
    correlations = _correlate(volume, template)
    peak = np.array(np.unravel_index(correlations.argmax(), correlations.shape))
    offset = search_starts + peak - starts
    # A maximum at the limit of the search is only the slope of a peak beyond it.
    is_at_limit = (abs(offset - given_offset) >= radii).any() or (
        peak[seam_axis] == correlations.shape[seam_axis] - 1
    )
    samples = [
        _read_finite(tiles[tile], make_box(origin, shape)).ravel()
        for tile, origin in ((first, starts + offset), (second, starts))
    ]
    deviations = np.std(samples, axis=1, dtype=float)
    if is_at_limit or correlations.max() < _CORRELATION_RANGE[0] or not deviations.all():
        return None
    # The inverted template has the same texture and no true match, so it shows what chance gives.
    is_distinct = _has_distinct_peak(correlations, _correlate(volume, np.flip(template)).max())
    means = np.mean(samples, axis=1, dtype=float)
    return Match(offset, float(correlations.max()), is_distinct, means, deviations)


def match_seam(tiles: Sequence[Volume], grid: TileGrid, neighbours: Neighbours) -> SeamMatches:
    """Match the samples of an overlap that have the most structure.

    Args:
        tiles: The nuclear channel of each tile.
        grid: Their given positions, around which the search is centred.
        neighbours: The two tiles to compare.
    """
    templates = list(_iter_templates(grid, neighbours))
    scores = np.array([_score_structure(tiles[neighbours.second], *box) for box in templates])
    indices = [k for k in np.argsort(-scores, kind="stable")[:_SAMPLE_COUNT] if scores[k]]
    matches = list(
        filter(None, (_match_template(tiles, grid, neighbours, *templates[k]) for k in indices))
    )
    confirmed_matches = [
        match._replace(is_reliable=True)
        if sum(other.agrees_with(match.offset) for other in matches) > 1
        else match
        for match in matches
    ]
    return SeamMatches(neighbours, bool(indices), confirmed_matches)
