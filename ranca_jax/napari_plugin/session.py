"""The link from a labels layer to the stored result that it shows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ranca_jax
from ranca_jax.blockwise.input_image import is_large
from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, make_box
from ranca_jax.io.write.tables import NUCLEI_PARQUET
from ranca_jax.results.corrections import read_corrected_labels
from ranca_jax.results.stored import StoredImage

SESSION_KEY = "ranca_session"  # in a layer's metadata
_EDIT_SHAPE_2D = (1, 2048, 2048)
_EDIT_SHAPE_3D = (48, 512, 512)
_MAX_REVIEWED_COUNT = 1000
_POSITION_COLUMNS = ("z_px", "y_px", "x_px")


@dataclass(eq=False)
class Session:
    """One image's labels in a layer. Boxes are (z, y, x), in the label image's coordinates.

    Attributes:
        image: the result.
        transform: the napari arguments, such as `scale`, that position the full label image. They
            may have more axes than it has, and then the leading ones have length 1.
        box: the part that the layer holds for editing; None for a read-only overview.
        saved_labels: the content of the layer when it was last loaded or saved.
    """

    image: StoredImage
    transform: dict[str, Any]
    box: Box | None = None
    saved_labels: np.ndarray | None = None

    def __deepcopy__(self, memo: dict) -> Self:
        return replace(self)  # napari copies the metadata of a layer that is duplicated

    @property
    def image_key(self) -> tuple:
        """Equal for all sessions of one image."""
        return self.image.directory.path, self.image.name

    @property
    def full_box(self) -> Box:
        return make_box((0, 0, 0), get_box_shape(self.image.crop_box))

    @property
    def is_large(self) -> bool:
        """Whether the label image is edited one box at a time."""
        return is_large(get_box_shape(self.full_box))

    def to_layer_axes(self, values_zyx: Any, fill_value: int) -> np.ndarray:
        """Drop z, or prepend `fill_value`, to get a value for each axis of the layer."""
        ndim = len(self.transform["scale"])
        return np.r_[np.full(ndim, fill_value), values_zyx][-ndim:]

    def get_box_around(self, centre_zyx: np.ndarray) -> Box:
        """Return the box to edit around a voxel: all of a small image."""
        if not self.is_large:
            return self.full_box
        image_shape = get_box_shape(self.full_box)
        shape = np.minimum(_EDIT_SHAPE_2D if image_shape[0] == 1 else _EDIT_SHAPE_3D, image_shape)
        return make_box(np.clip(centre_zyx - shape // 2, 0, image_shape - shape), shape)

    def load_box(self, box: Box) -> Session:
        """Return a session that holds the labels in `box`, with the saved corrections."""
        labels = read_corrected_labels(self.image, box)
        labels = labels.astype(np.promote_types(labels.dtype, np.uint32), copy=False)
        layer_shape = self.to_layer_axes(labels.shape, 1)
        return replace(self, box=box, saved_labels=labels.reshape(layer_shape))

    def reload(self) -> Session:
        """Return a session with the same box of the image's current results."""
        image = ranca_jax.open_results(self.image.directory.path)[self.image.name]
        session = Session(image, self.transform)
        return session.load_box(self.box) if self.box else session

    def check_inside_box(self, indices: tuple[np.ndarray, ...]) -> None:
        """Raise if the voxels at `indices` of the layer may continue outside the box."""
        assert self.box
        for axis_indices, inner, outer in zip(
            indices[::-1], self.box[::-1], self.full_box[::-1], strict=False
        ):
            is_cut_low = inner.start > 0 and axis_indices.min() == 0
            is_cut_high = (
                inner.stop < outer.stop and inner.start + axis_indices.max() + 1 == inner.stop
            )
            if is_cut_low or is_cut_high:
                raise RancaError(
                    "this nucleus extends beyond the box that is loaded: centre the view on it, "
                    "and press Edit here"
                )

    def has_unsaved_edits(self, labels: Any) -> bool:
        return self.saved_labels is not None and not np.array_equal(labels, self.saved_labels)

    def save(self, labels: np.ndarray) -> int:
        """Save the edits in the layer's `labels`, and return the number of changed voxels."""
        assert self.box and self.saved_labels is not None
        ndim = self.image.labels.ndim
        shape = get_box_shape(self.box)[-ndim:]
        voxel_count = ranca_jax.save_corrections(
            self.image,
            labels.reshape(shape),
            get_box_origin(self.box)[-ndim:].tolist(),
            where=(labels != self.saved_labels).reshape(shape),
        )
        self.saved_labels = labels.copy()
        return voxel_count

    def read_features(self) -> Any:
        """Return the rows of the nuclei in the box, as a data frame for a labels layer."""
        assert self.box
        path = self.image.find_output(NUCLEI_PARQUET.suffix)
        if self.is_large and path:
            from pyarrow.parquet import read_table

            starts = get_box_origin(self.box) + get_box_origin(self.image.crop_box) - 0.5
            ranges = zip(_POSITION_COLUMNS, starts, starts + get_box_shape(self.box), strict=True)
            filters = [
                condition
                for name, start, stop in list(ranges)[-self.image.labels.ndim :]
                for condition in ((name, ">=", start), (name, "<", stop))
            ]
            with wrap_read_errors(path):
                table = read_table(path, filters=filters)
        else:
            table = self.image.table
        return table.rename_columns({"id": "index"}).to_pandas()

    def find_least_confident(self) -> list[dict[str, Any]]:
        """Return the rows of the least confident nuclei, each with its (z, y, x) `voxel`."""
        names = ("id", "confidence", *_POSITION_COLUMNS)
        tables: list[pa.Table] = []
        for batch in self.image.iter_record_batches(names):
            if "confidence" not in batch.schema.names:
                raise RancaError(f"{self.image.name} has imported labels, which have no confidence")
            table = pa.concat_tables([*tables, pa.table(batch)])
            order = [("confidence", "ascending"), ("id", "ascending")]
            tables = [table.take(pc.select_k_unstable(table, _MAX_REVIEWED_COUNT, order))]
        origin = get_box_origin(self.image.crop_box)
        return [
            row | {"voxel": np.rint([row.get(name, 0) for name in _POSITION_COLUMNS]) - origin}
            for row in tables[0].to_pylist()
        ]
