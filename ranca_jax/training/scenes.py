"""Random scenes at a chosen scale, cropped from labelled images or simulated."""

from dataclasses import replace

import cv2
import numpy as np

from ranca_jax.inference.intensity import compute_quantile
from ranca_jax.inference.resample import bin_planes, resize_labels, resize_plane
from ranca_jax.simulate.background import add_background_texture, add_distinct_cytoplasm
from ranca_jax.simulate.domain_randomization import sample_ambiguous_chromatin, sample_tissue
from ranca_jax.simulate.optics import apply_optics
from ranca_jax.simulate.randomness import bernoulli, log_uniform
from ranca_jax.simulate.scene import Scene
from ranca_jax.simulate.specimen import render_tissue
from ranca_jax.training.samples import Sample

_MIN_RENDERED_DIAMETER_PX = 7.5  # Smaller nuclei are rendered at this size and downsampled.
_MIN_RENDERED_DEPTH_PLANES = 3.5  # Thinner nuclei are often rendered twice as deep and subsampled.
_BACKGROUND_TEXTURE_PROBABILITY = 0.1  # Such a scene has few nuclei or none.
_CYTOPLASM_PROBABILITY = 0.04


def resample_scene(scene: Scene, zoom_y: float, zoom_x: float, binning: int = 1) -> Scene:
    """Return `scene` scaled by `zoom_y` and `zoom_x`, with every `binning` planes averaged."""

    def resample_volume(volume: np.ndarray) -> np.ndarray:
        planes = [resize_plane(plane.astype(np.float32), zoom_y, zoom_x) for plane in volume]
        return bin_planes(np.stack(planes), binning)

    image = resample_volume(scene.image)
    labels = resize_labels(scene.labels, image.shape, (1 / binning, zoom_y, zoom_x))
    return Scene(
        image,
        labels.astype(np.int32),
        resample_volume(scene.coverage),
        scene.diameter_px * (zoom_y * zoom_x) ** 0.5,
        scene.nucleus_depth_planes / binning,
    )


def extract_scene(sample: Sample, box: tuple[slice, ...] = (slice(None),)) -> Scene:
    """Return `box` of `sample` as a scene, without copying; by default the full image."""
    labels = sample.labels[box]
    return Scene(
        sample.image[box],
        labels,
        labels > 0,
        sample.typical_diameter_px,
        sample.nucleus_depth_planes,
    )


def crop_random_scene(
    rng: np.random.Generator,
    sample: Sample,
    zoom: float,
    nucleus_depth_planes: float,
    shape: tuple[int, int],
) -> Scene:
    """Return a random crop of `sample`, rescaled and sometimes slightly stretched.

    Args:
        rng: The source of randomness.
        sample: The image to crop.
        zoom: The scale factor in y and x.
        nucleus_depth_planes: The approximate depth of a nucleus in the result.
        shape: The approximate (plane count, side in pixels) of the result.
    """
    stretch = log_uniform(rng, 0.8, 1.25) if zoom != 1 and bernoulli(rng, 0.5) else 1
    zoom_y = zoom * stretch
    zoom_x = zoom / stretch
    depth_ratio = sample.nucleus_depth_planes / nucleus_depth_planes
    z_step = max(round(depth_ratio), 1) if sample.is_3d else 1
    plane_count, side_px = shape
    crop_shape = (
        plane_count * z_step,
        max(round(side_px / zoom_y), 1),
        max(round(side_px / zoom_x), 1),
    )
    origin = rng.integers(np.maximum(np.subtract(sample.image.shape, crop_shape), 0) + 1)
    scene = extract_scene(sample, tuple(map(slice, origin, origin + crop_shape, strict=True)))
    if not bernoulli(rng, 0.4):
        return resample_scene(scene, zoom_y, zoom_x, binning=z_step)
    # Skip planes instead of binning them, as an acquisition with a larger z step does.
    subsampled = Scene(
        scene.image[::z_step],
        scene.labels[::z_step],
        scene.coverage[::z_step],
        scene.diameter_px,
        scene.nucleus_depth_planes / z_step,
    )
    return resample_scene(subsampled, zoom_y, zoom_x)


def normalize_contrast(scene: Scene, sample: Sample) -> Scene:
    """Return `scene` scaled so that the background of `sample` is 0 and its nuclei are about 1."""
    background, contrast = sample.background_and_contrast
    return replace(scene, image=(scene.image - np.float32(background)) / np.float32(contrast))


def simulate_scene(
    rng: np.random.Generator,
    diameter_px: float,
    nucleus_depth_planes: float | None,
    shape: tuple[int, int],
    has_ambiguous_chromatin: bool = False,
) -> Scene:
    """Return random tissue as seen through the optics, without noise.

    Args:
        rng: The source of randomness.
        diameter_px: The typical nucleus diameter.
        nucleus_depth_planes: The typical nucleus depth, or None for a 2D scene.
        shape: The approximate (plane count, side in pixels) of the result.
        has_ambiguous_chromatin: Whether the chromatin could be mistaken for smaller nuclei.
    """
    zoom = min(diameter_px / _MIN_RENDERED_DIAMETER_PX, 1)
    is_thin = nucleus_depth_planes and nucleus_depth_planes < _MIN_RENDERED_DEPTH_PLANES
    z_step = 2 if is_thin and bernoulli(rng, 0.6) else 1
    tissue = sample_tissue(
        rng, diameter_px / zoom, nucleus_depth_planes and nucleus_depth_planes * z_step
    )
    background_effect = None
    if has_ambiguous_chromatin:
        tissue = sample_ambiguous_chromatin(rng, tissue)
    elif bernoulli(rng, _BACKGROUND_TEXTURE_PROBABILITY):
        tissue = replace(tissue, fill=float(rng.choice([0, 0.01, 0.04])), layer_width=0)
        background_effect = add_background_texture
    elif bernoulli(rng, _CYTOPLASM_PROBABILITY):
        spacing = rng.uniform(1, 2.6)
        fill = log_uniform(rng, 0.03, 0.14) / (3 if nucleus_depth_planes else 1)
        tissue = replace(tissue, layer_width=0, spacing=spacing, defocus=0, haze=0, fill=fill)
        background_effect = add_distinct_cytoplasm
    plane_count = shape[0] * z_step if nucleus_depth_planes else 1
    side_px = round(shape[1] / zoom)
    stain, labels = render_tissue(rng, (plane_count, side_px, side_px), tissue)
    image = apply_optics(rng, stain, tissue)[::z_step]
    labels = labels[::z_step]
    if labels.any():
        background = compute_quantile(image[:, ::3, ::3].ravel(), 0.05)
        image /= np.float32(max(compute_quantile(image[labels > 0][::5], 0.5) - background, 0.2))
    scene = Scene(image, labels, labels > 0, tissue.diameter_px, tissue.planes / z_step)
    if background_effect:
        background_effect(rng, scene)
    return resample_scene(scene, zoom, zoom)


def paste_touching_nuclei(rng: np.random.Generator, scene: Scene) -> None:
    """Paste flipped and shifted copies of a 2D scene's nuclei so that they touch the originals."""
    image = scene.image[0]
    labels = scene.labels[0]
    coverage = scene.coverage[0]
    if labels.max() < 1 or labels.min() < 0 or labels.all():
        return
    flip_axis = int(rng.integers(2))
    shift = rng.integers(-30, 31, 2)
    if bernoulli(rng, 0.3):
        shift = rng.integers(0, image.shape)

    def transform_plane(plane: np.ndarray) -> np.ndarray:
        return np.roll(np.flip(plane, flip_axis), shift, (0, 1))

    copies = transform_plane(labels)
    id_count = labels.max() + 1
    areas = np.bincount(copies.ravel(), minlength=id_count)
    overlaps = np.bincount(copies[labels > 0], minlength=id_count) / np.maximum(areas, 1)
    is_pasted = (overlaps < 0.2) & ((overlaps > 0) | (rng.random(id_count) < 0.6))
    is_pasted[np.concatenate([[0], labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False
    mask = is_pasted[copies].astype(np.float32)
    alpha = cv2.blur(
        cv2.dilate(mask, np.ones((5, 5))) * (is_pasted[copies] | (copies == 0)), (3, 3)
    )
    background = compute_quantile(image[::3, ::3][labels[::3, ::3] == 0], 0.5)
    signal = np.maximum(transform_plane(image) - background, 0) * alpha * log_uniform(rng, 0.6, 1.4)
    # At 0 the nuclei lie side by side, and their maximum is taken. At 1 they overlap in z, and add.
    blend = rng.uniform(0, 0.6)
    image[:] = blend * (image + signal) + (1 - blend) * np.maximum(image, background + signal)
    is_copy_dominant = cv2.blur(mask, (7, 7)) > cv2.blur(coverage, (7, 7))
    labels[:] = np.where((mask > 0) & ((labels == 0) | is_copy_dominant), copies + id_count, labels)
    pasted_coverage = transform_plane(coverage) * cv2.dilate(mask, np.ones((3, 3)))
    coverage[:] = np.minimum(coverage + pasted_coverage, 1)


def randomize_nucleus_gains(rng: np.random.Generator, scene: Scene) -> None:
    """Multiply each nucleus by a random gain, blurred outwards so that it adds no false edge."""
    labels = scene.labels.clip(0)
    if not labels.any():
        return
    gains = np.exp(rng.uniform(0.1, 0.5) * rng.standard_normal(labels.max() + 1, np.float32))
    if bernoulli(rng, 0.3):  # One nucleus is far brighter, as a mitotic or apoptotic one is.
        gains[rng.choice(labels[labels > 0])] = log_uniform(rng, 3, 25)
    blurred_gains = scene.blur(gains[labels] * (labels > 0), 0.08)
    blurred_mask = scene.blur(labels > 0, 0.08)
    scene.image *= (blurred_gains + 0.01) / (blurred_mask + 0.01)


def amplify_stain(scene: Scene, gain: float) -> None:
    """Multiply bright structures of a nucleus's size by `gain`, but not background or noise."""
    smoothed = scene.blur(scene.image, 0.2)
    background = scene.blur(scene.image, 1.2)
    scene.image += (gain - 1) * np.maximum(smoothed - background, 0)
