"""Measuring the corrected nuclei, and writing the block store that contains them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ranca_jax.blockwise.corrections.edits import AffectedNuclei, ShownNuclei
from ranca_jax.blockwise.corrections.resolve import ResolvedNuclei
from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.jobs.import_labels import carry_scores
from ranca_jax.blockwise.jobs.ownership import measure_owned_nuclei
from ranca_jax.blockwise.labels import IMPORTED_ID_COLUMN
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecord
from ranca_jax.blockwise.store import BlockMetadata, BlockResult, BlockStore, merge_slab_results
from ranca_jax.geometry import Box, get_box_origin, make_box
from ranca_jax.measurement.nuclei import Columns, RegionProperties, get_centroids, select_rows
from ranca_jax.run_length import RunLengthLabels

SHOWN_COLUMN = "_is_shown"  # whether the nucleus is in the label image that the user edited


def _round_to_voxels(centroids: np.ndarray) -> np.ndarray:
    return np.floor(centroids + 0.5).astype(np.int64)


def _get_slab_indices(layout: Layout, centroids: np.ndarray) -> np.ndarray:
    """Return the index, within its block, of the slab that contains each (z, y, x) centroid."""
    axis = layout.depth_axis
    planes = _round_to_voxels(centroids[axis]) - layout.origin[axis]
    return planes % layout.block[axis] // layout.slab_planes


def _get_last_voxels(runs: RunLengthLabels) -> np.ndarray:
    return runs.start + np.outer([0, 0, 1], runs.length - 1)


def measure_resolved_nuclei(
    header: ImageHeader,
    layout: Layout,
    nuclei: ResolvedNuclei,
    ids: np.ndarray,
    affected: AffectedNuclei,
    read_voxels: Callable[[Box], np.ndarray],
) -> dict[int, list[BlockResult]]:
    """Measure `nuclei`, omitting those whose centroids are outside the crop.

    Args:
        header: the image's metadata.
        layout: the block grid.
        nuclei: the nuclei to measure.
        ids: the permanent id of each of them.
        affected: the nuclei that they replace.
        read_voxels: returns the nuclear channel in a box of the image.

    Returns:
        By block index, a result for each of the block's slabs that owns any of the nuclei.
    """
    runs = nuclei.intervals.to_runs(layout.shape)
    centroids = RegionProperties.from_runs(runs).centroids
    extra_columns = carry_scores(affected.columns, nuclei.source_indices) | {
        IMPORTED_ID_COLUMN: ids,
        SHOWN_COLUMN: nuclei.label_ids > 0,
    }
    crop_voxels = _round_to_voxels(centroids).T - layout.origin
    is_inside = ((crop_voxels >= 0) & (crop_voxels < layout.extent)).all(1)
    grid_indices = tuple((crop_voxels // layout.block).T)
    block_indices = np.ravel_multi_index(grid_indices, layout.grid_shape, mode="clip")
    owners = np.column_stack([block_indices, _get_slab_indices(layout, centroids)])
    results = defaultdict(list)
    for owner in np.unique(owners[is_inside], axis=0):
        is_owned = is_inside & (owners == owner).all(1)
        owned_runs = runs.select_runs(is_owned[runs.label_ids - 1])
        origin = owned_runs.start.min(1)
        window = make_box(origin, _get_last_voxels(owned_runs).max(1) + 1 - origin)
        result = measure_owned_nuclei(
            header,
            read_voxels(window),
            owned_runs.translate(-get_box_origin(window)),
            {name: np.r_[values[:1], values] for name, values in extra_columns.items()},
            window,
            window,
        )
        results[int(owner[0])].append(result)
    return dict(results)


def expand_halo(layout: Layout, additions: Mapping[int, list[BlockResult]]) -> Layout:
    """Return `layout` with a halo that contains the added nuclei, which may be of any size."""
    halo = np.array(layout.halo)
    for results in additions.values():
        for columns, runs, _ in results:
            centres = _round_to_voxels(get_centroids(columns))[:, runs.label_ids - 1]
            offsets = np.hstack([runs.start - centres, _get_last_voxels(runs) - centres])
            halo = np.maximum(halo, np.abs(offsets).max(1))
    return replace(layout, halo=tuple(halo.tolist()))


def _take_rows(result: BlockResult, row_indices: np.ndarray) -> BlockResult:
    """Return the rows at `row_indices`, in that order, with their runs."""
    new_ids = np.zeros(result.nucleus_count + 1, np.int64)
    new_ids[row_indices + 1] = np.arange(len(row_indices)) + 1
    runs = result.runs._replace(label_ids=new_ids[result.runs.label_ids])
    return BlockResult(
        select_rows(result.columns, row_indices), runs.select_runs(runs.label_ids > 0), {}
    )


@dataclass(frozen=True, eq=False)
class BlockCorrector:
    """Copies blocks to another store, with the corrections applied and with permanent ids.

    Attributes:
        nuclei: the stored nuclei.
        removed_ids: the permanent ids of the nuclei to omit.
        additions: the nuclei to add, by block index.
        store: the store to write.
        revision: distinguishes the content digest of this store from those of earlier ones.
    """

    nuclei: ShownNuclei
    removed_ids: np.ndarray
    additions: Mapping[int, list[BlockResult]]
    store: BlockStore
    revision: int

    def write_block(self, index: int) -> None:
        labels = self.nuclei.labels
        ids = self.nuclei.get_permanent_ids(index)
        columns: Columns = labels.store.load_columns(index) | {
            IMPORTED_ID_COLUMN: ids,
            SHOWN_COLUMN: labels.get_ids(index) > 0,
        }
        stored = BlockResult(columns, labels.store.load_runs(index), {})
        kept = _take_rows(stored, np.flatnonzero(~np.isin(ids, self.removed_ids)))
        merged = merge_slab_results([kept, *self.additions.get(index, ())])
        # The marker job requires the rows to be ordered by slab.
        slab_indices = _get_slab_indices(labels.layout, get_centroids(merged.columns))
        result = _take_rows(merged, np.lexsort((merged.columns[IMPORTED_ID_COLUMN], slab_indices)))
        metadata = labels.store.load_metadata(index)
        assert metadata
        reads = list(metadata.read_records)
        if index == 0:
            reads.append(ReadRecord("corrections", (), (), None, str(self.revision)))
        self.store.save(
            index, result, BlockMetadata(result.nucleus_count, metadata.quality_statistics, reads)
        )
