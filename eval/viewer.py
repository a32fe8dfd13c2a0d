"""Time the first napari view of a result of 1e10 voxels, and the correction of one nucleus.

    python -m eval.viewer SCRATCH_DIR

The first run creates the result. Only the central layer of chunks, where the view opens, holds
simulated tissue. Later runs need a display, and save screenshots in SCRATCH_DIR.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

import ranca_jax

_SHAPE = (608, 4096, 4096)
_CHUNK_SHAPE = (32, 256, 256)
_VOXEL_UM = (4.0, 1.6, 1.6)
_LEVEL_COUNT = 4


def _create_result(directory: Path) -> None:
    import numpy as np
    import zarr

    from ranca_jax.simulate import simulate

    image, labels = simulate(_CHUNK_SHAPE, seed=1)
    layer_index = _SHAPE[0] // _CHUNK_SHAPE[0] // 2
    tile_counts = np.floor_divide(_SHAPE, _CHUNK_SHAPE)[1:]
    group = zarr.open_group(directory / "brain.ome.zarr", mode="w")
    datasets: list[Any] = []
    for level in range(_LEVEL_COUNT):
        factors = np.array([1, 2**level, 2**level])
        shape = (_SHAPE // factors).tolist()
        array = group.create_array(str(level), shape=shape, chunks=_CHUNK_SHAPE, dtype="u2")
        chunk = np.tile(image[:, :: 2**level, :: 2**level], factors)
        for index in np.ndindex(array.cdata_shape[1:]):
            array.blocks[layer_index, *index] = chunk
        transform = {"type": "scale", "scale": (factors * _VOXEL_UM).tolist()}
        datasets.append({"path": str(level), "coordinateTransformations": [transform]})
    axes: Any = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    label_path = directory / "labels.zarr"
    label_array = zarr.create_array(
        label_path, shape=_SHAPE, chunks=_CHUNK_SHAPE, dtype="u4", dimension_names=list("zyx")
    )
    for number, index in enumerate(np.ndindex(*tile_counts)):
        offset = number * int(labels.max())
        label_array.blocks[layer_index, *index] = (labels.astype("u4") + offset) * (labels > 0)
    ranca_jax.measure(directory / "brain.ome.zarr", directory / "results", labels=label_path)


@contextmanager
def _print_time(step: str) -> Iterator[None]:
    start = time.perf_counter(), time.process_time()
    yield
    wall_s, cpu_s = time.perf_counter() - start[0], time.process_time() - start[1]
    print(json.dumps({"step": step, "wall_s": round(wall_s, 2), "cpu_s": round(cpu_s, 2)}))


def main(directory: Path, measure: bool = False) -> None:
    """Create the result in `directory`, or time its view. `measure` also counts a correction."""
    results = directory / "results"
    if not (results / "summary.csv").exists():
        with _print_time("create the result"):
            return _create_result(directory)
    with _print_time("start napari with an empty window"):
        import napari

        from ranca_jax.napari_plugin.widget import NucleiWidget

        viewer = napari.Viewer()
        viewer.screenshot(flash=False)
    with _print_time("open the result and draw it"):
        from ranca_jax.napari_plugin import layers

        widget = NucleiWidget(viewer)
        viewer.window.add_dock_widget(widget, name="Nuclei")
        widget.review.show_result(layers.build_layers(layers.open_image(results)))
        viewer.screenshot(flash=False)
    viewer.screenshot(str(directory / "overview.png"), canvas_only=False, flash=False)
    with _print_time("zoom in to full resolution"):
        viewer.scene.camera.zoom = 1
        viewer.screenshot(flash=False)
    review = widget.review
    overview = review.get_nuclei_layer()
    with _print_time("load a box for editing"):
        session = overview.metadata[layers.SESSION_KEY]
        session = session.load_box(session.get_box_around(review.get_view_centre(overview)))
        layer = review.show_box(overview, layers.build_nuclei_layer(session))
    viewer.screenshot(str(directory / "box.png"), canvas_only=False, flash=False)
    if measure:
        layer.selected_label = layer.features["index"].iloc[len(layer.features) // 2]
        layer.data[layer.data == layer.selected_label] = 0
        with _print_time("save a correction"):
            review.save_edits()
        with _print_time("measure again"):
            [row] = ranca_jax.measure_corrections(results)
        print(f"{session.image.count} nuclei before, and {row['count']} after")


if __name__ == "__main__":
    typer.run(main)
