"""Training patches for the size network.

Nuclei of any diameter appear, but only those near `REFERENCE_DIAMETER_PX` are foreground.
"""

import numpy as np

from ranca_jax.calibration.diameter import REFERENCE_DIAMETER_PX, WINDOW_PX, stretch_contrast
from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS, SIZE
from ranca_jax.simulate.randomness import bernoulli, log_uniform
from ranca_jax.simulate.scene import Scene
from ranca_jax.training import augment, scenes
from ranca_jax.training.patches import PrecomputedPatch
from ranca_jax.training.samples import Sample
from ranca_jax.training.targets import (
    CLASS_WEIGHT,
    TARGET_CHANNEL_COUNT,
    VECTOR_WEIGHT,
    LabelGeometry,
)

# The foreground band extends this far on each side of REFERENCE_DIAMETER_PX. The target falls to 0
# over the band's outer _FADE_OCTAVES.
_BAND_OCTAVES = 1.25
_FADE_OCTAVES = 0.4
_MAX_BAND_DIAMETER_PX = REFERENCE_DIAMETER_PX * 2**_BAND_OCTAVES
_AMBIGUOUS_CHROMATIN_PROBABILITIES = (0.15, 0.55)  # up to _MAX_BAND_DIAMETER_PX, and above it
_INVERSION_PROBABILITY = 0.06
_COLONY_PROBABILITY = 0.2  # for scenes whose nuclei cover more than _MIN_COLONY_COVERAGE
_MIN_COLONY_COVERAGE = 0.15
_COLONY_RADIUS_RANGE = (2, 7)  # in nucleus diameters
_MIN_SIMULATED_DIAMETER_PX = 1.6
_MAX_ZOOM = 3


def _create_scene(rng: np.random.Generator, sample: Sample | None, is_3d: bool) -> Scene:
    """Return a 2D scene at a random scale, from `sample` or else simulated."""
    diameter_range_px = (2.8, _MAX_BAND_DIAMETER_PX) if bernoulli(rng, 0.4) else (1, 220)
    diameter_px = log_uniform(rng, *diameter_range_px)
    if sample:
        min_zoom = 8 / min(sample.image.shape[1:])
        zoom = float(np.clip(diameter_px / sample.typical_diameter_px, min_zoom, _MAX_ZOOM))
        scene = scenes.crop_random_scene(
            rng, sample, zoom, sample.nucleus_depth_planes, (1, WINDOW_PX)
        )
        return scenes.normalize_contrast(scene, sample)
    # A small image fills only part of the window, as every image does at some pyramid level.
    is_small = diameter_px < _MAX_BAND_DIAMETER_PX and bernoulli(rng, 0.15)
    side_px = int(rng.integers(10, WINDOW_PX)) if is_small else WINDOW_PX
    probability = _AMBIGUOUS_CHROMATIN_PROBABILITIES[diameter_px > _MAX_BAND_DIAMETER_PX]
    if bernoulli(rng, probability) and diameter_px > 4:
        return scenes.simulate_scene(
            rng, diameter_px, None, (1, side_px), has_ambiguous_chromatin=True
        )
    if not is_3d or not 4 < diameter_px < 40:
        diameter_px = max(diameter_px, _MIN_SIMULATED_DIAMETER_PX)
        return scenes.simulate_scene(rng, diameter_px, None, (1, side_px))
    volume = scenes.simulate_scene(rng, diameter_px, 3.5, (5, side_px))
    return Scene(volume.image[2:3], volume.labels[2:3], volume.coverage[2:3], volume.diameter_px, 1)


def _restrict_to_colonies(rng: np.random.Generator, scene: Scene) -> None:
    """Erase the scene outside a grid of discs, which imitate spheroids or tissue array cores."""
    radius_px = scene.diameter_px * log_uniform(rng, *_COLONY_RADIUS_RANGE)
    period_px = radius_px * rng.uniform(2.3, 4)
    y, x = (
        (np.arange(length) / period_px + offset) % 1 * period_px - period_px / 2
        for length, offset in zip(scene.image.shape[1:], rng.random(2), strict=True)
    )
    edge_distance = 1 - np.hypot(y[:, None], x * log_uniform(rng, 0.8, 1.25))[None] / radius_px
    edge_noise = rng.uniform(0, 0.15) * scene.sample_noise(rng, 0.7, 2)
    mask = (edge_distance + edge_noise > 0).astype(np.float32)
    labels = scene.labels.clip(0)
    if bernoulli(rng, 0.7):  # Keep or erase each nucleus entirely.
        fractions = np.bincount(labels.ravel(), mask.ravel()) / np.bincount(labels.ravel()).clip(1)
        mask = np.where(labels > 0, fractions[labels] > 0.5, mask).astype(np.float32)
    background = log_uniform(rng, 0.05, 1) * bernoulli(rng, 0.5)
    scene.image[:] = (scene.image + background) * scene.blur(mask, rng.uniform(0.02, 0.1))
    scene.erase_nuclei(mask == 0)


def build_size_patch(
    rng: np.random.Generator, sample: Sample | None, is_3d: bool
) -> PrecomputedPatch:
    """Return one 2D patch at a random scale, with its targets.

    Args:
        rng: The source of randomness.
        sample: The image to crop, or None to simulate one.
        is_3d: Whether a simulated patch may be a plane of a simulated volume.
    """
    scene = _create_scene(rng, sample, is_3d)
    # With smaller nuclei, a colony would look just like one nucleus.
    scene_octaves = np.log2(scene.diameter_px / REFERENCE_DIAMETER_PX)
    if (
        abs(scene_octaves) < _BAND_OCTAVES - _FADE_OCTAVES
        and scene.coverage.mean() > _MIN_COLONY_COVERAGE
        and bernoulli(rng, _COLONY_PROBABILITY)
    ):
        _restrict_to_colonies(rng, scene)
    augment.add_random_artefacts(rng, scene, is_real=sample is not None)
    # A plane cuts most nuclei off centre, so the target is the scene's diameter, except for nuclei
    # that are much larger.
    diameters_px = LabelGeometry.from_labels(scene.labels).diameters_px[scene.labels.clip(0)]
    is_outlier = (diameters_px > 2 * scene.diameter_px) & (scene.diameter_px > 2)
    octaves = np.log2(np.where(is_outlier, diameters_px, scene.diameter_px) / REFERENCE_DIAMETER_PX)
    is_inverted = bernoulli(rng, _INVERSION_PROBABILITY)
    band_weight = np.clip((_BAND_OCTAVES - abs(octaves)) / _FADE_OCTAVES, 0, 1)
    foreground = scene.coverage * band_weight * (not is_inverted)
    targets = np.zeros((1, TARGET_CHANNEL_COUNT, *scene.image.shape[1:]), np.float32)
    targets[:, FOREGROUND] = foreground
    targets[:, NUCLEUS] = foreground
    targets[:, SIZE] = octaves
    targets[:, CLASS_WEIGHT] = scene.labels >= 0
    targets[:, VECTOR_WEIGHT] = 4 * scene.coverage * (foreground > 0)
    image = scene.image[0, :WINDOW_PX, :WINDOW_PX]
    return PrecomputedPatch(stretch_contrast(-image if is_inverted else image)[None], targets)
