"""The dock widget: its controls, and the worker thread that runs their slow parts."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import napari
import numpy as np
from magicgui.types import FileDialogMode
from magicgui.widgets import FileEdit
from napari.qt.threading import create_worker
from qtpy import QtWidgets
from qtpy.QtCore import QEvent, QObject, Qt, Signal

import ranca_jax
from ranca_jax.errors import RancaError
from ranca_jax.napari_plugin.layers import LayerData, build_layers, build_nuclei_layer, open_image
from ranca_jax.napari_plugin.review import Review, get_session
from ranca_jax.napari_plugin.segmenting import Scope, segment_selection, select_voxels
from ranca_jax.napari_plugin.session import SESSION_KEY, Session

_MAX_DIAMETER_PX = 1000
_USER_ERRORS = (RancaError, OSError, MemoryError)


def _describe_count(session: Session) -> str:
    image = session.image
    flags = f" Flags: {image.summary['flags']}." if image.summary.get("flags") else ""
    return f"{image.name} has {image.count:,} nuclei.{flags}"


class NucleiWidget(QtWidgets.QWidget):
    """Segments a layer, steps through the least confident nuclei, and saves corrections.

    Attributes:
        buttons: each button, by its text.
        is_busy: whether a worker is running. The controls are disabled meanwhile.
    """

    _progress_reported = Signal(str, int, int)

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self.viewer = napari_viewer
        self.review = Review(napari_viewer)
        self.buttons: dict[str, QtWidgets.QPushButton] = {}
        self.is_busy = False
        self._selected_ids = deque([0, 0], maxlen=2)
        self._queue_key: tuple | None = None  # the image that `_queue` belongs to
        self._queue: list[dict[str, Any]] = []
        self._queue_index = -1
        self._listed_directory = Path()  # the result directory of `image_names`
        self._create_controls()
        self._progress_reported.connect(self._show_progress)
        self.viewer.layers.events.inserted.connect(self._handle_inserted_layer)
        for layer in self.review.list_nuclei_layers():
            self._attach_layer(layer)

    def _create_controls(self) -> None:
        self.scope = QtWidgets.QComboBox()
        self.scope.addItems([scope.value for scope in Scope])
        self.diameter = QtWidgets.QSpinBox()
        self.diameter.setRange(0, _MAX_DIAMETER_PX)
        self.diameter.setSpecialValueText("automatic")
        self.fast = QtWidgets.QCheckBox("Fast, less accurate")
        mode = FileDialogMode.EXISTING_DIRECTORY
        self.model = FileEdit(mode, nullable=True, tooltip="Blank for the shipped model")
        self.output_directory = FileEdit(mode, value=Path.cwd() / "ranca-results")
        for file_edit in (self.model, self.output_directory):
            file_edit.choose_btn.text = "..."
        self.image_names = QtWidgets.QComboBox()
        self.image_names.textActivated.connect(lambda name: self._call(self._open_image, name))
        self.progress_bar = QtWidgets.QProgressBar()
        self.progress_bar.hide()
        self.status = QtWidgets.QLabel()
        self.status.setWordWrap(True)
        self.status.setTextFormat(Qt.TextFormat.PlainText)

        self._controls = QtWidgets.QWidget()
        form = QtWidgets.QFormLayout(self._controls)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow(QtWidgets.QLabel("<b>Segment the selected image layer</b>"))
        form.addRow("Part", self.scope)
        form.addRow("Diameter (px)", self.diameter)
        form.addRow("Model", self.model.native)
        form.addRow("Results", self.output_directory.native)
        form.addRow(self.fast)
        self._add_buttons(form, ("Segment", self._segment, "Count, and write a result directory"))
        form.addRow(QtWidgets.QLabel("<br><b>Review, least confident first</b>"))
        form.addRow("Image", self.image_names)
        self._add_buttons(
            form,
            ("Previous", partial(self._step, -1), "Go back one nucleus"),
            ("Next", partial(self._step, 1), "Go to the next least confident nucleus"),
            ("Edit here", self._edit_here, "Load the box at the centre of the view for editing"),
        )
        form.addRow(QtWidgets.QLabel("<br><b>Correct the selected nucleus</b>"))
        self._add_buttons(
            form,
            ("Split", self.review.split_selected, "Extend an erased line through all planes"),
            ("Merge", self._merge, "Join the last two nuclei that you selected"),
            ("Delete", self.review.delete_selected, "Delete it in all planes"),
            ("Add", self.review.start_new_nucleus, "Paint a new nucleus"),
        )
        self._add_buttons(
            form,
            ("Save", self._save, "Save the corrections, to count them later"),
            ("Save and measure", self._measure, "Save the corrections, and update the tables"),
        )
        layout = QtWidgets.QVBoxLayout(self)
        for widget in (self._controls, self.progress_bar, self.status):
            layout.addWidget(widget)
        layout.addStretch()

    def _add_buttons(self, form: QtWidgets.QFormLayout, *specs: tuple[str, Callable, str]) -> None:
        row = QtWidgets.QHBoxLayout()
        for text, action, tooltip in specs:
            button = self.buttons[text] = QtWidgets.QPushButton(text)
            button.setToolTip(tooltip)
            button.clicked.connect(lambda _=False, action=action: self._call(action))
            row.addWidget(button)
        form.addRow(row)

    def _call(self, action: Callable, *arguments: Any) -> None:
        """Run an action, and show an expected error in the status line."""
        if self.status.text().startswith("Error: "):
            self.status.clear()
        try:
            action(*arguments)
        except _USER_ERRORS as error:
            self.status.setText(f"Error: {error}")

    def _run_in_worker(
        self, compute: Callable[[], Any], show: Callable[[Any], Any], reloads_layers: bool = False
    ) -> None:
        """Call `compute` on a worker thread, and then `show` with its result on the main thread.

        With `reloads_layers`, the edits are saved first, and no more can be made meanwhile.
        """
        locked_layers = []
        if reloads_layers:
            self.review.save_edits()
            locked_layers = [layer for layer in self.review.list_nuclei_layers() if layer.editable]
        for layer in locked_layers:
            layer.editable = False

        def compute_or_catch() -> tuple[Any, Exception | None]:
            try:
                return compute(), None
            except Exception as error:  # napari's own handler of a failed worker raises TypeError
                return None, error

        def finish(outcome: tuple[Any, Exception | None]) -> None:
            for layer in locked_layers:
                layer.editable = True
            self._set_busy(False)
            result, error = outcome
            if error:
                raise error
            show(result)

        self._set_busy(True)
        create_worker(compute_or_catch, _connect={"returned": partial(self._call, finish)})

    def _set_busy(self, is_busy: bool) -> None:
        self.is_busy = is_busy
        self._controls.setEnabled(not is_busy)
        self.progress_bar.setRange(0, 0)
        self.progress_bar.setVisible(is_busy)

    def _show_progress(self, task: str, done: int, total: int) -> None:
        self.progress_bar.setRange(0, total if done else 0)
        self.progress_bar.setValue(done)
        self.progress_bar.setFormat(f"{task}: %v of %m")

    def _handle_inserted_layer(self, event: Any) -> None:
        if SESSION_KEY in event.value.metadata:
            self._attach_layer(event.value)

    def _attach_layer(self, layer: Any) -> None:
        session = get_session(layer)
        layer.events.selected_label.connect(self._remember_selection)
        self._selected_ids.append(layer.selected_label)
        self.image_names.clear()
        self.image_names.addItems(list(ranca_jax.open_results(session.image.directory.path)))
        self.image_names.setCurrentText(session.image.name)
        self._listed_directory = session.image.directory.path
        self.buttons["Edit here"].setVisible(session.is_large)
        self.status.setText(_describe_count(session))

    def _remember_selection(self, event: Any) -> None:
        if (label_id := event.source.selected_label) not in (0, self._selected_ids[-1]):
            self._selected_ids.append(label_id)

    def _open_image(self, name: str) -> None:
        self._run_in_worker(
            lambda: build_layers(open_image(self._listed_directory, name)),
            self.review.show_result,
            reloads_layers=True,
        )

    def _segment(self) -> None:
        layers = self.viewer.layers
        candidates = [layers.selection.active, *(layer for layer in layers[::-1] if layer.visible)]
        if not (
            images := [layer for layer in candidates if isinstance(layer, napari.layers.Image)]
        ):
            raise RancaError("there is no image layer: open an image first")
        compute = partial(
            segment_selection,
            select_voxels(images[0], self.viewer.dims, Scope(self.scope.currentText())),
            Path(str(self.output_directory.value)),
            self._progress_reported.emit,
            model=self.model.value,
            fast=self.fast.isChecked(),
            diameter=self.diameter.value() or None,
        )
        self._run_in_worker(compute, self.review.add_layer)

    def _load_box(self, layer: Any, voxel: np.ndarray, then: Callable[[Any], None]) -> None:
        """Load the box around `voxel` for editing, and call `then` with its layer."""
        session = get_session(layer)
        if (box := session.get_box_around(voxel)) == session.box:
            return then(layer)
        self._run_in_worker(
            lambda: build_nuclei_layer(session.load_box(box)),
            lambda layer_data: then(self.review.show_box(layer, layer_data)),
            reloads_layers=True,
        )

    def _edit_here(self) -> None:
        layer = self.review.get_nuclei_layer()
        self._load_box(layer, self.review.get_view_centre(layer), lambda _: None)

    def _step(self, step: int) -> None:
        layer = self.review.get_nuclei_layer()
        session = get_session(layer)

        def start_queue(rows: list[dict[str, Any]]) -> None:
            self._queue_key = session.image_key
            self._queue = rows
            self._queue_index = -1
            self._step(1)

        if self._queue_key != session.image_key:
            return self._run_in_worker(session.find_least_confident, start_queue)
        if self._queue_index + step not in range(len(self._queue)):
            return self.status.setText("There are no more nuclei in this direction.")
        self._queue_index += step
        row = self._queue[self._queue_index]
        self.status.setText(
            f"{self._queue_index + 1} of {len(self._queue)}: nucleus {row['id']}, "
            f"confidence {row['confidence']:.2f}"
        )
        self._load_box(layer, row["voxel"], partial(self.review.focus_on_nucleus, row=row))

    def _merge(self) -> None:
        self.review.merge_selected(self._selected_ids[0])

    def _save(self) -> None:
        self.status.setText(f"Saved {self.review.save_edits():,} changed voxels.")

    def _measure(self) -> None:
        directory = get_session(self.review.get_nuclei_layer()).image.directory.path
        layers = [
            layer
            for layer in self.review.list_nuclei_layers()
            if get_session(layer).image.directory.path == directory
        ]
        sessions = list(map(get_session, layers))

        def measure_and_reload() -> list[LayerData]:
            ranca_jax.measure_corrections(directory, progress=self._progress_reported.emit)
            return [build_nuclei_layer(session.reload()) for session in sessions]

        def show_layers(reloaded: list[LayerData]) -> None:
            for layer, layer_data in zip(layers, reloaded, strict=True):
                self.review.replace_layer(layer, layer_data)
            self.status.setText(_describe_count(get_session(self.review.get_nuclei_layer())))

        self._run_in_worker(measure_and_reload, show_layers, reloads_layers=True)

    def showEvent(self, event: QEvent) -> None:
        self.window().installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Before the window closes, offer to save the edits."""
        if event.type() != QEvent.Type.Close or not self.review.list_unsaved_layers():
            return False
        buttons = QtWidgets.QMessageBox.StandardButton
        answer = QtWidgets.QMessageBox.question(
            self, "RANCA", "Save your corrections?", buttons.Save | buttons.Discard | buttons.Cancel
        )
        if answer == buttons.Save:
            self._call(self._save)
        if answer == buttons.Discard or not self.review.list_unsaved_layers():
            return False
        event.ignore()
        return True
