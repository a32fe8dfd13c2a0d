"""The actions on the layers of a result in a napari viewer. Call them on the main thread."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.geometry import get_box_origin, get_box_shape
from ranca_jax.napari_plugin import editing
from ranca_jax.napari_plugin.layers import RESULT_KEY, LayerData
from ranca_jax.napari_plugin.pyramid import has_overview
from ranca_jax.napari_plugin.session import SESSION_KEY, Session

_MARKER_LAYER_NAME = "current nucleus"
_DEFAULT_DIAMETER_PX = 20
_REVIEW_FIELD_DIAMETERS = 8  # the height of the view around a nucleus
_INITIAL_FIELD_PX = 512  # the height of the first view of an image that has no overview


def get_session(layer: Any) -> Session:
    return layer.metadata[SESSION_KEY]


@dataclass(frozen=True)
class Review:
    viewer: Any

    def list_nuclei_layers(self, session: Session | None = None) -> list[Any]:
        """Return the layers that have a session, or only those of the image of `session`."""
        layers = [layer for layer in self.viewer.layers if SESSION_KEY in layer.metadata]
        return [
            layer
            for layer in layers
            if session is None or get_session(layer).image_key == session.image_key
        ]

    def get_nuclei_layer(self) -> Any:
        """Return the selected or else the top layer of nuclei; for an overview, its box if any."""
        if not (layers := self.list_nuclei_layers()):
            raise RancaError("there are no nuclei: open a result directory, or segment a layer")
        active = self.viewer.layers.selection.active
        layer = active if active in layers else layers[-1]
        if get_session(layer).box:
            return layer
        siblings = self.list_nuclei_layers(get_session(layer))
        return next((other for other in siblings if get_session(other).box), layer)

    def list_unsaved_layers(self) -> list[Any]:
        layers = self.list_nuclei_layers()
        return [layer for layer in layers if get_session(layer).has_unsaved_edits(layer.data)]

    def save_edits(self) -> int:
        """Save the edits of all layers, and return the number of changed voxels."""
        return sum(get_session(layer).save(layer.data) for layer in self.list_unsaved_layers())

    def add_layer(self, layer_data: LayerData) -> Any:
        data, arguments, layer_type = layer_data
        return getattr(self.viewer, f"add_{layer_type}")(data, **arguments)

    def show_result(self, layers: list[LayerData]) -> None:
        """Replace the layers of any earlier result with `layers`, from `build_layers`."""
        for layer in [layer for layer in self.viewer.layers if RESULT_KEY in layer.metadata]:
            self.viewer.layers.remove(layer)
        *_, nuclei_layer = added_layers = list(map(self.add_layer, layers))
        self.viewer.canvas.overlays.scale_bar.visible = True
        self.viewer.reset_view()
        if added_layers[0].multiscale and not has_overview(layers[0][0]):
            centre = np.array(get_box_shape(get_session(nuclei_layer).full_box)) // 2
            self._centre_view(nuclei_layer, centre, _INITIAL_FIELD_PX)

    def replace_layer(self, layer: Any, layer_data: LayerData) -> None:
        """Load new content into a layer of nuclei, which keeps its display settings."""
        data, arguments, _ = layer_data
        layer.metadata.update(arguments["metadata"])
        layer.data = data
        if get_session(layer).box:
            layer.translate = arguments["translate"]
            layer.features = arguments["features"]

    def show_box(self, layer: Any, layer_data: LayerData) -> Any:
        """Show a box for editing, in place of the box or overview `layer`. Return its layer."""
        if get_session(layer).box:
            self.replace_layer(layer, layer_data)
            return layer
        layer.visible = False  # otherwise a deleted nucleus would still be seen
        layer_data[1]["metadata"] = layer.metadata | layer_data[1]["metadata"]
        return self.add_layer(layer_data)

    def _get_layer_origin(self, layer: Any) -> np.ndarray:
        box = get_session(layer).box
        return get_box_origin(box) if box else np.zeros(3, int)

    def get_view_centre(self, layer: Any) -> np.ndarray:
        """Return the (z, y, x) voxel of the label image that is at the centre of the canvas."""
        dims = self.viewer.dims
        point = np.array(dims.point)
        point[list(dims.displayed)] = self.viewer.scene.camera.center[-dims.ndisplay :]
        voxel = np.r_[0, np.rint(layer.world_to_data(point))][-3:]
        return voxel.astype(int) + self._get_layer_origin(layer)

    def _centre_view(self, layer: Any, voxel_zyx: np.ndarray, field_px: float) -> np.ndarray:
        """Show `field_px` pixels around a voxel of the label image. Return its world position."""
        viewer = self.viewer
        layer_voxel = get_session(layer).to_layer_axes(voxel_zyx - self._get_layer_origin(layer), 0)
        position = np.array(layer.data_to_world(layer_voxel))
        viewer.dims.set_point(range(viewer.dims.ndim)[-layer.ndim :], position)
        viewer.scene.camera.center = np.array(viewer.dims.point)[list(viewer.dims.displayed)]
        viewer.scene.camera.zoom = min(viewer.canvas.size) / (field_px * abs(layer.scale[-1]))
        return position

    def focus_on_nucleus(self, layer: Any, row: dict[str, Any]) -> None:
        """Centre, circle and select the nucleus of a row of `Session.find_least_confident`."""
        diameter_px = get_session(layer).image.summary.get("diameter_px") or _DEFAULT_DIAMETER_PX
        position = self._centre_view(layer, row["voxel"], _REVIEW_FIELD_DIAMETERS * diameter_px)
        layers = self.viewer.layers
        if _MARKER_LAYER_NAME in layers:
            layers.remove(_MARKER_LAYER_NAME)
        # The marker's scale is the layer's, so that it does not change the steps of the sliders.
        self.viewer.add_points(
            [np.zeros(layer.ndim)],
            name=_MARKER_LAYER_NAME,
            metadata={RESULT_KEY: None},
            translate=position,
            scale=layer.scale,
            units=layer.units,
            size=2 * diameter_px,
            face_color="transparent",
            border_color="yellow",
            border_width=0.02,
        )
        layers.selection.active = layer
        layer.selected_label = row["id"]

    def _get_editable_layer(self) -> Any:
        layer = self.get_nuclei_layer()
        if not get_session(layer).box:
            raise RancaError("the overview cannot be edited: zoom in, and press Edit here")
        return layer

    def _find_nucleus(self, layer: Any, label_id: int) -> editing.Indices:
        indices = editing.find_nucleus(layer.data, label_id)
        get_session(layer).check_inside_box(indices)
        return indices

    def delete_selected(self) -> None:
        layer = self._get_editable_layer()
        layer.data_setitem(self._find_nucleus(layer, layer.selected_label), 0)

    def split_selected(self) -> None:
        """Extend the line that was erased in the current plane through the selected nucleus."""
        layer = self._get_editable_layer()
        dims = self.viewer.dims
        _, *parts = editing.find_split_parts(
            self._find_nucleus(layer, layer.selected_label),
            np.rint(layer.world_to_data(dims.point)),
            tuple(axis - (dims.ndim - layer.ndim) for axis in dims.displayed[-2:]),
        )
        with layer.block_history():
            for label_id, indices in enumerate(parts, int(layer.data.max()) + 1):
                layer.data_setitem(indices, label_id)

    def merge_selected(self, other_id: int) -> None:
        """Join the selected nucleus with its neighbour `other_id`."""
        layer = self._get_editable_layer()
        other = self._find_nucleus(layer, other_id)
        bridge = editing.find_bridge(self._find_nucleus(layer, layer.selected_label), other)
        layer.data_setitem(tuple(np.hstack([other, bridge])), layer.selected_label)

    def start_new_nucleus(self) -> None:
        layer = self._get_editable_layer()
        self.viewer.layers.selection.active = layer
        layer.selected_label = int(layer.data.max()) + 1
        layer.mode = "paint"
