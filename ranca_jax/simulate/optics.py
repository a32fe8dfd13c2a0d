"""The microscope model: blur, out-of-focus light, haze and camera noise."""

import numpy as np
from jaxtyping import UInt16
from scipy import ndimage

from ranca_jax.simulate.randomness import Voxels, blur, smooth_noise, soft_step
from ranca_jax.simulate.tissue import Tissue

# The signal at which shot noise equals the camera's read noise.
_READ_NOISE_EQUIVALENT_COUNTS = 400


def _add_defocus(rng: np.random.Generator, intensity: Voxels, tissue: Tissue) -> Voxels:
    """Return `intensity` plus the out-of-focus light from above and below each plane."""
    diameter_voxels = tissue.diameter_px / tissue.voxel_px
    if len(intensity) > 1:
        sigmas = diameter_voxels * rng.uniform([0.4, 0.15], [1.2, 0.3])[[0, 1, 1]]
        return intensity + tissue.defocus * blur(intensity, sigmas)
    # A 2D image has no other planes, so a shifted copy of it provides the out-of-focus nuclei.
    blurred = blur(intensity, diameter_voxels * rng.uniform(0.03, 0.1))
    blur_weight = soft_step(smooth_noise(rng, intensity.shape, 0.5 * diameter_voxels) - 0.5, 1)
    angle = rng.uniform(0, 2 * np.pi)
    shift = (0, *(0.6 * tissue.diameter_px * np.array([np.sin(angle), np.cos(angle)])).round())
    defocused = blur(intensity, diameter_voxels * rng.uniform(0.14, 0.3))
    defocused = ndimage.shift(defocused, shift, order=0, mode="reflect")
    return intensity + blur_weight * (blurred - intensity) + tissue.defocus * defocused


def apply_optics(rng: np.random.Generator, stain: Voxels, tissue: Tissue) -> Voxels:
    """Return the noise-free intensity at the camera: `stain` with blur, defocus and haze."""
    stain = np.asarray(stain, np.float32)
    intensity = blur(stain, (tissue.blur_planes, tissue.blur_px, tissue.blur_px))
    if tissue.defocus:
        intensity = _add_defocus(rng, intensity, tissue)
    haze = blur(stain, tissue.diameter_px / 2 / tissue.voxel_px)
    return intensity + np.float32(tissue.haze) * haze


def acquire_image(
    rng: np.random.Generator, stain: Voxels, tissue: Tissue
) -> UInt16[np.ndarray, "z y x"]:
    """Simulate imaging `stain`: apply the optics, then the camera's offset and noise.

    Args:
        rng: The random generator.
        stain: The (z, y, x) fluorescence, in camera counts.
        tissue: Provides the microscope's parameters.

    Returns:
        A 16-bit image with the shape of `stain`.
    """
    intensity = apply_optics(rng, stain, tissue)
    noise_std = tissue.noise * np.sqrt(1 + np.maximum(intensity, 0) / _READ_NOISE_EQUIVALENT_COUNTS)
    counts = tissue.offset + intensity + noise_std * rng.standard_normal(stain.shape, np.float32)
    return counts.round().clip(0, np.iinfo(np.uint16).max).astype(np.uint16)
