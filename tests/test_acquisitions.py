"""Sizes that an acquisition shares, and stacks or mosaics with gaps."""

import json

import numpy as np
import pytest
from helpers import save_tiff, simulate_culture
from scipy import ndimage

from ranca_jax import segment, segment_files


def draw_debris(size):
    rng = np.random.default_rng(0)
    specks = np.zeros((size, size))
    specks[tuple(rng.integers(8, size - 8, (2, 20)))] = 6000
    return (rng.normal(100, 8, specks.shape) + ndimage.gaussian_filter(specks, 1.6)).astype("u2")


def test_well_of_debris_that_joins_later_gets_the_recorded_diameter(tmp_path):
    def save_well(well, image):
        save_tiff(tmp_path / f"plate/assay_{well}_s1.tif", image)

    for seed, well in enumerate(["B02", "B03", "B04"]):
        save_well(well, simulate_culture(256, seed, diameter_px=30)[0])
    segment_files(tmp_path / "plate", tmp_path / "results")
    path = tmp_path / "results/.ranca/diameters.json"
    [shared_px] = json.loads(path.read_text())["diameters_px"].values()
    assert shared_px == pytest.approx(30, rel=0.2)

    save_well("C02", draw_debris(256))
    *_, row = segment_files(tmp_path / "plate", tmp_path / "results")
    assert (row["well"], row["diameter_px"]) == ("C02", round(shared_px, 1))
    assert row["count"] <= 2 < 15 <= segment(draw_debris(256)).count


def test_unrelated_images_keep_their_own_diameters(tmp_path):
    diameters_px = {"first": 14, "second": 14, "third": 14, "zoomed": 48}
    for name, diameter_px in diameters_px.items():
        image = simulate_culture(256, 1, diameter_px=diameter_px)[0]
        save_tiff(tmp_path / f"images/{name}.tif", image)
    rows = segment_files(tmp_path / "images", tmp_path / "results")
    assert {row["name"]: row["diameter_px"] for row in rows} == pytest.approx(diameters_px, 0.2)


def test_planes_further_apart_than_a_nucleus_are_counted_alone(culture_image):
    image, _ = culture_image
    result = segment(np.stack([image] * 3), axes="ZYX", voxel_size=(45, 0.5, 0.5))
    assert result.count == pytest.approx(3 * segment(image).count, rel=0.05)
    assert any("each was counted alone" in note for note in result.notes)


def test_lines_of_zeros_between_tiles_cut_no_nucleus(culture_image):
    image = culture_image[0].copy()
    expected = segment(image).count
    for start in (60, 130, 200):
        image[start : start + 2] = image[:, start : start + 2] = 0
    assert segment(image).count == pytest.approx(expected, abs=1)
