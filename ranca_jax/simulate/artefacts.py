"""Effects that add illumination, camera, stitching and export artefacts to a `Scene`, in place."""

import cv2
import numpy as np

from ranca_jax.simulate.randomness import bernoulli, blur, log_uniform, smooth_noise
from ranca_jax.simulate.scene import Effect, Scene

_CAPTIONS = ("100 um", "50 um", "DAPI", "t = 08:30", "20 microns", "A 09", "Hoechst 60x")


def apply_uneven_illumination(rng: np.random.Generator, scene: Scene) -> None:
    """Apply a slowly varying gain and offset."""
    scene.image *= np.exp(np.float32(rng.uniform(0, 0.5)) * scene.sample_noise(rng, 1.5, 8))
    scene.image += np.float32(rng.uniform(0, 0.1)) * scene.sample_noise(rng, 1.5, 8)


def apply_exposure_step(rng: np.random.Generator, scene: Scene) -> None:
    """Amplify all columns after a random one, as at the border of tiles of different exposure."""
    scene.image[..., rng.integers(scene.image.shape[2]) :] *= log_uniform(rng, 2, 70)


def apply_depth_attenuation(rng: np.random.Generator, scene: Scene) -> None:
    """Apply a gain per plane, whose logarithm is a random walk with drift along z."""
    steps = rng.normal(0, 0.04) + rng.normal(0, log_uniform(rng, 0.01, 0.1), len(scene.image))
    scene.image *= np.exp(steps.cumsum() - steps.sum() / 2).astype(np.float32)[:, None, None]


def add_stripes(rng: np.random.Generator, scene: Scene) -> None:
    """Add light-sheet shadows or camera row noise: periodic or random, along x or y."""
    plane_count, height, width = scene.image.shape
    sigma_px = log_uniform(rng, 0.4, max(0.5 * scene.diameter_px, 1))
    length = max(height, width)
    shape = (plane_count if bernoulli(rng, 0.5) else 1, length, 1)
    pattern = smooth_noise(rng, shape, (rng.uniform(0, scene.nucleus_depth_planes), sigma_px, 0))
    if bernoulli(rng, 0.35):
        pattern = 1.4 * np.sin(np.arange(length, dtype=np.float32) / sigma_px)[None, :, None]
    pattern = pattern[:, :height] if bernoulli(rng, 0.5) else pattern[:, :width].swapaxes(1, 2)
    amplitude = np.float32(rng.uniform(0.04, 0.33))
    if bernoulli(rng, 0.7):
        baseline = np.float32(rng.uniform(0, 1.3))
        scene.image[:] = (scene.image + baseline) * np.exp(amplitude * pattern) - baseline
    else:
        scene.image += amplitude * pattern


def add_scratches(rng: np.random.Generator, scene: Scene) -> None:
    """Add up to three thin straight lines, which imitate scratches and hairs."""
    _, height, width = scene.image.shape
    lines = np.zeros_like(scene.image)
    for _ in range(rng.integers(1, 4)):
        start, stop = (rng.uniform(-0.3, 1.3, (2, 2)) * (width, height)).astype(int).tolist()
        plane = lines[rng.integers(len(lines))]
        cv2.line(plane, start, stop, (log_uniform(rng, 0.3, 4),), int(rng.integers(1, 3)))
    scene.image += blur(lines, (0, 0.7, 0.7))


def blur_image(rng: np.random.Generator, scene: Scene) -> None:
    """Blur the image slightly, as imperfect focus does."""
    scene.image[:] = scene.blur(scene.image, rng.uniform(0.02, 0.08))


def add_haze(rng: np.random.Generator, scene: Scene) -> None:
    """Add a strongly blurred copy of the image, which imitates scattered light."""
    gain = np.float32(rng.uniform(0.2, 1.2))
    scene.image += gain * scene.blur(scene.image, rng.uniform(0.25, 0.8))


def sharpen_image(rng: np.random.Generator, scene: Scene) -> None:
    """Apply an unsharp mask, which imitates deconvolution and optical sectioning."""
    blurred = scene.blur(scene.image, rng.uniform(0.1, 0.4))
    scene.image += np.float32(rng.uniform(0.3, 1.2)) * (scene.image - blurred)


def add_noise(rng: np.random.Generator, scene: Scene) -> None:
    """Add shot and read noise, sometimes spatially correlated as by interpolation or denoising."""
    noise = rng.standard_normal(scene.image.shape, np.float32)
    # Large nuclei stay visible in noise that would hide small ones, or the seams in dense tissue.
    max_std = np.clip(scene.diameter_px / (45 if scene.is_2d else 35), 0.1, 0.45)
    if bernoulli(rng, 0.35):
        sigma_px = log_uniform(rng, 0.5, 2.5)
        noise = smooth_noise(rng, noise.shape, (rng.uniform(0, 0.7), sigma_px, sigma_px))
        max_std /= 1 + 1.5 * sigma_px
    std = max_std * log_uniform(rng, 0.03, 1) * (1 - 0.6 * float(scene.coverage.mean()))
    read_variance = np.float32(log_uniform(rng, 0.05, 1))
    scene.image += np.float32(std) * noise * np.sqrt(read_variance + np.abs(scene.image))


def add_hot_pixels(rng: np.random.Generator, scene: Scene) -> None:
    """Brighten random pixels, either in all planes or in one random plane each."""
    count = int(scene.image[0].size * log_uniform(rng, 1e-4, 3e-3)) + 1
    y, x = (rng.integers(0, length, count) for length in scene.image.shape[1:])
    z = slice(None) if bernoulli(rng, 0.5) else rng.integers(0, len(scene.image), count)
    scene.image[z, y, x] += rng.uniform(0, log_uniform(rng, 0.5, 12), count)


def apply_gamma(rng: np.random.Generator, scene: Scene) -> None:
    """Raise intensities to a random power, preserving their sign."""
    gamma = np.float32(log_uniform(rng, 0.6, 1.5))
    scene.image[:] = np.sign(scene.image) * np.abs(scene.image) ** gamma


def clip_highlights(rng: np.random.Generator, scene: Scene) -> None:
    """Saturate the image at a high quantile of its intensities."""
    max_intensity = np.quantile(scene.image[:, ::3, ::3], rng.uniform(0.9, 0.995))
    np.minimum(scene.image, max_intensity, out=scene.image)


def clip_background(rng: np.random.Generator, scene: Scene) -> None:
    """Clip the image from below at a quantile of its background intensities."""
    background = scene.image[:, ::3, ::3][scene.coverage[:, ::3, ::3] == 0]
    if len(background):
        min_intensity = min(np.quantile(background, rng.uniform(0.2, 0.8)), 0.4)
        np.maximum(scene.image, min_intensity, out=scene.image)


def quantize_intensity(rng: np.random.Generator, scene: Scene) -> None:
    """Round to between 8 and 40 grey levels per unit of intensity."""
    level_count = np.float32(log_uniform(rng, 8, 40))
    scene.image[:] = np.round(scene.image * level_count) / level_count


def add_scale_bar(rng: np.random.Generator, scene: Scene) -> None:
    """Draw a scale bar and its caption into every plane."""
    _, height, width = scene.image.shape
    alpha = np.zeros((height, width), np.uint8)
    x = int(rng.integers(width)) - 20
    y = int(rng.integers(height))
    scale = log_uniform(rng, 0.3, 1.2)
    bottom_right = (x + int(100 * scale), y + int(rng.uniform(2, 10) * scale))
    cv2.rectangle(alpha, (x, y), bottom_right, (255,), -1)
    font = int(rng.integers(5))
    thickness_px = int(rng.integers(1, int(2 + 2 * scale)))
    origin = (x, y - int(rng.uniform(6, 30) * scale))
    caption = str(rng.choice(_CAPTIONS))
    cv2.putText(alpha, caption, origin, font, scale, (255,), thickness_px, cv2.LINE_AA)
    bar_intensity = float(scene.image.max()) * rng.uniform(1, 2.5)
    scene.image += (bar_intensity - scene.image) * (alpha / np.float32(255))


def apply_zero_mask(rng: np.random.Generator, scene: Scene) -> None:
    """Zero the area around the specimen, or missing tiles, leaving a camera offset elsewhere."""
    scene.image += np.float32(log_uniform(rng, 0.03, 10)) - scene.image.min()
    is_masked = np.zeros(scene.image.shape, bool)
    if scene.coverage.any() and bernoulli(rng, 0.4):
        proximity = scene.blur(scene.coverage, rng.uniform(0.4, 1))
        proximity *= np.exp(0.4 * scene.sample_noise(rng, 0.1, 0.6))
        is_masked = (proximity < rng.uniform(0.01, 0.08)) & (scene.coverage == 0)
    else:
        for axis in rng.choice([1, 2], rng.integers(1, 4)):
            view = np.moveaxis(is_masked, axis, 0)[:: rng.choice([-1, 1])]
            view[: rng.integers(len(view) // 2 + 1)] = True
    scene.image[is_masked] = 0
    scene.erase_nuclei(is_masked)


# (probability, effect) pairs for `apply_random_effects`.
FOCUS_EFFECTS: tuple[tuple[float, Effect], ...] = ((0.2, blur_image), (0.2, add_haze))
ILLUMINATION_EFFECTS: tuple[tuple[float, Effect], ...] = (
    (0.12, sharpen_image),
    (0.35, apply_uneven_illumination),
    (0.07, apply_exposure_step),
    (0.4, apply_depth_attenuation),
    (0.17, add_stripes),
    (0.02, add_scratches),
)
DIGITIZATION_EFFECTS: tuple[tuple[float, Effect], ...] = (
    (0.05, add_hot_pixels),
    (0.25, apply_gamma),
    (0.1, clip_highlights),
    (0.1, clip_background),
    (0.06, quantize_intensity),
    (0.025, add_scale_bar),
    (0.08, apply_zero_mask),
)
