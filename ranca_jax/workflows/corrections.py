"""Bring an image's stored nuclei up to date with its edited label image and saved corrections."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ranca_jax.blockwise.corrections.blocks import (
    SHOWN_COLUMN,
    BlockCorrector,
    expand_halo,
    measure_resolved_nuclei,
)
from ranca_jax.blockwise.corrections.edits import Edits, ShownNuclei
from ranca_jax.blockwise.corrections.resolve import resolve_edits
from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, is_large
from ranca_jax.blockwise.labels import BlockwiseLabels, iter_table_chunks
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.store import DiskStore
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, get_relative_box
from ranca_jax.io.atomic import remove_path
from ranca_jax.io.fingerprints import compute_file_digest
from ranca_jax.io.label_files import (
    check_integer_ids,
    check_shapes_match,
    open_label_item,
    read_label_values,
)
from ranca_jax.io.write import tiff_images, zarr_images
from ranca_jax.io.write.output import Output
from ranca_jax.measurement.nuclei import Columns, concatenate_tables, get_voxel_counts
from ranca_jax.options import FILTER_OPTIONS, parse_options
from ranca_jax.results.corrections import CorrectionChunks
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.results.stored import StoredImage
from ranca_jax.workflows.image_processor import ImageProcessor

_CORRECTED_NOTE = "the nuclei were corrected after segmentation"
# A label image does not hold the scores, so they are copied from the previous table.
_CARRIED_COLUMNS = ("id", "confidence", "doubt", "from_clump", "area_px", "volume_px")
log = logging.getLogger(__name__)


def _find_modified_label_file(image: StoredImage) -> Path | None:
    """Return the label image that is not as ranca wrote it, if there is one."""
    outputs = (tiff_images.LABELS, zarr_images.LABELS)
    paths = filter(None, (image.find_output(output.suffix) for output in outputs))
    return next((path for path in paths if not image.is_output_unmodified(path)), None)


def _is_measured(image: StoredImage, modified_path: Path) -> bool:
    """Return whether the stored nuclei already include the edits in the file `modified_path`."""
    record = image.record
    digest = record.plan and record.plan.label_file_digest
    # A file that is saved again after it was archived is a new edit, even with the same content.
    was_archived = record.summary and record.correction_count and not record.keeps_edited_labels
    return bool(digest) and not was_archived and digest == compute_file_digest(modified_path)


def has_unmeasured_corrections(image: StoredImage) -> bool:
    """Return whether `image` has saved corrections or label edits that its tables lack."""
    if CorrectionChunks.for_image(image).boxes:
        return True
    path = _find_modified_label_file(image)
    return path is not None and not _is_measured(image, path)


def _open_label_file(path: Path, image: StoredImage, shape: tuple[int, ...]) -> Callable:
    """Return a function that reads the ids in a box of the file `path`, which must have `shape`."""
    labels = open_label_item(path).get_channel(0) if is_large(shape) else read_label_values(path)
    check_shapes_match(path, labels.shape, Path(image.record.input_filename), shape)

    def read_ids(box: Box) -> np.ndarray:
        ids = labels[box]
        check_integer_ids(ids, path)
        return ids if ids.dtype.kind == "u" else ids.astype(np.int64).clip(0)

    return read_ids


@dataclass(frozen=True)
class _Correction:
    """One update of an image's stored nuclei.

    Attributes:
        processor: the image, whose lock the caller holds.
        result: its stored nuclei.
        edited_path: its label image, if that was edited after it was last measured.
        previous_table: if the nuclei were just imported from the label image, their earlier table.
    """

    processor: ImageProcessor
    result: SegmentationResult
    edited_path: Path | None
    previous_table: Columns | None

    @cached_property
    def chunks(self) -> CorrectionChunks:
        return CorrectionChunks.for_image(self.processor.stored_image)

    @cached_property
    def shown(self) -> ShownNuclei:
        """The stored nuclei, as the label image showed them before it was edited."""
        record = self.processor.state.record
        nuclei = self.result.unfiltered_nuclei
        if self.previous_table is not None:
            return ShownNuclei(nuclei)
        if record.keeps_edited_labels:
            return ShownNuclei(nuclei.apply_filters(lambda table: {"": ~table[SHOWN_COLUMN]}))
        filters = {name: record.settings[name] for name in FILTER_OPTIONS & record.settings.keys()}
        return ShownNuclei(replace(self.result, options=parse_options(**filters)).nuclei)

    def find_edits(self) -> Edits:
        layout = self.shown.labels.layout
        if self.edited_path is None:
            return self.shown.find_edits(self.chunks.boxes, self.chunks.apply)
        read_ids = _open_label_file(self.edited_path, self.processor.stored_image, layout.extent)
        blocks = map(layout.get_block_box, range(len(layout)))
        edits = self.shown.find_edits(
            (get_relative_box(box, layout.crop_box) for box in blocks),
            lambda box, _: self.chunks.apply(box, read_ids(box)),
        )
        if self.previous_table is None:
            return edits
        # The labels from before the edit are unknown, so only a change of size reveals an edit.
        return edits._replace(
            label_ids=np.union1d(edits.label_ids, self._find_resized_ids(self.previous_table)),
            block_indices=set(self.shown.labels.occupied_blocks),
        )

    def _find_resized_ids(self, previous_table: Columns) -> list[int]:
        def list_sizes(table: Columns) -> set[tuple[int, int]]:
            return set(zip(table["id"].tolist(), get_voxel_counts(table).tolist(), strict=True))

        previous_sizes = list_sizes(previous_table)
        tables = iter_table_chunks(self.shown.labels)
        return [id_ for table in tables for id_, _ in list_sizes(table) - previous_sizes]

    def store_nuclei(self, edits: Edits) -> None:
        """Write the corrected blocks, and make them the image's stored nuclei."""
        processor = self.processor
        state = processor.state
        header = self.result.header
        layout = self.shown.labels.layout
        affected = self.shown.load_affected_nuclei(edits)
        sizes = get_voxel_counts(self.result.sample_rows())
        typical_size = float(np.median(sizes)) if len(sizes) else np.inf
        nuclei = resolve_edits(
            affected.intervals, affected.shown_ids, edits.intervals, layout.shape, typical_size
        )
        ids = self.shown.assign_ids(nuclei, affected)
        additions = measure_resolved_nuclei(
            header,
            layout,
            nuclei,
            ids,
            affected,
            lambda box: processor.input_image.sources[NUCLEAR_SOURCE][box],
        )
        added_count = sum(slab.nucleus_count for slabs in additions.values() for slab in slabs)
        layout = expand_halo(layout, additions)
        revision = state.record.correction_count + 1
        store = DiskStore(state.get_corrected_block_directory(revision), layout)
        remove_path(store.directory)
        corrector = BlockCorrector(self.shown, affected.ids, additions, store, revision)
        written = processor.executor.map(BlockCorrector.write_block, corrector, range(len(layout)))
        for done_count, _ in enumerate(written, 1):
            processor.progress("corrections", done_count, len(layout))

        path = self.edited_path
        matches_file = (
            path is not None
            and path.is_file()  # a Zarr store's other pyramid levels would lack the edits
            and not (self.chunks.boxes or nuclei.remnant_count)
            and added_count == len(ids)
            and bool(((nuclei.label_ids == ids) | (nuclei.label_ids == 0)).all())
        )
        if len(edits.label_ids):
            header = replace(header, notes=tuple(dict.fromkeys([*header.notes, _CORRECTED_NOTE])))
            log.warning(
                "%s was edited: before any filter, the corrections change its count by %+d",
                state.record.name,
                added_count - len(affected.ids),
            )
        if nuclei.remnant_count:
            log.warning("fragments left by erasing are not counted (%d)", nuclei.remnant_count)
        digest = compute_file_digest(path) if path else f"correction {revision}"
        state.commit_corrections(header, layout, digest, matches_file)


def _import_label_image(processor: ImageProcessor) -> tuple[SegmentationResult, Columns]:
    """Store the nuclei of an image that has no blocks. Return them, and its previous table."""
    image = processor.stored_image
    if image.label_path is None:
        raise RancaError(f"{image.name} has no stored labels: run `ranca segment` again")
    processor.state.release_edited_labels()
    previous_table = concatenate_tables(
        [
            {name: chunk[name] for name in _CARRIED_COLUMNS if name in chunk}
            for chunk in image.iter_column_chunks()
        ]
    )
    return processor.import_labels(image.label_path, previous_table), previous_table


def _has_hidden_nuclei(nuclei: BlockwiseLabels) -> bool:
    """Return whether any of `nuclei` is missing from the label image that the user edited."""
    return not all(table[SHOWN_COLUMN].all() for table in iter_table_chunks(nuclei))


def load_corrected_nuclei(
    processor: ImageProcessor, publisher: OutputPublisher, outputs: Sequence[Output]
) -> SegmentationResult:
    """Return an image's stored nuclei, after applying its corrections; a `NucleusUpdater`.

    An edited label image stays in place while it has every counted nucleus under its id in the
    table. Otherwise it is archived, so that it is written again.
    """
    state = processor.state
    image = processor.stored_image
    modified_path = _find_modified_label_file(image)
    edited_path = (
        modified_path if modified_path and not _is_measured(image, modified_path) else None
    )
    result = processor.load_stored_result()
    previous_table = None
    if result is None:
        result, previous_table = _import_label_image(processor)
    correction = _Correction(processor, result, edited_path, previous_table)
    if edited_path or correction.chunks.boxes:
        edits = correction.find_edits()
        if previous_table is None or len(edits.label_ids):
            for path in {*map(publisher.get_path, outputs)} - {modified_path}:
                publisher.manifest.check_replaceable(path.name)  # before the nuclei change
            correction.store_nuclei(edits)
            processor.clear_block_caches()
            result = processor.load_stored_result()
            assert result
    record = state.record
    if record.keeps_edited_labels and (not modified_path or _has_hidden_nuclei(result.nuclei)):
        state.release_edited_labels()
    if modified_path and record.correction_count and not record.keeps_edited_labels:
        archive_path = state.archive_output(modified_path.name)
        log.warning(
            "%s is written again to match the table, and your version is kept as %s",
            modified_path.name,
            archive_path,
        )
    return result
