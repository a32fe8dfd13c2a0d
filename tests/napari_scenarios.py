"""Scenarios that drive a real napari window. `test_napari.py` runs this file under Xvfb.

Usage: python napari_scenarios.py correction|segmentation DIRECTORY
"""

import sys
import threading
import time
from importlib.resources import files
from pathlib import Path
from unittest import mock

import napari
import npe2
import numpy as np
from helpers import create_measured_results, draw_discs, save_tiff, simulate_culture, write_text
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QMessageBox

import ranca_jax
from ranca_jax.napari_plugin.widget import NucleiWidget

TIMEOUT_S = 180
VOXEL_UM = (2.0, 0.5, 0.5)
CENTRES = [(6, 12, 12), (6, 12, 40), (6, 12, 50), (6, 36, 12), (6, 36, 70)]


def press(widget, text):
    """Click a button, wait for its worker, and return the status line."""
    QTest.mouseClick(widget.buttons[text], Qt.MouseButton.LeftButton)
    return wait_until_idle(widget)


def wait_until_idle(widget):
    deadline = time.monotonic() + TIMEOUT_S
    QApplication.processEvents()
    while widget.is_busy:
        assert time.monotonic() < deadline
        time.sleep(0.05)
        QApplication.processEvents()
    return widget.status.text()


def read_volumes(results, name):
    table = ranca_jax.open_results(results)[name].table
    return dict(zip(table["id"].to_pylist(), table["volume_px"].to_pylist(), strict=True))


def correct_volume(viewer, widget, results, labels):
    assert [layer.name for layer in viewer.layers] == ["a", "regions", "nuclei"]
    layer = viewer.layers["nuclei"]
    assert tuple(layer.scale) == VOXEL_UM and len(layer.features) == 5
    assert "no confidence" in press(widget, "Next")
    viewer.dims.set_point(0, 6 * VOXEL_UM[0])

    layer.selected_label = 1
    assert "erase a line" in press(widget, "Split")
    layer.brush_size = 1
    for y in range(6, 19):
        layer.paint((6, y, 12), 0)
    press(widget, "Split")
    layer.selected_label = 2
    layer.selected_label = 3
    press(widget, "Merge")
    layer.selected_label = 5
    press(widget, "Delete")
    layer.undo()
    layer.selected_label = 4
    press(widget, "Delete")
    press(widget, "Add")
    layer.brush_size = 5
    for z in (5, 6, 7):
        layer.paint((z, 36, 40), layer.selected_label)
    assert press(widget, "Save and measure").startswith("a has 5 nuclei")

    size = np.count_nonzero(labels == 1)
    volumes = read_volumes(results, "a")
    assert volumes.keys() == {1, 3, 5, 6, 7} == set(layer.features["index"])
    assert volumes[1] + volumes[6] == size - 9 and volumes[6] > size / 3
    assert (volumes[3], volumes[5], volumes[7]) == (2 * size + 1, size, 3 * 21)
    regions = ranca_jax.open_results(results)["a"].regions
    assert {row["name"]: row["count"] for row in regions if row["id"]} == {"top": 3, "bottom": 2}


def correct_large_volume(viewer, widget, results):
    viewer.layers.clear()
    viewer.open(results, plugin="ranca-jax")
    assert viewer.layers["nuclei (overview)"].multiscale
    assert "Edit here" in press(widget, "Delete")
    viewer.dims.set_point(0, 6)
    viewer.scene.camera.center = (36, 70)
    press(widget, "Edit here")
    layer = viewer.layers["nuclei"]
    assert layer.data.shape == (12, 24, 24) and list(layer.features["index"]) == [5]
    layer.selected_label = 5
    press(widget, "Delete")
    viewer.scene.camera.center = (12, 37)
    press(widget, "Edit here")
    assert tuple(layer.translate) == (0, 0, 25)
    layer.selected_label = 3
    assert "extends beyond the box" in press(widget, "Delete")
    layer.selected_label = 2
    press(widget, "Delete")
    assert press(widget, "Save and measure").startswith("large has 3 nuclei")
    assert read_volumes(results, "large").keys() == {1, 3, 4}


def run_segmentation_scenario(directory):
    output_directory = directory / "segmented"
    viewer = napari.Viewer()
    _, widget = viewer.window.add_plugin_dock_widget("ranca-jax")
    image = simulate_culture(96, 0)[0]
    movie = np.stack([np.zeros((96, 96), image.dtype), image])
    viewer.add_image(movie, name="movie", scale=(1, 0.5, 0.5), translate=(0, 10, 20))
    viewer.dims.set_point(0, 1)
    viewer.screenshot(flash=False)  # drawing updates the corners of the view
    widget.scope.setCurrentText("View, this plane only")
    widget.fast.setChecked(True)
    widget.output_directory.value = output_directory
    threads = set()
    widget._progress_reported.connect(
        lambda *_: threads.add(threading.current_thread()), Qt.ConnectionType.DirectConnection
    )
    status = press(widget, "Segment")
    assert threads and threading.main_thread() not in threads
    table = ranca_jax.open_results(output_directory)["movie_view"].table
    assert status.startswith(f"movie_view has {len(table)} nuclei") and len(table) > 3
    layer = viewer.layers["nuclei"]
    assert layer.data.shape == (1, 96, 96) and tuple(layer.translate) == (1, 10, 20)

    for row in table.sort_by("confidence").to_pylist()[:2]:
        press(widget, "Next")
        assert layer.selected_label == row["id"]
        assert np.allclose(
            viewer.scene.camera.center[1:], (row["y_um"] + 10, row["x_um"] + 20), atol=0.3
        )
    press(widget, "Delete")
    assert press(widget, "Save and measure").startswith(f"movie_view has {len(table) - 1} nuclei")

    press(widget, "Next")
    press(widget, "Delete")
    for answer in (QMessageBox.StandardButton.Cancel, QMessageBox.StandardButton.Save):
        assert widget.window().isVisible()
        with mock.patch.object(QMessageBox, "question", return_value=answer):
            widget.window().close()
    assert ranca_jax.measure(output_directory)[0]["count"] == len(table) - 2


def register_plugin():
    manager = npe2.PluginManager.instance()
    manager.discover()
    if "ranca-jax" not in manager:  # the checkout is on the path, and is not installed
        manager.register(
            npe2.PluginManifest.from_file(files("ranca_jax.napari_plugin") / "napari.yaml")
        )


def run_correction_scenario(directory):
    image, labels = draw_discs((12, 48, 84), CENTRES, 4)
    options = {
        "voxel_size": VOXEL_UM,
        "regions": save_tiff(directory / "atlas.tif", np.array([[1, 1], [2, 2]], "u1")),
        "region_names": write_text(directory / "names.csv", "id,name\n1,top\n2,bottom\n"),
    }
    results = create_measured_results(directory, dict.fromkeys("ab", (image, labels)), **options)
    viewer = ranca_jax.view(results, block=False)
    widget = viewer.window.dock_widgets["Nuclei"]
    assert isinstance(widget, NucleiWidget)
    correct_volume(viewer, widget, results, labels)
    canvas = viewer.screenshot(directory / "corrected.png", flash=False)
    assert len(np.unique(canvas.reshape(-1, 4), axis=0)) > 6

    widget.image_names.textActivated.emit("b")
    assert wait_until_idle(widget).startswith("b has 5 nuclei")
    assert [layer.name for layer in viewer.layers] == ["b", "regions", "nuclei"]

    with (
        mock.patch("ranca_jax.blockwise.input_image.IN_MEMORY_VOXELS", 1000),
        mock.patch("ranca_jax.napari_plugin.session._EDIT_SHAPE_3D", (12, 24, 24)),
        mock.patch("ranca_jax.napari_plugin.pyramid._MAX_COARSEST_LENGTH", 50),
    ):
        large_results = create_measured_results(directory / "large", {"large": (image, labels)})
        correct_large_volume(viewer, widget, large_results)


if __name__ == "__main__":
    register_plugin()
    scenarios = {"correction": run_correction_scenario, "segmentation": run_segmentation_scenario}
    scenarios[sys.argv[1]](Path(sys.argv[2]))
