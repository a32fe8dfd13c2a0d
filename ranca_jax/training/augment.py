"""Data augmentation: crowding, staining, background, illumination, noise and digitization."""

import cv2
import numpy as np

from ranca_jax.simulate import artefacts
from ranca_jax.simulate.background import BACKGROUND_EFFECTS
from ranca_jax.simulate.randomness import bernoulli, log_uniform
from ranca_jax.simulate.scene import Scene, apply_random_effects
from ranca_jax.training.scenes import paste_touching_nuclei, randomize_nucleus_gains

_MIN_DOWNSAMPLED_DIAMETER_PX = 3.2
_UNAUGMENTED_PROBABILITY = 0.25  # for a real image
_LOW_RESOLUTION_PROBABILITY = 0.15
# In a volume, nuclei below this diameter have usually been upsampled for the networks, so they get
# low-resolution noise more often.
_SMALL_DIAMETER_PX = 9.5
_SMALL_LOW_RESOLUTION_PROBABILITY = 0.5


def _add_low_resolution_noise(rng: np.random.Generator, scene: Scene, factor: float) -> None:
    """Downsample by `factor`, add noise, and upsample, as inference upsamples small nuclei."""
    height, width = scene.image.shape[1:]
    size = (max(round(width / factor), 1), max(round(height / factor), 1))
    image = np.stack(
        [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in scene.image]
    )
    downsampled = Scene(
        image, scene.labels, scene.coverage, scene.diameter_px / factor, scene.nucleus_depth_planes
    )
    artefacts.add_noise(rng, downsampled)
    scene.image[:] = [cv2.resize(plane, (width, height)) for plane in downsampled.image]


def add_random_crowding(rng: np.random.Generator, scene: Scene) -> None:
    """Paste copies of a 2D scene's nuclei into it 0 to 3 times. A 3D scene is not changed."""
    for _ in range(rng.choice(4, p=[0.6, 0.2, 0.1, 0.1]) if scene.is_2d else 0):
        paste_touching_nuclei(rng, scene)


def add_random_artefacts(rng: np.random.Generator, scene: Scene, is_real: bool) -> None:
    """Degrade `scene` in place. A real image is degraded less, since it already has artefacts."""
    if is_real and bernoulli(rng, _UNAUGMENTED_PROBABILITY):
        return
    probability_scale = 0.55 if is_real else float(rng.choice([0.45, 1.1]))
    specimen_effects = (
        [(0.2 * scene.is_2d, randomize_nucleus_gains), *artefacts.FOCUS_EFFECTS]
        if is_real
        else [(0.04, randomize_nucleus_gains)]
    )
    apply_random_effects(rng, scene, specimen_effects, 1)
    apply_random_effects(
        rng, scene, (*BACKGROUND_EFFECTS, *artefacts.ILLUMINATION_EFFECTS), probability_scale
    )
    max_factor = min(scene.diameter_px / _MIN_DOWNSAMPLED_DIAMETER_PX, 2.6)
    is_small = scene.diameter_px < _SMALL_DIAMETER_PX and not scene.is_2d
    probability = _SMALL_LOW_RESOLUTION_PROBABILITY if is_small else _LOW_RESOLUTION_PROBABILITY
    if max_factor > 1.2 and bernoulli(rng, probability / (1 + is_real)):
        _add_low_resolution_noise(rng, scene, log_uniform(rng, 1.2, max_factor))
    elif bernoulli(rng, 0.5 if is_real else 0.97):
        artefacts.add_noise(rng, scene)
    apply_random_effects(rng, scene, artefacts.DIGITIZATION_EFFECTS, probability_scale)
