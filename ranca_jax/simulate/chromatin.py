"""Render the stain inside nuclei: texture, rims, seams, chromocentres, nucleoli, chromosomes."""

import numpy as np

from ranca_jax.numba_jit import numba_jit
from ranca_jax.simulate.placement import Ellipsoids
from ranca_jax.simulate.randomness import smooth_noise, soft_step
from ranca_jax.simulate.shapes import NearestNuclei
from ranca_jax.simulate.tissue import Tissue

# Per-nucleus values. Those named after a field of `Tissue` have that field's meaning.
_STAIN_PARAMETERS_DTYPE = np.dtype(
    [
        (name, "f4")
        for name in (
            "brightness",  # relative to a typical nucleus
            "texture",
            "clouds",
            "threads",
            "rim",
            "envelope",
            "envelope_depth",
            "seam",
            "edge_width",  # of the intensity ramp at the outline, in radii
            "chromosome_gain",  # relative to the space between chromosomes; 0 for none
        )
    ]
)
# The half-width of the dark line between touching nuclei, for `seam` = 1.
_SEAM_HALF_WIDTH_RADII = 0.07
# The distance over which the corner between two touching nuclei is rounded.
_CORNER_SMOOTHING_RADII = 0.22
_FINE_TEXTURE_CHANNEL = 0
_THREAD_CHANNEL = 1
# The side length of the noise cube from which all nuclei sample their coarse texture.
_NOISE_CUBE_SIZE = 16


def sample_stain_parameters(
    rng: np.random.Generator, nuclei: Ellipsoids, tissue: Tissue, is_mitotic: np.ndarray
) -> np.ndarray:
    """Return a structured array of random stain parameters, one per nucleus."""
    count = len(is_mitotic)

    def sample_lognormal(median: float, log_std: float) -> np.ndarray:
        return median * np.exp(log_std * rng.standard_normal(count))

    parameters = np.zeros(count, _STAIN_PARAMETERS_DTYPE)
    # The same amount of DNA is brighter in a smaller nucleus.
    dna_density = (tissue.diameter_px / 2 / nuclei.radii).clip(0.6, 1.6)
    parameters["brightness"] = (
        sample_lognormal(1, tissue.brightness_spread) * dna_density * (1 + is_mitotic)
    )
    is_faint = rng.random(count) < tissue.faint_share
    parameters["brightness"] *= np.where(is_faint, rng.uniform(0.2, 0.5, count), 1)
    parameters["texture"] = sample_lognormal(0.85 * tissue.texture, 0.25)
    parameters["clouds"] = sample_lognormal(tissue.clouds, 0.35)
    parameters["threads"] = np.where(is_mitotic, rng.uniform(0.3, 0.9, count), tissue.threads)
    parameters["rim"] = sample_lognormal(tissue.rim, 0.3).clip(-1.6, 1.6)
    parameters["envelope"] = sample_lognormal(tissue.envelope, 0.3) * ~is_mitotic
    parameters["envelope_depth"] = sample_lognormal(tissue.envelope_depth, 0.15)
    parameters["seam"] = sample_lognormal(tissue.seam, 0.35).clip(0, 2)
    radii_per_pixel = np.linalg.norm(nuclei.to_unit_ball, axis=2).max(1)
    parameters["edge_width"] = radii_per_pixel.clip(0.02, 0.3) * 1.2
    has_chromosomes = is_mitotic & (rng.random(count) < 0.5)
    parameters["chromosome_gain"] = has_chromosomes * rng.uniform(4, 25, count)
    parameters["brightness"] /= np.maximum(0.8 * parameters["chromosome_gain"], 1)
    parameters["threads"] *= ~has_chromosomes
    return parameters


@numba_jit
def _evaluate_profile(depth: float, parameters: np.void) -> float:
    """Return the relative stain intensity at `depth` radii inside the outline of a nucleus."""
    clipped_depth = max(depth, 0)
    edge = min(max(0.5 + depth / parameters["edge_width"], 0), 1)
    envelope_falloff = 1 + (clipped_depth / parameters["envelope_depth"]) ** 4
    envelope = 1 + parameters["envelope"] / envelope_falloff
    return edge * envelope * (1 + parameters["rim"] * ((1 - clipped_depth) ** 2 - 0.5))


@numba_jit
def _interpolate_noise(cube: np.ndarray, to_cube: np.ndarray, z: int, y: int, x: int) -> float:
    """Interpolate the periodic `cube` trilinearly at the affine map `to_cube` of (z, y, x)."""
    u = to_cube[0, 0] * z + to_cube[0, 1] * y + to_cube[0, 2] * x + to_cube[0, 3]
    v = to_cube[1, 0] * z + to_cube[1, 1] * y + to_cube[1, 2] * x + to_cube[1, 3]
    w = to_cube[2, 0] * z + to_cube[2, 1] * y + to_cube[2, 2] * x + to_cube[2, 3]
    value = 0.0
    for vertex in range(8):
        i = int(u) + (vertex >> 2)
        j = int(v) + (vertex >> 1 & 1)
        k = int(w) + (vertex & 1)
        weight = (1 - abs(u - i)) * (1 - abs(v - j)) * (1 - abs(w - k))
        value += weight * cube[i % _NOISE_CUBE_SIZE, j % _NOISE_CUBE_SIZE, k % _NOISE_CUBE_SIZE]
    return value


@numba_jit
def _shade_voxels(
    nearest: NearestNuclei,
    stain_parameters: np.ndarray,
    textures: np.ndarray,
    cube: np.ndarray,
    to_cube: np.ndarray,
    overlap: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stain without spots, and the labels. Depths are in radii, positive inside."""
    indices, distances, biased_distances = nearest
    stain = np.zeros(indices.shape[1:], np.float32)
    labels = np.zeros(indices.shape[1:], np.int32)
    for z, y, x in np.ndindex(stain.shape):
        index = indices[0, z, y, x]
        neighbour_index = indices[1, z, y, x]
        outline_depth = 1 - distances[0, z, y, x]
        if index < 0 or outline_depth < -0.2:
            continue
        parameters = stain_parameters[index]
        contact_depth = (biased_distances[1, z, y, x] - biased_distances[0, z, y, x]) / 2
        contact_depth += neighbour_index < 0
        # The smooth minimum of the depths from the outline and from the contact surface.
        blend = max(_CORNER_SMOOTHING_RADII - abs(outline_depth - contact_depth), 0)
        blend /= _CORNER_SMOOTHING_RADII
        depth = min(outline_depth, contact_depth) - blend * blend * _CORNER_SMOOTHING_RADII / 4
        seam_depth = min(depth, contact_depth - _SEAM_HALF_WIDTH_RADII * parameters["seam"])
        intensity = _evaluate_profile(outline_depth, parameters)
        intensity_with_seam = _evaluate_profile(seam_depth, parameters)
        intensity += min(parameters["seam"], 1) * (intensity_with_seam - intensity)
        fine_texture = parameters["texture"] * textures[_FINE_TEXTURE_CHANNEL, z, y, x]
        coarse_texture = parameters["clouds"] * _interpolate_noise(cube, to_cube[index], z, y, x)
        texture_gain = np.exp(fine_texture + coarse_texture)
        texture_gain *= 1 + parameters["threads"] * (2 * textures[_THREAD_CHANNEL, z, y, x] - 1)
        intensity *= parameters["brightness"]
        if neighbour_index >= 0:
            neighbour = stain_parameters[neighbour_index]
            neighbour_profile = _evaluate_profile(1 - distances[1, z, y, x], neighbour)
            intensity += overlap * neighbour["brightness"] * neighbour_profile
        stain[z, y, x] = max(intensity * texture_gain, 0)
        labels[z, y, x] = (index + 1) * (outline_depth > 0 and depth > -0.035)
    return stain, labels


def _sample_cube_transforms(
    rng: np.random.Generator, nuclei: Ellipsoids, tissue: Tissue
) -> np.ndarray:
    """Return each nucleus's (3, 4) affine map from voxels into the noise cube.

    The coarse texture is thus stretched with its nucleus, and discontinuous at the outline.
    """
    linear = nuclei.to_unit_ball / (2 * tissue.cloud_size)
    origins = _NOISE_CUBE_SIZE * (10 + rng.random((len(linear), 3, 1)))
    translations = origins - linear @ nuclei.centres[..., None]
    return np.concatenate([linear * tissue.voxel_px, translations], 2)


@numba_jit
def _render_spots(
    stain: np.ndarray,
    labels: np.ndarray,
    nucleus_indices: np.ndarray,
    spots: np.ndarray,
    z_spacing_px: float,
) -> None:
    """Multiply `stain` in place by the gain of each spot, inside that spot's nucleus only.

    Each row of `spots` is (z, y, x, radius, gain), in pixels. Where spots overlap, the gain
    farthest from 1 applies.
    """
    plane_count, height, width = stain.shape
    gains = np.ones(stain.shape, np.float32)
    for spot_index in range(len(nucleus_indices)):
        spot_z, spot_y, spot_x, radius, spot_gain = spots[spot_index]
        edge_width = max(1.0, 0.6 * radius)
        extent = radius + edge_width
        z_start = max(int((spot_z - extent) / z_spacing_px), 0)
        z_stop = min(int((spot_z + extent) / z_spacing_px) + 2, plane_count)
        for z in range(z_start, z_stop):
            for y in range(max(int(spot_y - extent), 0), min(int(spot_y + extent) + 1, height)):
                for x in range(max(int(spot_x - extent), 0), min(int(spot_x + extent) + 1, width)):
                    if labels[z, y, x] == nucleus_indices[spot_index] + 1:
                        dz = max(abs(z * z_spacing_px - spot_z) - z_spacing_px / 3, 0)
                        distance = np.sqrt(dz**2 + (y - spot_y) ** 2 + (x - spot_x) ** 2)
                        weight = min(max(0.5 + (radius - distance) / edge_width, 0), 1)
                        gain = 1 + (spot_gain - 1) * weight
                        if abs(gain - 1) > abs(gains[z, y, x] - 1):
                            gains[z, y, x] = gain
    stain *= gains


def _sample_spots(
    rng: np.random.Generator,
    nuclei: Ellipsoids,
    is_2d: bool,
    mean_count: float,
    relative_size: float,
    gain: float,
    max_offset_radii: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `mean_count` spots per nucleus, as the indices and rows of `_render_spots`."""
    nucleus_count = len(nuclei.radii)
    nucleus_indices = np.arange(nucleus_count).repeat(rng.poisson(mean_count, nucleus_count))
    count = len(nucleus_indices)
    offsets = rng.standard_normal((count, 3)) * [not is_2d, 1, 1]
    distances = max_offset_radii * rng.random(count) ** 0.4
    offsets *= (distances / np.linalg.norm(offsets, axis=1))[:, None]
    from_unit_ball = np.linalg.inv(nuclei.to_unit_ball)[nucleus_indices]
    centres = nuclei.centres[nucleus_indices] + np.einsum("nij,nj->ni", from_unit_ball, offsets)
    radii = relative_size * nuclei.radii[nucleus_indices] * np.exp(0.3 * rng.standard_normal(count))
    gains = gain ** rng.uniform(0.55, 1.1, count)
    return nucleus_indices, np.column_stack([centres, radii, gains])


def _sample_chromosomes(
    rng: np.random.Generator, nuclei: Ellipsoids, is_2d: bool, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample curved rods of five spots each, in the nuclei whose entry in `gains` is not 0."""
    mitotic_indices = np.flatnonzero(gains)
    relative_size = rng.uniform(0.07, 0.16)
    mean_count = rng.uniform(0.1, 0.2) * (1 if is_2d else 2.5) / relative_size**2
    subset_indices, centre_spots = _sample_spots(
        rng, nuclei.select(mitotic_indices), is_2d, mean_count, relative_size, 1, 0.75
    )
    nucleus_indices = mitotic_indices[subset_indices]
    rod_count = len(nucleus_indices)
    centre_spots[:, 4] = gains[nucleus_indices] * rng.uniform(0.6, 1.2, rod_count)
    directions, curvatures = rng.standard_normal((2, rod_count, 3)) * [not is_2d, 1, 1]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    steps = np.linspace(-2, 2, 5)[:, None, None]
    spots = np.stack([centre_spots] * 5)
    spots[..., :3] += centre_spots[:, 3, None] * (steps * directions + 0.15 * steps**2 * curvatures)
    return np.tile(nucleus_indices, len(spots)), np.concatenate(spots)


def render_stain(
    rng: np.random.Generator,
    tissue: Tissue,
    nuclei: Ellipsoids,
    nearest: NearestNuclei,
    stain_parameters: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (z, y, x) stain, which is about 1 in a typical nucleus, and the labels."""
    shape = nearest.indices.shape[1:]
    is_2d = shape[0] == 1
    diameter_voxels = tissue.diameter_px / tissue.voxel_px
    textures = np.zeros((2, *shape), np.float32)
    textures[_FINE_TEXTURE_CHANNEL] = smooth_noise(rng, shape, tissue.grain * diameter_voxels)
    if stain_parameters["threads"].any():
        noise = smooth_noise(rng, shape, tissue.grain * 0.8 * diameter_voxels)
        thread_field = 0.65 - np.abs(noise) if rng.random() < 0.5 else noise
        textures[_THREAD_CHANNEL] = soft_step(thread_field, 0.9)
    cube = 1.8 * rng.standard_normal((_NOISE_CUBE_SIZE,) * 3)
    to_cube = _sample_cube_transforms(rng, nuclei, tissue)
    stain, labels = _shade_voxels(
        nearest, stain_parameters, textures, cube, to_cube, tissue.overlap
    )
    spot_types = [
        (tissue.chromocentres, tissue.chromocentre_size, tissue.chromocentre_gain, 0.92),
        (tissue.nucleoli, rng.uniform(0.15, 0.4), rng.uniform(0.2, 0.7), 0.55),
    ]
    for mean_count, relative_size, gain, max_offset_radii in spot_types:
        if mean_count:
            nucleus_indices, spots = _sample_spots(
                rng, nuclei, is_2d, mean_count, relative_size, gain, max_offset_radii
            )
            _render_spots(stain, labels, nucleus_indices, spots, tissue.voxel_px[0])
    chromosome_gains = stain_parameters["chromosome_gain"]
    if chromosome_gains.any():
        nucleus_indices, spots = _sample_chromosomes(rng, nuclei, is_2d, chromosome_gains)
        _render_spots(stain, labels, nucleus_indices, spots, tissue.voxel_px[0])
    return stain, labels
