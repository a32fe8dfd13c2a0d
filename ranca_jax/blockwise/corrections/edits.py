"""Finding the edited voxels, the stored nuclei that they affect, and ids for the new nuclei."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ranca_jax.blockwise.corrections.intervals import Intervals
from ranca_jax.blockwise.corrections.resolve import ResolvedNuclei
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, make_box
from ranca_jax.io.label_files import IGNORED_IN_16_BITS
from ranca_jax.measurement.nuclei import Columns, concatenate_tables, select_rows
from ranca_jax.run_length import RunLengthLabels

_COMPARED_PLANE_COUNT = 16  # at once, which bounds the memory

# Takes a box relative to the crop and the labels that were shown in it; returns the edited labels.
EditedLabelReader = Callable[[Box, np.ndarray], np.ndarray]


class Edits(NamedTuple):
    """The difference between the edited label image and the stored nuclei.

    Attributes:
        intervals: the changed voxels with their new ids, in image coordinates.
        label_ids: the ids that lost or gained a voxel.
        block_indices: the blocks whose nuclei may be affected.
    """

    intervals: Intervals
    label_ids: np.ndarray
    block_indices: set[int]


class AffectedNuclei(NamedTuple):
    """Stored nuclei that an edit may change. Each array has an entry per nucleus.

    Attributes:
        intervals: their voxels. The value k belongs to entry k - 1.
        columns: their rows of the table.
        shown_ids: their ids in the label image; 0 for a hidden one.
        ids: their permanent ids.
    """

    intervals: Intervals
    columns: Columns
    shown_ids: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class ShownNuclei:
    """All stored nuclei, of which the label image showed those that `labels` selects."""

    labels: BlockwiseLabels

    @cached_property
    def _hidden_id_offsets(self) -> np.ndarray:
        labels = self.labels
        hidden_counts = labels.block_counts - labels.selected_counts
        return labels.count + hidden_counts.cumsum(dtype=np.int64) - hidden_counts

    def get_permanent_ids(self, index: int) -> np.ndarray:
        """Return a unique id for each row of block `index`: the shown id, if it has one."""
        if self.labels.imported_id_store:
            return self.labels.get_imported_ids(index)
        ids = self.labels.get_ids(index)
        return np.where(ids > 0, ids, self._hidden_id_offsets[index] + (ids == 0).cumsum())

    def _iter_shown_labels(self, box: Box) -> Iterator[tuple[Box, np.ndarray]]:
        rasterize = self.labels.create_rasterizer(box)
        for z in range(box[0].start, box[0].stop, _COMPARED_PLANE_COUNT):
            slab = (slice(z, min(z + _COMPARED_PLANE_COUNT, box[0].stop)), *box[1:])
            yield slab, rasterize(slab, self.labels.id_dtype)

    def find_edits(self, boxes: Iterable[Box], read_edited: EditedLabelReader) -> Edits:
        """Compare the shown and the edited labels in disjoint `boxes`, relative to the crop."""
        layout = self.labels.layout
        changed_runs = [RunLengthLabels.create_empty()]
        label_ids = [np.zeros(0, np.int64)]
        block_indices: set[int] = set()
        for box, shown in chain.from_iterable(map(self._iter_shown_labels, boxes)):
            edited = read_edited(box, shown)
            if not (is_changed := edited != shown).any():
                continue
            # Runs encode only positive 32-bit values, so encode each new id by its rank.
            new_ids, ranks = np.unique(edited[is_changed].astype(np.int64), return_inverse=True)
            codes = np.zeros(shown.shape, np.int32)
            codes[is_changed] = ranks + 1
            origin = get_box_origin(box) + layout.origin
            runs = RunLengthLabels.from_labels(codes).translate(origin)
            changed_runs.append(runs._replace(label_ids=new_ids[runs.label_ids - 1]))
            label_ids += [new_ids, np.unique(shown[is_changed]).astype(np.int64)]
            # A painted voxel also joins a nucleus that it only touches.
            dilated_box = make_box(origin - 1, np.add(get_box_shape(box), 2))
            block_indices.update(self.labels.find_blocks_near(dilated_box))
        intervals = Intervals.from_runs(RunLengthLabels.concatenate(changed_runs), layout.shape)
        return Edits(intervals, np.setdiff1d(np.concatenate(label_ids), 0), block_indices)

    def load_affected_nuclei(self, edits: Edits) -> AffectedNuclei:
        """Load the nuclei whose ids were edited, and the hidden ones that were painted over."""
        labels = self.labels
        shape = labels.layout.shape
        block_runs = []
        tables = []
        id_pairs = []
        nucleus_count = 0
        for index in sorted(edits.block_indices) or [0]:
            shown_ids = labels.get_ids(index)
            runs = labels.store.load_runs(index)
            intervals = Intervals.from_runs(runs, shape)
            overlapped_indices, _ = edits.intervals.find_overlaps(intervals.starts, intervals.stops)
            is_affected = np.isin(shown_ids, edits.label_ids)
            is_affected[intervals.values[overlapped_indices] - 1] = True
            runs = runs.select_runs(is_affected[runs.label_ids - 1])
            numbers = nucleus_count + is_affected.cumsum()
            block_runs.append(runs._replace(label_ids=numbers[runs.label_ids - 1]))
            tables.append(select_rows(labels.store.load_columns(index), is_affected))
            id_pairs.append(np.array([shown_ids, self.get_permanent_ids(index)])[:, is_affected])
            nucleus_count += int(is_affected.sum())
        intervals = Intervals.from_runs(RunLengthLabels.concatenate(block_runs), shape)
        return AffectedNuclei(intervals, concatenate_tables(tables), *np.hstack(id_pairs))

    def assign_ids(self, nuclei: ResolvedNuclei, affected: AffectedNuclei) -> np.ndarray:
        """Return a unique id for each of `nuclei`: its id in the edited image, if that is free."""
        is_hidden = nuclei.label_ids == 0
        ids = nuclei.label_ids.copy()
        ids[is_hidden] = affected.ids[nuclei.source_indices[is_hidden]]
        is_taken = np.zeros(len(ids), bool)
        max_id = 0
        for index in self.labels.occupied_blocks:
            stored_ids = self.get_permanent_ids(index)
            max_id = max(max_id, int(stored_ids.max(initial=0)))
            is_taken |= np.isin(ids, stored_ids[~np.isin(stored_ids, affected.ids)])
        # Fiji paints white as this id, which in training labels would mean "ignore".
        is_taken |= (ids == IGNORED_IN_16_BITS) & (max_id < IGNORED_IN_16_BITS)
        order = np.lexsort((-nuclei.id_priorities, ~is_hidden, ids))
        is_taken[order[1:]] |= np.diff(ids[order]) == 0
        free_ids = np.setdiff1d(np.arange(len(ids)) + max_id + 1, ids[~is_taken])
        ids[is_taken] = free_ids[: is_taken.sum()]
        return ids
