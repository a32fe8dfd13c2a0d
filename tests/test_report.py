"""Tests of report.html in a browser."""

import numpy as np
import pytest
from helpers import create_measured_results, draw_discs, sample_grid_centres, save_tiff, write_text

from ranca_jax import segment_files


def simulate_marker_image(shape, positive_fraction, seed):
    """Return an image with a nuclear and a marker channel, and its labels."""
    rng = np.random.default_rng(seed)
    image, labels = draw_discs(shape, sample_grid_centres(rng, shape, 12))
    is_positive = np.r_[False, np.arange(labels.max()) < positive_fraction * labels.max()]
    return rng.poisson([image, 100 + 600 * is_positive[labels]]).astype("u2"), labels


def open_report(page, result_directory):
    """Open report.html, assert that all its images decode, and return its text."""
    page.goto((result_directory / "report.html").as_uri())
    decoded_count = page.evaluate("[...document.images].filter(i => i.naturalWidth).length")
    assert decoded_count == page.locator("img").count()
    return page.inner_text("body")


def test_report_starts_with_count_and_flags_and_escapes_file_names(culture_image, tmp_path, page):
    save_tiff(tmp_path / "in/<b>.tif", culture_image[0])
    save_tiff(tmp_path / "in/blank.tif", 0 * culture_image[0])
    summary = segment_files(tmp_path / "in", tmp_path / "out")
    text = open_report(page, tmp_path / "out")
    assert text.split("\n")[1].startswith(f"{sum(row['count'] for row in summary):,} nuclei in 2")
    assert "empty (1 of the images, 50%)" in page.inner_text(".flagged")
    assert "<b>.tif" in page.inner_text("table")
    assert page.locator("b").count() == 0
    assert "Nuclei with the lowest confidence" in text


def test_report_of_plate_has_all_thumbnails_and_pooled_histogram(tmp_path, page):
    pairs = {
        f"f{index}": simulate_marker_image((96, 96), 0.25 * (index % 3), index)
        for index in range(12)
    }
    results = create_measured_results(tmp_path, pairs, channel=0, markers=1, voxel_size=0.5)
    text = open_report(page, results)
    assert "25.0% of the nuclei are positive in channel 1" in text
    assert "from 0.0% to 50.0%" in text
    assert page.locator(".thumbnails figure").count() == 12
    assert page.locator(".histogram", has_text="in 12 images").filter(has_text="threshold").count()
    assert "µm" in text
    outline_layers = page.locator("img.outline-layer:visible")
    assert outline_layers.count() > 12
    page.uncheck("#outlines")
    assert outline_layers.count() == 0


@pytest.mark.parametrize("max_in_memory_voxels", [2**27, 1000], ids=["small", "large"])
def test_report_of_volume_has_sections_depth_histogram_and_regions(
    max_in_memory_voxels, tmp_path, page, monkeypatch
):
    monkeypatch.setattr("ranca_jax.blockwise.input_image.IN_MEMORY_VOXELS", max_in_memory_voxels)
    atlas_path = save_tiff(tmp_path / "atlas.tif", np.array([[1, 2], [0, 2]], "u1"))
    names_path = write_text(tmp_path / "names.csv", "id,name\n1,<i>cortex\n2,striatum")
    pairs = {"v": simulate_marker_image((36, 96, 96), 0.3, 0)}
    results = create_measured_results(
        tmp_path, pairs, channel=0, regions=atlas_path, region_names=names_path
    )
    text = open_report(page, results)
    assert all(f"{view}: " in text for view in ("xy", "xz", "yz"))
    assert {"<i>cortex", "striatum"} <= set(page.locator(".tag").all_inner_texts())
    assert page.locator(".histogram", has_text="against z").count() == 1
