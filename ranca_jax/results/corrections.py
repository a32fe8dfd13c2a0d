"""Corrections that are saved and not yet measured, stored as one file for each edited chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import (
    Box,
    Shape,
    boxes_overlap,
    get_box_origin,
    get_box_shape,
    get_relative_box,
    make_box,
)
from ranca_jax.io.atomic import atomic_write, create_directory, wrap_write_errors
from ranca_jax.results.image_state import ImageState
from ranca_jax.results.records import ImageRecord
from ranca_jax.results.stored import StoredImage

_CHUNK_SHAPE = (16, 256, 256)  # part of the stored format
_UNEDITED = -1


def _intersect_boxes(first: Box, second: Box) -> Box:
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


@dataclass(frozen=True)
class CorrectionChunks:
    """The edited voxels of a label image. Boxes are in the label image's coordinates.

    A file is named after its chunk's first voxel. Its array `ids` has the new id of each edited
    voxel, and -1 elsewhere.
    """

    directory: Path
    shape: Shape  # of the label image

    @classmethod
    def for_image(cls, image: StoredImage) -> CorrectionChunks:
        state = ImageState(image.directory, image.record)
        return cls(state.correction_chunk_directory, get_box_shape(image.crop_box))

    def _get_chunk_box(self, origin: Sequence[int]) -> Box:
        full_box = make_box((0, 0, 0), self.shape)
        return _intersect_boxes(make_box(tuple(origin), _CHUNK_SHAPE), full_box)

    def _get_path(self, chunk_box: Box) -> Path:
        return self.directory / "{}-{}-{}.npz".format(*get_box_origin(chunk_box))

    @cached_property
    def boxes(self) -> list[Box]:
        """The chunks that had a file when this was first accessed."""
        paths = sorted(self.directory.glob("[0-9]*.npz"))
        return [self._get_chunk_box(list(map(int, path.stem.split("-")))) for path in paths]

    def _load_chunk(self, chunk_box: Box) -> np.ndarray:
        if not (path := self._get_path(chunk_box)).exists():
            return np.full(get_box_shape(chunk_box), _UNEDITED, np.int64)
        with wrap_read_errors(path), path.open("rb") as file, np.load(file) as arrays:
            return arrays["ids"].reshape(get_box_shape(chunk_box))

    def apply(self, box: Box, labels: np.ndarray) -> np.ndarray:
        """Return the (z, y, x) `labels` of `box` with the edits applied, in a type that fits."""
        result = labels
        for chunk_box in self.boxes:
            if boxes_overlap(chunk_box, box):
                overlap = _intersect_boxes(chunk_box, box)
                ids = self._load_chunk(chunk_box)[get_relative_box(overlap, chunk_box)]
                dtype = np.promote_types(result.dtype, np.min_scalar_type(max(ids.max(), 0)))
                result = result.astype(dtype, copy=result is labels)
                target = result[get_relative_box(overlap, box)]
                np.copyto(target, ids, "unsafe", where=ids != _UNEDITED)
        return result

    def save(self, box: Box, labels: np.ndarray, is_edited: np.ndarray) -> None:
        """Store the (z, y, x) `labels` of `box` where `is_edited`, on top of the earlier edits."""
        axis_origins = (
            range(axis_slice.start // length * length, axis_slice.stop, length)
            for axis_slice, length in zip(box, _CHUNK_SHAPE, strict=True)
        )
        for chunk_box in map(self._get_chunk_box, product(*axis_origins)):
            overlap = _intersect_boxes(chunk_box, box)
            source_box = get_relative_box(overlap, box)
            if is_edited[source_box].any():
                ids = self._load_chunk(chunk_box)
                target = ids[get_relative_box(overlap, chunk_box)]
                np.copyto(target, labels[source_box], "unsafe", where=is_edited[source_box])
                create_directory(self.directory)
                with atomic_write(self._get_path(chunk_box)) as temporary_path:
                    np.savez_compressed(temporary_path, ids=ids)


def read_corrected_labels(image: StoredImage, box: Box) -> np.ndarray:
    """Return the labels in a (z, y, x) `box` of the label image, with the saved corrections."""
    return CorrectionChunks.for_image(image).apply(box, np.asarray(image.labels.volume[box]))


def _get_label_version(record: ImageRecord) -> tuple:
    """Return a value that changes whenever ranca writes the label image again."""
    outputs = record.outputs.items()
    digests = {name: output.digest for name, output in outputs if "_labels." in name}
    return record.correction_count, digests


def _parse_box(image: StoredImage, labels: np.ndarray, origin: Sequence[int] | None) -> Box:
    shape = image.labels.shape
    if labels.dtype.kind not in "iu" or labels.min(initial=0) < 0:
        raise RancaError(f"labels must be integers of 0 or more, and these are {labels.dtype}")
    start = np.zeros(len(shape), int) if origin is None else np.asarray(origin)
    if (
        (origin is None and labels.shape != shape)
        or not labels.ndim == start.size == len(shape)
        or start.dtype.kind not in "iu"
        or (start < 0).any()
        or (start + labels.shape > shape).any()
    ):
        raise RancaError(
            f"labels of shape {labels.shape} at the origin {origin} do not fit the label image of "
            f"{image.name}, whose shape is {shape}: give all of it, or a box and its first voxel"
        )
    return make_box((0, *start)[-3:], (1, *labels.shape)[-3:])


def save_corrections(
    image: StoredImage,
    labels: ArrayLike,
    origin: Sequence[int] | None = None,
    *,
    where: ArrayLike | None = None,
) -> int:
    """Save corrected labels. They count once `measure_corrections` or `measure` has run.

    Only the chunks that changed are written, and the label image itself is not touched.

    Args:
        image: an image of `open_results`.
        labels: its corrected label image, or a box of it, as (y, x) or (z, y, x) integers.
        origin: for a box, the index of its first voxel in the label image.
        where: a mask of the voxels to save; by default those that differ from the saved labels.

    Returns:
        The number of voxels that were saved.

    Raises:
        RancaError: if `labels` does not fit, or the label image was rewritten after `image` was
            opened.
    """
    if not isinstance(image, StoredImage):
        raise RancaError(f"image must be an image of open_results, not {image!r}")
    labels = np.asarray(labels)
    box = _parse_box(image, labels, origin)
    if where is not None and np.shape(where) != labels.shape:
        raise RancaError(f"where has shape {np.shape(where)}, and labels has shape {labels.shape}")
    labels = labels.reshape(get_box_shape(box))
    with (
        wrap_write_errors(image.directory.path),
        ImageState.lock(image.directory, image.name) as state,
    ):
        if _get_label_version(state.record) != _get_label_version(image.record):
            raise RancaError(
                f"the labels of {image.name} were written again after they were opened, so their "
                "ids may differ: open them again, and repeat the corrections"
            )
        is_edited = (
            labels != read_corrected_labels(image, box)
            if where is None
            else np.asarray(where, bool).reshape(labels.shape)
        )
        CorrectionChunks.for_image(image).save(box, labels, is_edited)
    return int(is_edited.sum())
