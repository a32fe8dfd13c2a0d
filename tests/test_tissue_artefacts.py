"""Artefacts of tissue and its preparation must leave the count unchanged, or be flagged."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers import simulate_culture
from scipy import ndimage
from skimage import draw
from skimage.measure import label
from skimage.segmentation import expand_labels

from ranca_jax import segment
from ranca_jax.io.label_files import read_image
from ranca_jax.simulate import simulate


def sample_smooth_noise(shape, sigma_px, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma_px)
    return noise / noise.std()


def render_autofluorescence(image, labels):
    return 0.5 * np.exp(0.1 * sample_smooth_noise(image.shape, 5))


def render_cytoplasm(image, labels):
    return 0.2 * ndimage.gaussian_filter(1.0 * (expand_labels(labels, 9) > 0), 1)


def render_debris(image, labels):
    signal = np.zeros(image.shape)
    background_pixels = np.argwhere(expand_labels(labels, 8) == 0)
    for centre in np.random.default_rng(0).permutation(background_pixels)[:25]:
        signal[draw.disk(centre, 1.6, shape=signal.shape)] = 3
    return ndimage.gaussian_filter(signal, 0.8)


@pytest.mark.parametrize(
    "render_background", [render_autofluorescence, render_cytoplasm, render_debris]
)
def test_count_is_invariant_to_non_nuclear_signal(render_background):
    image, labels = simulate_culture(320, 11, fill=0.08, spacing=1.8)
    contrast = np.median(image[labels > 0]) - np.median(image[labels == 0])
    degraded = image + np.random.default_rng(0).poisson(contrast * render_background(image, labels))
    assert segment(degraded).count == pytest.approx(segment(image).count, rel=0.03, abs=1)


def downsample_planes(volume):
    return np.stack([cv2.resize(plane, (43, 43), interpolation=cv2.INTER_AREA) for plane in volume])


def upsample_planes(volume):
    return np.stack([cv2.resize(plane, None, fx=2, fy=2) for plane in volume])


def add_stripes_along_x(volume):
    return volume * np.exp(0.2 * sample_smooth_noise(volume.shape[1], 1))[:, None]


def add_stripes_along_y(volume):
    return volume * np.exp(0.2 * sample_smooth_noise(volume.shape[2], 1))


def append_bright_edge(volume):
    edge_profile = 5 * np.median(volume) * np.exp(-(np.linspace(-4, 4, 40) ** 2))
    background = np.random.default_rng(0).poisson(
        np.quantile(volume, 0.1) + edge_profile, (*volume.shape[:2], 40)
    )
    return np.concatenate([volume, background], 2)


def pad_with_zeros(volume):
    return np.pad(volume + 2000, ((0, 0), (50, 50), (50, 50)))


TRANSFORMS = [
    downsample_planes,
    upsample_planes,
    add_stripes_along_x,
    add_stripes_along_y,
    append_bright_edge,
    pad_with_zeros,
]


@pytest.mark.parametrize("transform", [add_stripes_along_x, append_bright_edge, pad_with_zeros])
def test_simulated_volume_count_is_invariant_to_artefacts(transform):
    volume = simulate((16, 126, 126), seed=7003)[0].astype(np.float32)
    assert segment(transform(volume)).count == pytest.approx(segment(volume).count, rel=0.05)


@pytest.fixture(scope="module")
def counted_real_volumes(data_directory):
    paths = sorted((data_directory / "cleared_nuclei/unlabelled/images").iterdir())
    volumes = [tifffile.imread(path).astype(np.float32) for path in paths]
    return [(volume, segment(volume).count) for volume in volumes]


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_real_cleared_tissue_count_is_invariant_to_artefacts(transform, counted_real_volumes):
    for volume, expected_count in counted_real_volumes:
        assert segment(transform(volume)).count == pytest.approx(expected_count, rel=0.08)


def test_segment_counts_real_condensed_chromatin_as_one_nucleus(data_directory):
    assert segment(data_directory / "hard/condensing_chromatin.tif", channel=0).count == 1


def test_segment_counts_zero_masked_real_chromatin_as_one_nucleus(data_directory):
    image = tifffile.imread(data_directory / "hard/condensing_chromatin.tif")[0]
    mask = ndimage.binary_dilation(segment(image).labels > 0, iterations=8)
    assert segment(image * mask).count == 1


def test_segment_counts_real_cells_of_4_px(data_directory):
    volume = read_image(data_directory / "unlabelled/mesospim_cells.tif", axes="ZYX")
    assert 120 <= segment(volume).count <= 190


def test_segment_returns_connected_instances(tissue):
    for image in (tissue[0], simulate_culture(256, 3, fill=0.6, spacing=0.85)[0]):
        result = segment(image)
        assert label(result.labels).max() == result.count > 50


@pytest.mark.parametrize(
    ("degrade", "expected_flag"),
    [
        (lambda image: np.minimum(image, np.quantile(image, 0.85)), "saturation"),
        (lambda image: ndimage.gaussian_filter(image, 4.5), "blur"),
        (lambda image: np.full_like(image, 100), "empty"),
    ],
)
def test_segment_flags_degraded_image(degrade, expected_flag, culture_image):
    assert not segment(culture_image[0]).flags
    assert expected_flag in segment(degrade(culture_image[0])).flags


def test_segment_counts_nuclei_in_small_mask_with_bright_background():
    volume, true_labels = simulate((12, 160, 160), seed=3)
    mask = np.hypot(*(np.indices((160, 160)) - 80)) < 66
    expected_count = len(np.unique(true_labels * mask)) - 1
    assert segment((volume + 2000) * mask).count == pytest.approx(expected_count, rel=0.12)


def test_segment_does_not_count_zero_masked_specimen_as_one_nucleus():
    z, y, x = np.ogrid[:30, :224, :320]
    centres = [(8, 80, 100), (9, 140, 150), (20, 100, 210), (21, 140, 90), (15, 110, 260)]
    signal = sum(np.hypot(np.hypot(y - cy, x - cx), 3 * (z - cz)) < 11 for cz, cy, cx in centres)
    volume = np.random.default_rng(0).poisson(6 + 25 * ndimage.gaussian_filter(1.0 * signal, 1))
    mask = np.hypot((y - 112) / 95, (x - 160) / 145) < 1
    assert segment(volume * mask).count == len(centres)
