"""A labelled image, real or simulated, to which random effects are applied."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ranca_jax.simulate.randomness import Voxels, bernoulli, blur, log_uniform, smooth_noise


@dataclass
class Scene:
    """Three (z, y, x) arrays, which effects modify in place, and the size of their nuclei.

    Attributes:
        image: Intensity, 0 without signal and about 1 in a typical nucleus.
        labels: The nucleus id of each voxel, 0 for background.
        coverage: The fraction of each voxel that lies inside nuclei.
        diameter_px: The diameter of a typical nucleus.
        nucleus_depth_planes: The number of planes that a typical nucleus spans.
    """

    image: Voxels
    labels: np.ndarray
    coverage: Voxels
    diameter_px: float
    nucleus_depth_planes: float

    @property
    def is_2d(self) -> bool:
        return len(self.image) == 1

    def get_sigmas(self, sigma_diameters: float) -> np.ndarray:
        """Convert a sigma in nucleus diameters to (z, y, x) sigmas in voxels."""
        return sigma_diameters * np.array(
            [self.nucleus_depth_planes, self.diameter_px, self.diameter_px]
        )

    def sample_noise(
        self, rng: np.random.Generator, min_sigma_diameters: float, max_sigma_diameters: float
    ) -> Voxels:
        """Sample a smooth field of mean 0 and std 1, with a log-uniform sigma in this range."""
        sigma_diameters = log_uniform(rng, min_sigma_diameters, max_sigma_diameters)
        return smooth_noise(rng, self.image.shape, self.get_sigmas(sigma_diameters))

    def blur(self, volume: Voxels, sigma_diameters: float) -> Voxels:
        """Return `volume` blurred by a Gaussian whose sigma is given in nucleus diameters."""
        return blur(volume.astype(np.float32, copy=False), self.get_sigmas(sigma_diameters))

    def erase_nuclei(self, mask: np.ndarray) -> None:
        """Set `labels` and `coverage` to 0 inside `mask`; `image` is unchanged."""
        self.labels[mask] = 0
        self.coverage[mask] = 0


Effect = Callable[[np.random.Generator, Scene], None]


def apply_random_effects(
    rng: np.random.Generator,
    scene: Scene,
    effects: Iterable[tuple[float, Effect]],
    probability_scale: float,
) -> None:
    """Apply each of `effects` to `scene` with its probability times `probability_scale`."""
    for probability, effect in effects:
        if bernoulli(rng, probability * probability_scale):
            effect(rng, scene)
