"""The job that imports nuclei from an existing label file, such as another tool's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ranca_jax.blockwise.input_image import (
    NUCLEAR_SOURCE,
    ImageHeader,
    InputImage,
    get_crop_box,
    is_large,
)
from ranca_jax.blockwise.jobs.ownership import measure_owned_nuclei
from ranca_jax.blockwise.jobs.tile_measurement import remeasure_in_tiles
from ranca_jax.blockwise.labels import IMPORTED_ID_COLUMN
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecorder, Source
from ranca_jax.blockwise.store import BlockResult, merge_slab_results
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, get_relative_box
from ranca_jax.inference.tiling import MAX_WINDOW_VOXELS
from ranca_jax.io.image_source import ImageSource, Volume
from ranca_jax.io.label_files import (
    OUTLINE_SUFFIXES,
    check_shapes_match,
    open_label_item,
    read_labels,
)
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.run_length import RunLengthLabels

_LABEL_SOURCE = "labels"
# The scores of a nucleus that is not in the previous table, which means that the user drew it.
_USER_DRAWN_SCORES = {"confidence": 1.0, "doubt": 0.0, "from_clump": False}
_BLOCK_SHAPE_2D = (1, 4096, 4096)
_BLOCK_SHAPE_3D = (96, 1024, 1024)
_HALO_2D = (0, 256, 256)
_HALO_3D = (16, 96, 96)


def carry_scores(previous_columns: Columns, row_indices: np.ndarray) -> Columns:
    """Return the scores at `row_indices` of a table. The index -1 is a nucleus the user drew."""
    return {
        name: np.r_[previous_columns[name], default][row_indices]
        for name, default in _USER_DRAWN_SCORES.items()
        if name in previous_columns
    }


@dataclass(frozen=True, eq=False)
class ImportJob:
    header: ImageHeader
    layout: Layout
    sources: Mapping[str, Source]  # the label source covers only the layout's crop
    previous_columns: Columns | None = None  # a table sorted by id, whose scores are preserved
    progress_title = "blocks"

    def _check_labels_fit_window(self, runs: RunLengthLabels, window: Box, slab: Box) -> None:
        """Reject a label that extends from `slab` to the window's border: it would count twice."""
        first_voxels = runs.start.T
        last_voxels = first_voxels + np.outer(runs.length - 1, [0, 0, 1])
        window_shape = get_box_shape(window)
        slab_start = get_box_origin(slab) - get_box_origin(window)
        slab_stop = slab_start + get_box_shape(slab)
        crop_start = self.layout.origin - get_box_origin(window)
        crop_stop = crop_start + self.layout.extent
        is_in_slab = ((last_voxels >= slab_start) & (first_voxels < slab_stop)).all(1)
        is_truncated = (
            ((first_voxels == 0) & (crop_start < 0))
            | ((last_voxels + 1 == window_shape) & (crop_stop > window_shape))
        ).any(1)
        if len(np.intersect1d(runs.label_ids[is_in_slab], runs.label_ids[is_truncated])):
            raise RancaError(
                f"a label in the slab at (z, y, x) = {get_box_origin(slab).tolist()} extends "
                f"beyond the block halo of {self.layout.halo} voxels: "
                "--labels must give each nucleus a unique id"
            )

    def _build_extra_columns(self, ids: np.ndarray) -> Columns:
        """Return `ids` as a column, with the score columns that `previous_columns` has."""
        previous = self.previous_columns
        if not previous or not len(previous["id"]):
            return {IMPORTED_ID_COLUMN: ids}
        row_indices = np.searchsorted(previous["id"], ids).clip(0, len(previous["id"]) - 1)
        row_indices[previous["id"][row_indices] != ids] = -1
        return {IMPORTED_ID_COLUMN: ids} | carry_scores(previous, row_indices)

    def _process_slab(self, slab: Box, recorder: ReadRecorder) -> BlockResult:
        crop_box = self.layout.crop_box
        unclipped_window = self.layout.expand_box(slab, self.layout.halo)
        window = tuple(
            slice(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(unclipped_window, crop_box, strict=True)
        )
        labels = recorder.read(_LABEL_SOURCE, get_relative_box(window, crop_box))
        if labels.dtype.kind == "f" and (labels != labels.round()).any():
            raise RancaError(
                f"the labels contain fractions, such as {labels[labels != labels.round()][0]:g}: "
                "give a label image with an integer id for each nucleus"
            )
        runs = RunLengthLabels.from_labels(
            labels if labels.max() < 2**31 else renumber_labels(labels)
        )
        self._check_labels_fit_window(runs, window, slab)
        ids, id_indices = np.unique(labels[tuple(runs.start)].astype(np.int64), return_inverse=True)
        return measure_owned_nuclei(
            self.header,
            recorder.read(NUCLEAR_SOURCE, window),
            runs._replace(label_ids=id_indices + 1),
            self._build_extra_columns(np.r_[0, ids]),
            window,
            slab,
        )

    def process_block(self, index: int, recorder: ReadRecorder) -> BlockResult:
        results = (self._process_slab(slab, recorder) for slab in self.layout.iter_slabs(index))
        return merge_slab_results([remeasure_in_tiles(result, recorder) for result in results])


def create_import_job(image: InputImage, path: Path, previous_columns: Columns | None) -> ImportJob:
    """Create the job that imports the labels in `path`, which must cover the crop of `image`.

    A large label image is read lazily in blocks. Anything else is loaded as a single block.
    """
    header = image.header
    crop_box = get_crop_box(header.shape, image.options)
    origin = tuple(get_box_origin(crop_box).tolist())
    extent = get_box_shape(crop_box)
    if is_large(extent) and path.suffix.lower() not in OUTLINE_SUFFIXES:
        labels = open_label_item(path).get_channel(0)
        max_block_shape = _BLOCK_SHAPE_2D if header.is_2d else _BLOCK_SHAPE_3D
        block_shape = tuple(map(min, max_block_shape, extent, strict=True))
        layout = Layout(
            header.shape,
            origin,
            extent,
            block_shape,
            halo=_HALO_2D if header.is_2d else _HALO_3D,
            slab_planes=max(int(MAX_WINDOW_VOXELS / math.prod(block_shape[1:])), 1),
        )
    else:
        labels = Volume(ImageSource(read_labels(path, extent), "ZYX"), name=str(path))
        layout = Layout(header.shape, origin, extent, block=extent, slab_planes=extent[0])
    check_shapes_match(path, labels.shape, Path(image.item.source_name), extent)
    sources = {
        NUCLEAR_SOURCE: image.sources[NUCLEAR_SOURCE],
        _LABEL_SOURCE: image.create_source(labels, _LABEL_SOURCE),
    }
    return ImportJob(header, layout, sources, previous_columns)
