"""Robustness of `segment`, with default settings, to intensity ranges and nucleus sizes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import SPARSE_CULTURE, read_csv_rows, save_tiff, simulate_culture, simulate_nuclei_at
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw

from ranca_jax import RancaError, segment


def simulate_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(100, 8, shape).round().astype(np.uint16)


INTERIOR_CENTRES = [(0, 20 + 30 * y, 20 + 30 * x) for y, x in np.ndindex(5, 5)]


@pytest.fixture(scope="module")
def dense_culture():
    """A densely packed image, and its predicted nucleus count."""
    image, _ = simulate_culture(480, 2, spacing=1.05, fill=0.2)
    return image, segment(image).count


@pytest.mark.parametrize(
    "image",
    [np.zeros((200, 200), "u1"), np.full((200, 200), 700, "u2"), simulate_noise((512, 512))],
)
def test_segment_command_writes_empty_table_for_blank_image(image, tmp_path, run_cli):
    image_path = save_tiff(tmp_path / "blank.tif", image)
    assert run_cli("segment", image_path, "-o", tmp_path / "output")[0] == 0
    assert read_csv_rows(tmp_path / "output/summary.csv")[0]["count"] == "0"
    [header] = (tmp_path / "output/blank_nuclei.csv").read_text().splitlines()
    assert "area_px" in header


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([(40, 40), (128, 250), (8, 100, 100)]))
def test_segment_finds_no_nuclei_in_noise(seed, shape):
    result = segment(simulate_noise(shape, seed))
    assert (result.count, result.diameter_px) == (0, None)


def test_segment_counts_three_nuclei_in_large_image():
    image, _ = simulate_nuclei_at((1, 1024, 1024), [(0, 100, 900), (0, 500, 300), (0, 950, 700)])
    assert segment(image[0]).count == 3


def test_segment_counts_nuclei_confined_to_one_corner():
    centres = [(0, y, x) for y in range(20, 200, 30) for x in range(20, 200, 27)]
    image = simulate_nuclei_at((1, 1400, 1400), centres)[0][0]
    result = segment(image)
    assert not result.labels[220:].any() and not result.labels[:, 220:].any()
    assert result.count == segment(image[:220, :220]).count == len(centres)


@pytest.mark.parametrize("seed", range(3))
def test_segment_counts_dim_nuclei_near_bright_nuclei(seed):
    rng = np.random.default_rng(seed)
    grid_centres = [(0, 30 + 40 * y, 30 + 40 * x) for y, x in np.ndindex(8, 8)]
    centres = rng.permutation(grid_centres)[:53]
    image, _ = simulate_nuclei_at(
        (1, 340, 340), centres, replace(SPARSE_CULTURE, brightness=200), [20] * 3 + [1] * 50
    )
    assert segment(image[0]).count == 53


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: (x * 255).round().astype("u1"),
        lambda x: (x * 4095).round().astype("u2"),
        lambda x: (x * 65535).round().astype("u2"),
        lambda x: x.astype("f4"),
        lambda x: (x * 4095 + 30_000).round().astype("u2"),
        lambda x: (x * 4095 - 2000).round().astype("i2"),
        lambda x: x * 1e-9,
    ],
)
def test_count_is_invariant_to_dtype_scale_and_offset(dense_culture, convert):
    image, expected_count = dense_culture
    assert segment(convert(image / image.max())).count == pytest.approx(expected_count, rel=0.01)


def test_count_is_invariant_to_illumination_gradient(dense_culture):
    image, expected_count = dense_culture
    assert segment(image * np.linspace(1, 0.2, 480)).count == pytest.approx(
        expected_count, rel=0.03
    )


@pytest.mark.parametrize("zoom", [0.45, 3, 11])
def test_segment_estimates_diameters_from_8_to_200_px(dense_culture, zoom):
    # Nuclei cut by the edge of a crop could be resolved only after zooming, so none is cut here.
    image = (
        dense_culture[0]
        if zoom < 10
        else simulate_nuclei_at((1, 160, 160), INTERIOR_CENTRES, SPARSE_CULTURE)[0][0]
    )
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
    result = segment(cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=interpolation))
    assert result.count == pytest.approx(segment(image).count, rel=0.03)
    assert result.diameter_px == pytest.approx(SPARSE_CULTURE.diameter_px * zoom, rel=0.2)


def test_diameter_argument_overrides_estimate(culture_image):
    assert segment(culture_image[0], diameter=20).diameter_px == 20


@pytest.mark.parametrize(("semi_minor_px", "angle"), [(4, 0), (6, 0.6), (10, 1.2)])
def test_segment_does_not_split_elongated_nucleus(semi_minor_px, angle):
    stain = np.zeros((160, 160))
    stain[draw.ellipse(80, 80, semi_minor_px, 4 * semi_minor_px, rotation=angle)] = 400
    result = segment(ndimage.gaussian_filter(stain, 1) + simulate_noise(stain.shape))
    assert result.count == 1
    assert result.table["ovality"][0].as_py() == pytest.approx(4, rel=0.2)


def test_segment_fills_and_reports_non_finite_pixels(culture_image):
    image = culture_image[0].astype(np.float32)
    indices = np.random.default_rng(0).choice(image.size, 300, replace=False)
    image.flat[indices] = [np.nan, np.inf, -np.inf] * 100
    result = segment(image)
    assert result.count == segment(culture_image[0]).count
    assert "300 NaN or infinite pixels" in result.notes[0]
    assert np.isfinite(result.table["mean_intensity"]).all()
    assert segment(np.full((50, 50), np.nan)).count == 0


def test_segment_rejects_inverted_and_histology_images(culture_image):
    with pytest.raises(RancaError, match="dark on a bright background"):
        segment(culture_image[0].max() - culture_image[0])
    stained = np.where(culture_image[1][..., None] > 0, [80, 50, 140], [235, 190, 215]).astype("u1")
    with pytest.raises(RancaError, match="histology"):
        segment(stained, axes="YXS")


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (3, 2000), (2000, 3), (7, 9)])
@pytest.mark.parametrize("diameter", [None, pytest.param(4, marks=pytest.mark.slow), 300])
def test_segment_accepts_tiny_images(shape, diameter):
    assert segment(simulate_noise(shape), diameter=diameter).labels.shape == shape


def test_segment_rejects_empty_array():
    with pytest.raises(RancaError, match="no pixels"):
        segment(np.zeros((0, 5)))
