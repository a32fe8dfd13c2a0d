"""Effects that add non-nuclear fluorescence to a `Scene`, in place."""

import cv2
import numpy as np

from ranca_jax.simulate.randomness import (
    Voxels,
    bernoulli,
    blur,
    log_uniform,
    smooth_noise,
    soft_step,
)
from ranca_jax.simulate.scene import Effect, Scene


def _add_around_nuclei(rng: np.random.Generator, scene: Scene, intensity: Voxels) -> None:
    """Add `intensity`, attenuated inside nuclei by so little that they remain brighter."""
    attenuation = rng.uniform(0, min(1, 0.4 / (float(intensity.mean()) + 1e-6)))
    scene.image += intensity * (1 - np.float32(attenuation) * scene.blur(scene.coverage, 0.05))


def _sample_boundary_distance(rng: np.random.Generator, scene: Scene) -> Voxels:
    """Return the signed distance to a random tissue boundary, in diameters, positive inside."""
    field = scene.sample_noise(rng, 2, 8) + np.float32(rng.uniform(-0.5, 1))
    if bernoulli(rng, 0.5):  # the same boundary in every plane
        field = np.broadcast_to(field[:1], field.shape)
    if min(field.shape[1:]) < 2:
        return field
    slope = np.hypot(*np.gradient(field, axis=(1, 2)))
    return field / (slope + np.float32(0.3) * slope.mean() + 1e-9) / np.float32(scene.diameter_px)


def _clear_outside_tissue(scene: Scene, distance: Voxels, edge_width: float) -> None:
    """Remove the signal and the labels where the signed `distance` is negative."""
    scene.image *= soft_step(distance, edge_width)
    scene.erase_nuclei(distance < 0)


def add_autofluorescence(rng: np.random.Generator, scene: Scene) -> None:
    """Add a textured background, which may have dark holes and a tissue boundary."""
    level = log_uniform(rng, 0.08, 1.3)
    texture = scene.sample_noise(rng, 0.05, 0.3)
    texture += np.float32(rng.random()) * scene.sample_noise(rng, 0.25, 1.2)
    log_std = np.float32(min(log_uniform(rng, 0.04, 0.4), 0.11 / level))
    intensity = level * np.exp(log_std * texture)
    if bernoulli(rng, 0.4):
        hole_field = scene.sample_noise(rng, 0.15, 0.7) - rng.uniform(0.2, 1.6)
        holes = soft_step(hole_field, rng.uniform(0.2, 1))
        intensity *= 1 - np.float32(rng.uniform(0.3, 1) * min(1, 0.7 / level)) * holes
    if bernoulli(rng, 0.4):
        distance = _sample_boundary_distance(rng, scene)
        intensity *= soft_step(distance, log_uniform(rng, 0.1, 0.8))
        if bernoulli(rng, 0.6):
            _clear_outside_tissue(scene, distance, log_uniform(rng, 0.05, 0.3))
    _add_around_nuclei(rng, scene, intensity)


def add_background_texture(rng: np.random.Generator, scene: Scene) -> None:
    """Add faint blobs of a random scale, which normalization makes as bright as nuclei."""
    texture = scene.sample_noise(rng, 0.05, 0.5)
    skew = np.float32(log_uniform(rng, 0.02, 0.3))
    scene.image += np.float32(log_uniform(rng, 0.02, 0.12)) * np.expm1(skew * texture) / skew


def _add_cell_bodies(
    rng: np.random.Generator, scene: Scene, seeds: Voxels, edge_width: float, level: float
) -> None:
    """Add cytoplasm of intensity `level` around the non-zero voxels of `seeds`."""
    proximity = scene.blur(seeds, rng.uniform(0.25, 0.7))
    proximity *= np.exp(np.float32(0.7 * rng.random() ** 2) * scene.sample_noise(rng, 0.3, 0.9))
    body_mask = soft_step(proximity / np.float32(rng.uniform(0.02, 0.14)) - 1, edge_width)
    texture = np.exp(np.float32(rng.uniform(0.03, 0.25)) * scene.sample_noise(rng, 0.04, 0.3))
    _add_around_nuclei(rng, scene, np.float32(level) * body_mask * texture)


def add_cytoplasm(rng: np.random.Generator, scene: Scene) -> None:
    """Add a cell body around each nucleus, and sometimes bodies whose nuclei are out of plane."""
    seeds = scene.coverage
    min_edge_width = 0.3
    if bernoulli(rng, 0.3):
        seeds = np.maximum(seeds, seeds[:, ::-1, ::-1])
        # With a sharp edge, a body without a nucleus is indistinguishable from a dim nucleus.
        min_edge_width = 2
    edge_width = log_uniform(rng, min_edge_width, 3)
    _add_cell_bodies(rng, scene, seeds, edge_width, level=log_uniform(rng, 0.08, 0.45))


def add_distinct_cytoplasm(rng: np.random.Generator, scene: Scene) -> None:
    """Add cytoplasm so bright and sharp that a whole cell can be mistaken for a nucleus."""
    edge_width = log_uniform(rng, 0.15, 1)
    _add_cell_bodies(rng, scene, scene.coverage, edge_width, level=rng.uniform(0.15, 0.6))


def add_fibres(rng: np.random.Generator, scene: Scene) -> None:
    """Add thin lines to a 2D image, or sheets such as cell walls to a volume."""
    sigmas = scene.get_sigmas(log_uniform(rng, 0.6, 2.5))
    thickness = log_uniform(rng, 0.03, 0.1) * scene.diameter_px / sigmas[1]
    sigmas[rng.integers(1, 3)] *= rng.choice([1, 3, 8])
    field = smooth_noise(rng, scene.image.shape, sigmas)
    fibres = np.exp(-np.minimum((field / np.float32(thickness)) ** 2, 20))
    visibility = soft_step(scene.sample_noise(rng, 1, 4) + rng.uniform(-1, 1), 2)
    fibres *= visibility * (1 - scene.coverage)
    scene.image += np.float32(log_uniform(rng, 0.15, 2.5)) * scene.blur(fibres, 0.03)


def add_vessels(rng: np.random.Generator, scene: Scene) -> None:
    """Add long tubes, filled or hollow, up to one nucleus diameter wide."""
    plane_count, height, width = scene.image.shape
    tubes = np.zeros(scene.image.shape, np.float32)
    thickness_px = max(round(scene.diameter_px * rng.uniform(0.3, 1)), 1)
    radius_planes = max(scene.nucleus_depth_planes * 0.4, 1)
    for _ in range(rng.integers(1, 4)):
        angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.15, 40).cumsum()
        path = (np.stack([np.cos(angles), np.sin(angles)], 1) * (height + width) / 30).cumsum(0)
        path = (path - path[20] + rng.random(2) * (width, height)).astype(np.int32)
        centre_z = rng.uniform(0, plane_count)
        is_hollow = bernoulli(rng, 0.3)
        for z in np.flatnonzero(np.abs(np.arange(plane_count) - centre_z) <= radius_planes):
            cv2.polylines(tubes[z], [path], False, (1,), thickness_px)
            if is_hollow and thickness_px > 4:
                cv2.polylines(tubes[z], [path], False, (0,), thickness_px * 2 // 3)
    intensity = scene.blur(tubes * (1 - scene.coverage), rng.uniform(0.04, 0.14))
    gain = log_uniform(rng, 0.15, 1)
    scene.image += gain * intensity * np.exp(0.12 * scene.sample_noise(rng, 0.2, 1))


def add_debris(rng: np.random.Generator, scene: Scene) -> None:
    """Add particles of up to a quarter of a diameter, or slightly more if brighter than nuclei."""
    depth_planes = 1 if scene.is_2d else scene.nucleus_depth_planes
    nucleus_count = scene.coverage.sum() / scene.diameter_px**2 / depth_planes
    # Without a larger nucleus for scale, a particle is indistinguishable from a small nucleus.
    if scene.diameter_px < 11 or nucleus_count < 1:
        return
    particles = np.zeros(scene.image.shape, np.float32)
    gain = log_uniform(rng, 0.4, 8)
    typical_radius_px = rng.uniform(0.04, 0.15 if gain > 1.3 else 0.11) * scene.diameter_px
    for _ in range(rng.poisson(nucleus_count * log_uniform(rng, 0.15, 4)) + 1):
        z, y, x = (int(rng.integers(length)) for length in particles.shape)
        radius_px = round(typical_radius_px * rng.uniform(0.5, 1.1))
        cv2.circle(particles[z], (x, y), radius_px, (gain * rng.uniform(0.4, 1),), -1)
    sigma_px = rng.uniform(0.5, 0.9)
    scene.image += blur(particles * (1 - scene.coverage), (0.5, sigma_px, sigma_px))


def add_surface_stain(rng: np.random.Generator, scene: Scene) -> None:
    """Add the bright surface of cleared tissue, which binds far more stain than nuclei do."""
    distance = _sample_boundary_distance(rng, scene)
    width_diameters = log_uniform(rng, 0.15, 0.9)
    if bernoulli(rng, 0.5):
        _clear_outside_tissue(scene, distance, 0.3)
    intensity = np.exp(-np.minimum((distance / np.float32(width_diameters)) ** 2, 20))
    intensity *= np.exp(np.float32(rng.uniform(0, 0.25)) * scene.sample_noise(rng, 0.5, 3))
    scene.image += np.float32(log_uniform(rng, 0.7, 10)) * intensity


# (probability, effect) pairs for `apply_random_effects`.
BACKGROUND_EFFECTS: tuple[tuple[float, Effect], ...] = (
    (0.45, add_autofluorescence),
    (0.2, add_cytoplasm),
    (0.12, add_fibres),
    (0.06, add_vessels),
    (0.18, add_debris),
    (0.13, add_surface_stain),
)
