"""The napari plugin: its layers without napari, and its widget in a real window."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import create_measured_results, draw_discs, write_text

from ranca_jax.io.image_source import ImageSource, Volume
from ranca_jax.napari_plugin import layers, pyramid

IMAGE, LABELS = draw_discs((40, 60), [(10, 10), (25, 40)], 5)


@pytest.mark.skipif(
    not (find_spec("napari") and shutil.which("xvfb-run")), reason="needs napari and xvfb-run"
)
@pytest.mark.parametrize(
    "scenario", ["correction", pytest.param("segmentation", marks=pytest.mark.slow)]
)
def test_scenario_in_real_napari_window(scenario, tmp_path):
    script = Path(__file__).with_name("napari_scenarios.py")
    process = subprocess.run(
        ["xvfb-run", "--auto-servernum", sys.executable, script, scenario, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"NAPARI_CONFIG": str(tmp_path / "settings.yaml")},
    )
    assert process.returncode == 0, process.stderr
    # Qt prints an exception in a slot, and continues.
    assert "Traceback" not in process.stderr and "Error: " not in process.stderr, process.stderr


def test_view_names_the_problem(tmp_path, run_cli, monkeypatch):
    results = create_measured_results(tmp_path, {"x": (IMAGE, LABELS)})
    monkeypatch.setattr("ranca_jax.napari_plugin.launch.find_spec", lambda name: None)
    for arguments, expected in [
        ([tmp_path], "is not a result directory"),
        ([results, "y"], "has no image y: give one of x"),
        ([results, "x.tif"], "the extra `napari`"),
    ]:
        status, _, stderr = run_cli("view", *arguments)
        assert status == 1 and expected in stderr


def test_reader_returns_channels_outlines_and_nuclei_to_scale(tmp_path, caplog):
    ring = [[0, 0], [30, 0], [30, 20], [0, 20], [0, 0]]
    geometry = f'{{"type": "Polygon", "coordinates": [{ring}]}}'
    feature = f'{{"type": "Feature", "properties": {{"name": "cortex"}}, "geometry": {geometry}}}'
    regions = write_text(tmp_path / "regions.geojson", feature)
    pairs = {"x": (np.stack([IMAGE // 2, IMAGE]), LABELS)}
    results = create_measured_results(tmp_path, pairs, channel=1, voxel_size=0.5, regions=regions)
    assert layers.get_reader(str(tmp_path)) is None
    read = layers.get_reader(str(results / "summary.csv"))
    marker, nuclear, outlines, nuclei = read(results)
    assert (marker[1]["visible"], nuclear[1]["visible"]) == (False, True)
    assert (nuclear[0][:] == IMAGE).all() and (nuclei[0] == LABELS).all()
    assert {layer[1]["scale"] for layer in (marker, nuclear, outlines, nuclei)} == {(0.5, 0.5)}
    assert outlines[0][0].max(0).tolist() == [19.5, 29.5]
    assert nuclei[1]["features"]["x_um"].tolist() == [5, 20]

    (tmp_path / "images/x.tif").unlink()
    assert [arguments["name"] for _, arguments, _ in read(results)] == ["regions", "nuclei"]
    assert "the image of x cannot be shown" in caplog.text


def test_pyramid_subsamples_and_skips_reads_that_are_too_large(monkeypatch):
    monkeypatch.setattr("ranca_jax.blockwise.input_image.IN_MEMORY_VOXELS", 1000)
    monkeypatch.setattr(pyramid, "_MAX_COARSEST_LENGTH", 16)
    monkeypatch.setattr(pyramid, "_MAX_DECODED_VOXELS", 4000)
    voxels = np.random.default_rng(0).integers(1, 999, (4, 41, 59))
    volume = Volume(ImageSource(voxels, "ZYX"))
    levels = pyramid.build_pyramid(volume, is_chunked=False)
    assert pyramid.has_overview(levels) and len(levels) == 3
    assert (levels[2][3] == voxels[3, ::4, ::4]).all()
    levels = pyramid.build_pyramid(volume, is_chunked=True)
    assert not pyramid.has_overview(levels) and not levels[2][3].any()
    assert (levels[1][3, 2:9, 20:] == voxels[3, 4:18:2, 40::2]).all()
