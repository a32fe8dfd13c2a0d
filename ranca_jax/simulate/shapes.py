"""Deform ellipsoids into nucleus shapes, and find the two nearest nuclei of each voxel."""

from typing import NamedTuple

import numpy as np

from ranca_jax.numba_jit import numba_jit
from ranca_jax.simulate.placement import Ellipsoids
from ranca_jax.simulate.randomness import smooth_noise
from ranca_jax.simulate.tissue import Tissue

# A nucleus does not affect voxels that are farther than this from its centre.
_MAX_DISTANCE_RADII = 1.45

_SHAPE_PARAMETERS_DTYPE = np.dtype(
    [(name, "f4") for name in ("bend", "taper", "corners", "notch", "roughness", "priority")]
)


class NearestNuclei(NamedTuple):
    """Arrays of shape (2, z, y, x), for the nearest and second nearest nucleus of each voxel."""

    indices: np.ndarray  # -1 for none
    distances: np.ndarray  # 0 at the centre of the nucleus and 1 on its outline
    biased_distances: np.ndarray  # `distances` minus the occlusion priority; the sort key


def sample_shape_parameters(
    rng: np.random.Generator, tissue: Tissue, is_mitotic: np.ndarray
) -> np.ndarray:
    """Return a structured array of random deformations, one per element of `is_mitotic`."""
    count = len(is_mitotic)
    parameters = np.zeros(count, _SHAPE_PARAMETERS_DTYPE)
    bend, taper, corners = tissue.irregularity * rng.standard_normal((3, count)).clip(-2, 2)
    parameters["bend"] = 0.25 * bend
    parameters["taper"] = 0.15 * taper
    parameters["corners"] = 0.3 * corners + 0.3 * tissue.irregularity
    is_lobed = rng.random(count) < tissue.lobed_share
    parameters["notch"] = is_lobed * rng.uniform(0.3, 0.9, count)
    parameters["roughness"] = (
        0.035
        + 0.03 * tissue.irregularity
        + 0.05 * is_lobed
        + rng.uniform(0.08, 0.22, count) * is_mitotic
    )
    parameters["priority"] = tissue.occlusion * rng.uniform(0, 0.5, count)
    return parameters


@numba_jit
def _compute_distance(w: float, u: float, v: float, parameters: np.void, noise: float) -> float:
    """Return the distance in radii of (w, u, v) from the centre of a deformed nucleus.

    The coordinates are those of the unit ball: `u` along the major axis, `v` along the minor.
    """
    v = (v - parameters["bend"] * (u * u - 0.3)) * (1 + parameters["taper"] * u)
    corner_term = parameters["corners"] * (u * v) ** 2 / (0.3 + u * u + v * v) * 2
    distance = np.sqrt(max(w * w + u * u + v * v - corner_term, 0))
    if parameters["notch"] > 0 and v > 0:
        distance += parameters["notch"] * v * np.exp(-14 * u * u)
    return distance * (1 + parameters["roughness"] * noise)


@numba_jit
def _update_nearest_nuclei(
    nearest: NearestNuclei,
    nuclei: Ellipsoids,
    boxes: np.ndarray,
    shape_parameters: np.ndarray,
    outline_noise: np.ndarray,
    z_spacing_px: float,
) -> None:
    """Insert each nucleus into `nearest` within its box; `boxes` is (nucleus, start/stop, axis)."""
    indices, distances, biased_distances = nearest
    for index in range(len(shape_parameters)):
        matrix = nuclei.to_unit_ball[index]
        centre = nuclei.centres[index]
        parameters = shape_parameters[index]
        for z in range(boxes[index, 0, 0], boxes[index, 1, 0]):
            for y in range(boxes[index, 0, 1], boxes[index, 1, 1]):
                for x in range(boxes[index, 0, 2], boxes[index, 1, 2]):
                    dz = z * z_spacing_px - centre[0]
                    dy = y - centre[1]
                    dx = x - centre[2]
                    w = matrix[0, 0] * dz + matrix[0, 1] * dy + matrix[0, 2] * dx
                    u = matrix[1, 0] * dz + matrix[1, 1] * dy + matrix[1, 2] * dx
                    v = matrix[2, 0] * dz + matrix[2, 1] * dy + matrix[2, 2] * dx
                    if w * w + u * u + v * v > _MAX_DISTANCE_RADII**2:
                        continue
                    distance = _compute_distance(w, u, v, parameters, outline_noise[z, y, x])
                    # Priority falls to 0 outside the outline, where a nucleus occludes nothing.
                    priority_weight = min(max((1.1 - distance) * 10, 0), 1)
                    biased_distance = distance - parameters["priority"] * priority_weight
                    rank = 0 if biased_distance < biased_distances[0, z, y, x] else 1
                    if rank == 0:
                        indices[1, z, y, x] = indices[0, z, y, x]
                        distances[1, z, y, x] = distances[0, z, y, x]
                        biased_distances[1, z, y, x] = biased_distances[0, z, y, x]
                    if biased_distance < biased_distances[rank, z, y, x]:
                        indices[rank, z, y, x] = index
                        distances[rank, z, y, x] = distance
                        biased_distances[rank, z, y, x] = biased_distance


def find_nearest_nuclei(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    tissue: Tissue,
    nuclei: Ellipsoids,
    shape_parameters: np.ndarray,
) -> NearestNuclei:
    """Return the two nearest `nuclei`, deformed by `shape_parameters`, of each voxel in `shape`."""
    extents_px = _MAX_DISTANCE_RADII * np.linalg.norm(np.linalg.inv(nuclei.to_unit_ball), axis=2)
    boxes_px = np.stack([nuclei.centres - extents_px, nuclei.centres + extents_px], axis=1)
    boxes = np.ceil(boxes_px / tissue.voxel_px).clip(0, shape).astype(np.intp)
    sigmas = rng.uniform(0.1, 0.25) * tissue.diameter_px / tissue.voxel_px
    noise = smooth_noise(rng, shape, sigmas)
    distances, biased_distances = np.full((2, 2, *shape), _MAX_DISTANCE_RADII, np.float32)
    nearest = NearestNuclei(np.full((2, *shape), -1, np.int32), distances, biased_distances)
    _update_nearest_nuclei(nearest, nuclei, boxes, shape_parameters, noise, tissue.voxel_px[0])
    return nearest
