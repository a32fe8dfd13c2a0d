"""`ranca view`: open a result directory in napari."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError
from ranca_jax.napari_plugin.layers import build_layers, open_image


def view(results: str | Path, image: str | None = None, *, block: bool = True) -> Any:
    """Open an image of a result directory in napari, with the widget that corrects it.

    Args:
        results: a directory that `segment_files` or `measure` wrote.
        image: the image's name or its input's file name; by default the first image.
        block: whether to wait until the window is closed. In IPython it never waits.

    Returns:
        The `napari.Viewer`.

    Raises:
        RancaError: if there is no such image, or the extra `napari` is not installed.
    """
    stored_image = open_image(results, image)
    if not find_spec("napari"):
        raise RancaError(
            "viewing needs napari: install ranca-jax with the extra `napari`, as in "
            'pip install ".[napari]"'
        )
    layers = build_layers(stored_image)

    import napari
    from qtpy.QtWidgets import QApplication

    from ranca_jax.napari_plugin.widget import NucleiWidget

    viewer = napari.Viewer(title=f"RANCA: {stored_image.directory.path.name}")
    widget = NucleiWidget(viewer)
    viewer.window.add_dock_widget(widget, name="Nuclei")
    QApplication.processEvents()  # lay out the window, so that the image is fitted to its canvas
    widget.review.show_result(layers)
    if block:
        napari.run()
    return viewer
