"""Refinement of tile positions and gains, by least squares over the matches of all seams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranca_jax.io.image_source import Volume
from ranca_jax.io.tiles.grid import Neighbours, TileGrid
from ranca_jax.io.tiles.layout import MAX_RESIDUAL_VOXELS, Seam
from ranca_jax.io.tiles.matching import (
    MIN_SEARCH_RADIUS,
    MIN_TEMPLATE_WIDTH,
    Match,
    SeamMatches,
    match_seam,
)

_ORIENTATION_SEAM_COUNT = 12
_BACKGROUND_TILE_COUNT = 16
_BACKGROUND_CROP_PX = 1024
_BACKGROUND_QUANTILE = 0.01
_ANCHOR_WEIGHT = 1e-7  # gives each connected group of tiles a mean value of 0
# Light that fades across every tile looks like a gain at each seam, and would compound.
_MAX_GAIN_RATIO = 4


_Link = tuple[Neighbours, Match]


class Registration(NamedTuple):
    """The result of comparing tiles in their overlaps.

    Attributes:
        given_origins: The given (z, y, x) origin of each tile in voxels, as it was read.
        origins: The final origins.
        levels: The gain and the offset that equalize each tile with its neighbours.
        seams: The fit of each pair of neighbours.
    """

    given_origins: np.ndarray
    origins: np.ndarray
    levels: list[tuple[float, float]]
    seams: list[Seam]


def _list_neighbours(grid: TileGrid) -> list[Neighbours]:
    """Return the neighbours to compare, or none if most of them only abut."""
    neighbours = grid.find_neighbours(max_gap=MIN_SEARCH_RADIUS // 2)
    overlap_count = sum(
        grid.stops[first, axis] > grid.origins[second, axis] + 1
        for first, second, axis in neighbours
    )
    return neighbours if 2 * overlap_count >= len(neighbours) else []


def _select_grid(tiles: Sequence[Volume], grids: Sequence[TileGrid]) -> TileGrid:
    """Return the first of `grids` in which all sampled seams match, or else the best of them."""
    if len(grids) == 1 or not _list_neighbours(grids[0]):
        return grids[0]
    scores = []
    for grid in grids:
        neighbours = _list_neighbours(grid)
        # The seams nearest to the centre are the most likely to cross the specimen.
        distances = np.linalg.norm(grid.origins - grid.origins.mean(0), axis=1)
        neighbours.sort(key=lambda pair: distances[pair.first] + distances[pair.second])
        seams = [match_seam(tiles, grid, pair) for pair in neighbours[:_ORIENTATION_SEAM_COUNT]]
        if seams and all(seam.reliable_matches for seam in seams):
            return grid
        scores.append(
            sum(match.correlation**4 for seam in seams for match in seam.reliable_matches)
        )
    return grids[int(np.argmax(scores))]


def _split_links(links: Sequence[_Link]) -> tuple[np.ndarray, list[Match], np.ndarray]:
    """Return the two tile indices, the match and the weight of each link."""
    matches = [match for _, match in links]
    weights = np.array([match.correlation for match in matches]) ** 4
    return np.array([neighbours[:2] for neighbours, _ in links]), matches, weights


def _solve_differences(
    tile_count: int, pairs: np.ndarray, differences: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the value of each tile for which second minus first fits `differences` best."""
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    identity = sparse.eye_array(tile_count, format="csr")
    incidence = identity[pairs[:, 1]] - identity[pairs[:, 0]]
    weighted = incidence.T @ sparse.diags_array(weights)
    normal_matrix = weighted @ incidence + _ANCHOR_WEIGHT * identity
    return np.asarray(spsolve(normal_matrix.tocsc(), weighted @ differences))


def _solve_origins(grid: TileGrid, links: Sequence[_Link]) -> np.ndarray:
    """Return the origins that fit the matches best, dropping the matches that contradict others."""
    pairs, matches, weights = _split_links(links)
    firsts, seconds = pairs.T
    offsets = np.array([match.offset for match in matches])
    errors = offsets - (grid.origins[seconds] - grid.origins[firsts])
    while True:
        corrections = _solve_differences(len(grid), pairs, errors, weights)
        misfits = corrections[seconds] - corrections[firsts] - errors
        residuals = np.linalg.norm(misfits, axis=1) * (weights > 0)
        if residuals.max() <= MAX_RESIDUAL_VOXELS / 2:
            # Relative to a matched tile, so that whole offsets stay whole when they are rounded.
            fraction = corrections[firsts[0]] - np.rint(corrections[firsts[0]])
            is_matched = np.isin(np.arange(len(grid)), pairs)[:, None]
            return grid.origins + np.rint(corrections - fraction * is_matched).astype(int)
        # A match is dropped if it is the worst at both of its tiles. The index breaks ties.
        residuals += np.arange(len(residuals)) * 1e-9
        worst = np.zeros(len(grid))
        np.maximum.at(worst, pairs, residuals[:, None])
        is_worst = residuals == worst[pairs].max(1)
        weights[is_worst & (residuals > max(residuals.max(), MAX_RESIDUAL_VOXELS) / 2)] = 0


def _solve_levels(tile_count: int, links: Sequence[_Link]) -> list[tuple[float, float]]:
    """Return each tile's gain, at most 1, and offset, at least 0, that equalize the overlaps."""
    pairs, matches, weights = _split_links(links)
    log_ratios = -np.diff(np.log([match.deviations for match in matches]))[:, 0]
    log_gains = _solve_differences(tile_count, pairs, log_ratios, weights)
    log_gains *= np.log(_MAX_GAIN_RATIO) / max(np.ptp(log_gains), np.log(_MAX_GAIN_RATIO))
    gains = np.exp(log_gains - log_gains.max()).round(3)
    steps = -np.diff([match.means for match in matches] * gains[pairs])[:, 0]
    offsets = _solve_differences(tile_count, pairs, steps, weights)
    offsets -= offsets.min()
    return [
        (gain, float(f"{offset:.4g}")) for gain, offset in zip(gains.tolist(), offsets, strict=True)
    ]


def _get_offset(grid: TileGrid, neighbours: Neighbours) -> np.ndarray:
    return np.asarray(grid.origins[neighbours.second] - grid.origins[neighbours.first])


def _summarize_seam(seam: SeamMatches, grid: TileGrid) -> Seam:
    first, second, axis = seam.neighbours
    offset = _get_offset(grid, seam.neighbours)
    matches = [match for match in seam.matches if match.is_reliable or match.agrees_with(offset)]
    if not matches:
        is_comparable = grid.stops[first, axis] - grid.origins[second, axis] > MIN_TEMPLATE_WIDTH
        return Seam(seam.neighbours, bool(seam.has_structure and is_comparable), None, None)
    residual = np.median([np.linalg.norm(match.offset - offset) for match in matches])
    correlation = np.median([match.correlation for match in matches])
    return Seam(seam.neighbours, True, round(float(correlation), 2), round(float(residual), 1))


def estimate_background(tiles: Sequence[Volume], levels: Sequence[tuple[float, float]]) -> float:
    """Return the lowest background intensity of some of `tiles`, under their (gain, offset)."""
    backgrounds = []
    for index in np.unique(np.linspace(0, len(tiles) - 1, _BACKGROUND_TILE_COUNT).astype(int)):
        z = tiles[index].shape[0] // 2
        plane = tiles[index][slice(z, z + 1), *[slice(0, _BACKGROUND_CROP_PX)] * 2]
        if len(values := plane[np.isfinite(plane)].astype(float)):
            gain, offset = levels[index]
            backgrounds.append(gain * np.quantile(values, _BACKGROUND_QUANTILE) + offset)
    return float(f"{min(backgrounds, default=0):.4g}")


def register_tiles(
    tiles: Sequence[Volume], grids: Sequence[TileGrid], keeps_origins: bool
) -> Registration:
    """Compare the tiles in their overlaps, and refine their positions to whole voxels.

    Args:
        tiles: The nuclear channel of each tile.
        grids: The given positions, once for each way in which they can be read. The overlaps
            decide between them; without evidence, the first is taken.
        keeps_origins: Whether to only measure the seams, since a stitcher refined the origins.
    """
    given = grid = _select_grid(tiles, grids)
    matched_seams: dict[Neighbours, SeamMatches] = {}
    # The second pass tries the unmatched seams again, from the positions that the others gave.
    for _ in range(2):
        seams = [
            matched_seams.get(neighbours) or match_seam(tiles, grid, neighbours)
            for neighbours in _list_neighbours(grid)
        ]
        matched_seams = {seam.neighbours: seam for seam in seams if seam.reliable_matches}
        links = [(seam.neighbours, match) for seam in seams for match in seam.reliable_matches]
        if keeps_origins or not links:
            break
        grid = TileGrid(_solve_origins(grid, links), grid.shapes)
        links = [link for link in links if link[1].agrees_with(_get_offset(grid, link[0]))]
    levels = _solve_levels(len(grid), links) if links else [(1.0, 0.0)] * len(grid)
    summaries = [_summarize_seam(seam, grid) for seam in seams]
    return Registration(given.origins, grid.origins, levels, summaries)
