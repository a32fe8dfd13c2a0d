"""Sample the positions, sizes and orientations of nuclei."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, spatial

from ranca_jax.numba_jit import numba_jit
from ranca_jax.simulate.randomness import smooth_noise
from ranca_jax.simulate.tissue import Tissue

_NEIGHBOUR_SEARCH_COUNT = 2
_ITERATIONS_PER_SEARCH = 14
_CLUSTER_SIGMA_RADII = 3


class Ellipsoids(NamedTuple):
    """One ellipsoid per nucleus. Lengths are in pixels along every axis, z included."""

    centres: np.ndarray  # (nuclei, 3)
    radii: np.ndarray  # of the ball of equal volume, or the disc of equal area
    to_unit_ball: np.ndarray  # (nuclei, 3, 3): maps an offset from the centre into the unit ball

    def select(self, selection: np.ndarray) -> Ellipsoids:
        """Return the ellipsoids at `selection`, a boolean mask or an array of indices."""
        return Ellipsoids(*(column[selection] for column in self))


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def sample_ovalities(rng: np.random.Generator, count: int, tissue: Tissue) -> np.ndarray:
    """Sample `count` ratios of the major axis to the minor axis."""
    log_elongations = np.abs(tissue.elongation * rng.standard_normal(count)).clip(0, 0.6)
    is_long = rng.random(count) < tissue.long_share
    return np.exp(2 * np.where(is_long, rng.uniform(0.4, 0.8, count), log_elongations))


def create_ellipsoids(
    rng: np.random.Generator,
    centres: np.ndarray,
    radii: np.ndarray,
    ovalities: np.ndarray,
    directions: np.ndarray,
    is_2d: bool,
) -> Ellipsoids:
    """Return ellipsoids with major axes along `directions`, and in 3D a random roll about them."""
    up_vectors = np.array([[1.0, 0, 0]]) if is_2d else rng.standard_normal(centres.shape)
    major_axes = _normalize_vectors(directions * [not is_2d, 1, 1])
    minor_axes = _normalize_vectors(np.cross(major_axes, up_vectors))
    rotations = np.stack([np.cross(major_axes, minor_axes), major_axes, minor_axes], axis=1)
    exponents = np.array([0, 0.5, -0.5] if is_2d else [-0.2, 0.6, -0.4])
    semi_axes = radii[:, None] * ovalities[:, None] ** exponents
    return Ellipsoids(centres, radii, rotations / semi_axes[:, :, None])


@numba_jit
def _separate_pairs(
    centres: np.ndarray, metrics: np.ndarray, radii: np.ndarray, pairs: np.ndarray, spacing: float
) -> None:
    """Move each overlapping pair apart along its contact normal; the smaller nucleus moves more.

    `metrics` holds each ellipsoid's quadratic form, and `centres` is modified in place.
    """
    normal = np.zeros(3)
    for _ in range(_ITERATIONS_PER_SEARCH):
        for pair_index in range(len(pairs)):
            a = pairs[pair_index, 0]
            b = pairs[pair_index, 1]
            # The squared distance between the centres: in pixels, and in each ellipsoid's radii.
            squared_distance = 1e-9
            squared_radii_a = 1e-9
            squared_radii_b = 1e-9
            for i in range(3):
                normal[i] = 0
                offset_i = centres[a, i] - centres[b, i]
                for j in range(3):
                    offset_j = centres[a, j] - centres[b, j]
                    squared_radii_a += offset_i * metrics[a, i, j] * offset_j
                    squared_radii_b += offset_i * metrics[b, i, j] * offset_j
                    normal[i] += (metrics[a, i, j] + metrics[b, i, j]) * offset_j
                squared_distance += offset_i * offset_i
            overlap = spacing * (1 / np.sqrt(squared_radii_a) + 1 / np.sqrt(squared_radii_b)) - 1
            if overlap > 0:
                norm = np.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2) + 1e-12
                step = 0.6 * min(overlap * np.sqrt(squared_distance), radii[a], radii[b]) / norm
                weight_a = radii[b] ** 2 / (radii[a] ** 2 + radii[b] ** 2)
                for i in range(3):
                    centres[a, i] += weight_a * step * normal[i]
                    centres[b, i] -= (1 - weight_a) * step * normal[i]


def _resolve_overlaps(nuclei: Ellipsoids, spacing: float) -> None:
    """Move `nuclei.centres` in place towards the minimum distance set by `spacing`."""
    metrics = nuclei.to_unit_ball.swapaxes(1, 2) @ nuclei.to_unit_ball
    major_radii = 1 / np.linalg.norm(nuclei.to_unit_ball, axis=2).min(1)
    typical_radius = np.quantile(major_radii, 0.8)
    large_indices = np.flatnonzero(major_radii > 1.4 * typical_radius)
    search_radii = major_radii[large_indices] + 1.5 * typical_radius
    for _ in range(_NEIGHBOUR_SEARCH_COUNT):
        tree = spatial.KDTree(nuclei.centres)
        neighbour_lists = tree.query_ball_point(nuclei.centres[large_indices], search_radii)
        large_pairs = [
            (index, neighbour)
            for index, neighbours in zip(large_indices, neighbour_lists, strict=True)
            for neighbour in neighbours
            if index != neighbour
        ]
        pairs = tree.query_pairs(2.3 * typical_radius, output_type="ndarray")
        pairs = np.concatenate([pairs, np.array(large_pairs, np.intp).reshape(-1, 2)])
        _separate_pairs(nuclei.centres, metrics, nuclei.radii, pairs, spacing)


def _sample_field(
    rng: np.random.Generator,
    points: np.ndarray,
    extent_px: np.ndarray,
    radius_px: float,
    sigma_radii: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the gradient per radius of a smooth random field at `points`."""
    grid_shape = np.where(extent_px > 0, extent_px / radius_px + 2, 1).astype(int)
    # The field has mean 0. Padding lets a small extent lie entirely above or below that mean.
    padded_shape = np.where(extent_px > 0, np.maximum(grid_shape, int(4 * sigma_radii)), 1)
    field = smooth_noise(rng, padded_shape, [sigma_radii] * 3)
    derivatives = [
        np.gradient(field, axis=axis) if extent_px[axis] else 0 * field for axis in range(3)
    ]
    values, *gradients = (
        ndimage.map_coordinates(grid, points.T / radius_px, order=1)
        for grid in (field, *derivatives)
    )
    return values, np.stack(gradients, axis=1)


def place_nuclei(rng: np.random.Generator, shape: tuple[int, ...], tissue: Tissue) -> Ellipsoids:
    """Sample the nuclei of `tissue` in a volume of (z, y, x) `shape` and a margin around it."""
    is_2d = shape[0] == 1
    ndim = 2 if is_2d else 3
    axis_mask = np.array([not is_2d, 1, 1])
    radius_px = tissue.diameter_px / 2
    has_layers = tissue.layer_width > 0
    margin_px = radius_px * axis_mask * (1 + 2 * has_layers)
    extent_px = np.array(shape) * tissue.voxel_px * axis_mask + 2 * margin_px

    # Sample candidates at the maximum density, to be thinned to the local density below.
    layer_density = tissue.layer_fill / tissue.layer_size**ndim * has_layers
    max_density = max(tissue.fill, layer_density)
    nucleus_volume = np.pi * radius_px**ndim * (1 if is_2d else 4 / 3)
    count = round(max_density * extent_px[-ndim:].prod() / nucleus_volume)
    points = rng.random((count, 3)) * extent_px

    # A layer follows a level set of one random field. A second field defines the clusters.
    values, gradients = _sample_field(rng, points, extent_px, radius_px, 2 * tissue.layer_curve)
    slopes = np.linalg.norm(gradients, axis=1) + 1e-9
    is_in_layer = np.abs(values - rng.uniform(0, 0.7)) / slopes < tissue.layer_width
    is_sparse = _sample_field(rng, points, extent_px, radius_px, _CLUSTER_SIGMA_RADII)[0] < 0
    densities = np.where(
        is_in_layer, layer_density, tissue.fill * (1 - 0.95 * tissue.patchiness * is_sparse)
    )

    radii = radius_px * np.exp(tissue.size_spread * rng.standard_normal(count).clip(-2.5, 2.5))
    radii *= np.where(is_in_layer, tissue.layer_size, 1)
    radii *= np.where(rng.random(count) < tissue.giant_share, rng.uniform(2, 4, count), 1)
    layer_ovalities = tissue.layer_ovality ** rng.uniform(0.6, 1.2, count)
    ovalities = sample_ovalities(rng, count, tissue)
    ovalities = np.where(is_in_layer & (tissue.layer_ovality > 1), layer_ovalities, ovalities)
    jitter = rng.standard_normal((count, 3))
    tangents = _normalize_vectors(np.cross(gradients, [1.0, 0, 0]))
    directions = np.where(
        is_in_layer[:, None],
        _normalize_vectors(gradients) + rng.uniform(0.03, 0.3) * jitter,
        tangents + jitter * 3 * (1.04 - tissue.alignment) ** 2,
    )

    nuclei = create_ellipsoids(rng, points - margin_px, radii, ovalities, directions, is_2d)
    nuclei = nuclei.select(rng.random(count) * max_density < densities)
    if len(nuclei.radii):
        _resolve_overlaps(nuclei, tissue.spacing)
    return nuclei
