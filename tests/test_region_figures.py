"""The figures of regions over the image, in the report and on the comparison page."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import create_measured_results, draw_discs, save_tiff, write_text
from PIL import Image

from ranca_jax import compare, open_results
from ranca_jax.geometry import make_box
from ranca_jax.io.image_source import FileArray, ImageSource, Volume, stack_sources
from ranca_jax.report import overview
from ranca_jax.report.overlays import HIGHLIGHT_COLOR_INDEX
from ranca_jax.report.region_figures import get_region_figures

RAMP = np.tensordot([1000, 10, 1], np.indices((64, 64, 64)), 1).astype("u2")


def create_recording_array(voxels, reads, coarse_levels=()):
    def read(key):
        reads.append(voxels[key].shape)
        return voxels[key]

    return FileArray(voxels.shape, voxels.dtype, read, None, coarse_levels)


def decode_image(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def test_read_central_sections_reads_only_coarsest_sufficient_level():
    reads = {step: [] for step in (1, 2, 4, 8)}
    fine, *levels = (create_recording_array(RAMP[::s, ::s, ::s], reads[s]) for s in reads)
    channel = ImageSource(replace(fine, coarse_levels=tuple(levels)), "ZYX")
    volume = Volume(stack_sources([channel, channel], "C"), {"C": 1})
    sections = overview.read_central_sections(
        volume, make_box((0, 0, 0), RAMP.shape), [(16, 16)] * 3
    )
    assert [step for step in reads if reads[step]] == [4]
    for axis, section in enumerate(sections):
        assert np.array_equal(section, RAMP[::4, ::4, ::4].take(8, axis))


def test_read_central_sections_samples_planes_without_pyramid(monkeypatch):
    monkeypatch.setattr(overview, "_MAX_SAMPLED_VOXELS", 0)
    monkeypatch.setattr(overview, "_MIN_SAMPLED_PLANE_COUNT", 4)
    reads = []
    source = ImageSource(create_recording_array(RAMP, reads), "ZYX", decodes_full_planes=True)
    box = make_box((16, 8, 4), (32, 40, 40))
    _, xz, yz = overview.read_central_sections(Volume(source), box, [(40, 40), (40, 32), (40, 32)])
    assert [shape[0] for shape in reads] == [1] * 5
    assert np.array_equal(xz, RAMP[20:48:8, 28, 4:44])
    assert np.array_equal(yz, RAMP[20:48:8, 8:48, 24])


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Two large volumes with tissue in their left half. The second one's atlas is flipped."""
    monkeypatch.setattr("ranca_jax.blockwise.input_image.IN_MEMORY_VOXELS", 1000)
    image, labels = draw_discs((8, 24, 32), [(4, 8, 8)], 2)
    image[..., :16] += 500
    save_tiff(tmp_path / "fit.tif", np.array([[[1, 0]], [[2, 0]]], "u1"))
    save_tiff(tmp_path / "flipped.tif", np.array([[[0, 1]], [[0, 2]]], "u1"))
    sheet_path = write_text(
        tmp_path / "samples.csv", "image,genotype,atlas\na.tif,WT,fit.tif\nb.tif,KO,flipped.tif"
    )
    pairs = {"a": (image, labels), "b": (image + 1, labels)}
    return create_measured_results(tmp_path, pairs, samples=sheet_path), sheet_path


def test_report_shows_regions_over_large_volumes_side_by_side(study, page):
    results, _ = study
    xy, *_ = get_region_figures(open_results(results)["a"].record.report_data)
    background, lines = decode_image(xy["url"]), decode_image(xy["lines"])
    assert background[-9, 9] > 100 > background[-9, -9]
    assert set(np.nonzero(lines == HIGHLIGHT_COLOR_INDEX)[1]) == {189, 190}
    page.goto((results / "report.html").as_uri())
    first, second = page.locator(".atlas-fit figure").all()
    assert [figure.locator("figcaption").inner_text() for figure in (first, second)] == [
        "b (KO)",
        "a (WT)",
    ]
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    assert first.locator("img.outline-layer").count() == 3


def test_comparison_draws_the_atlas_that_it_counts_in(study, tmp_path):
    results, sheet_path = study
    fit_lines, flipped_lines = (
        get_region_figures(image.record.report_data)[1]["lines"]
        for image in open_results(results).values()
    )
    assert fit_lines != flipped_lines
    write_text(sheet_path, sheet_path.read_text().replace("flipped", "fit"))
    compare(results, samples=sheet_path, by="genotype", out=tmp_path / "comparison")
    html = (tmp_path / "comparison/comparison.html").read_text()
    assert re.findall("<figcaption>(.*?)<", html) == ["a (WT)", "b (KO)"]
    assert (html.count(fit_lines), html.count(flipped_lines)) == (2, 0)
