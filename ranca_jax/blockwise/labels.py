"""The results of all blocks as one label image, with ids that run from 1 across the blocks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.store import BlockStore
from ranca_jax.geometry import Box, Shape, get_box_origin, get_box_shape, make_box
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.run_length import RunLengthLabels

IMPORTED_ID_COLUMN = "_id"  # the ids of imported or corrected labels


@dataclass(frozen=True, eq=False)
class BlockwiseLabels:
    """A lazy label image over a block store.

    Attributes:
        layout: The block grid.
        store: The table rows and runs of each block.
        block_counts: The number of nuclei stored for each block, before filtering.
        imported_id_store: The store that has `IMPORTED_ID_COLUMN`; None to number the nuclei.
        selection_bits: By block index, a bit-packed mask of the rows that pass the filters.
            Empty if no filter was applied.
        excluded_counts: The number of nuclei that each filter excluded.
    """

    layout: Layout
    store: BlockStore
    block_counts: np.ndarray
    imported_id_store: BlockStore | None = None
    selection_bits: Mapping[int, np.ndarray] = field(default_factory=dict)
    excluded_counts: Mapping[str, int] = field(default_factory=dict)

    def apply_filters(
        self, find_excluded: Callable[[Columns], dict[str, np.ndarray]]
    ) -> BlockwiseLabels:
        """Return a copy without the rows in any mask that `find_excluded` returns for a block."""
        selection_bits = {}
        excluded_counts = Counter[str]()
        for index in self.occupied_blocks:
            masks = find_excluded(self.store.load_columns(index))
            excluded_counts.update({name: int(mask.sum()) for name, mask in masks.items()})
            selection_bits[index] = np.packbits(~np.any(list(masks.values()), axis=0))
        return replace(self, selection_bits=selection_bits, excluded_counts=dict(excluded_counts))

    @property
    def occupied_blocks(self) -> list[int]:
        """The indices of the blocks with nuclei, or [0], so that an empty table has columns."""
        return np.flatnonzero(self.block_counts).tolist() or [0]

    @cached_property
    def selected_counts(self) -> np.ndarray:
        """The number of nuclei in each block that pass the filters."""
        selected_counts = self.block_counts.copy()
        for index, bits in self.selection_bits.items():
            selected_counts[index] = np.bitwise_count(bits).sum()
        return selected_counts

    @cached_property
    def _id_offsets(self) -> np.ndarray:
        """The number of selected nuclei before each block, followed by the total."""
        return np.r_[0, self.selected_counts.cumsum(dtype=np.int64)]

    @property
    def count(self) -> int:
        """The number of nuclei that pass the filters."""
        return int(self._id_offsets[-1])

    def get_imported_ids(self, index: int) -> np.ndarray:
        """Return the imported id of each row of block `index`, even of an excluded row."""
        assert self.imported_id_store
        return self.imported_id_store.load_columns(index)[IMPORTED_ID_COLUMN]

    def get_ids(self, index: int) -> np.ndarray:
        """Return the id of each row of block `index`, with 0 for an excluded row."""
        row_count = self.block_counts[index]
        is_selected = (
            np.unpackbits(self.selection_bits[index], count=row_count)
            if index in self.selection_bits
            else np.ones(row_count, np.uint8)
        )
        ids = (
            self.get_imported_ids(index)
            if self.imported_id_store
            else self._id_offsets[index] + is_selected.cumsum(dtype=np.int64)
        )
        return np.asarray(ids * is_selected)

    @cached_property
    def id_dtype(self) -> type:
        """The narrowest unsigned type, of at least 16 bits, that can represent every id."""
        max_id = (
            max(self.get_ids(index).max(initial=0) for index in self.occupied_blocks)
            if self.imported_id_store
            else self.count
        )
        return np.uint16 if max_id < 2**16 else np.uint32 if max_id < 2**32 else np.uint64

    def load_runs(self, index: int, near_box: Box | None = None) -> RunLengthLabels:
        """Return a block's selected runs with final ids. Runs outside `near_box` may be omitted."""
        runs = self.store.load_runs(index, near_box)
        runs = runs._replace(label_ids=self.get_ids(index)[runs.label_ids - 1])
        return runs.select_runs(runs.label_ids > 0) if index in self.selection_bits else runs

    def find_blocks_near(self, box: Box) -> list[int]:
        """Return the non-empty blocks whose nuclei may overlap `box`, in image coordinates."""
        return [index for index in self.layout.iter_blocks_near(box) if self.block_counts[index]]

    # The members below use the coordinates of written label images, which start at the crop.

    @property
    def shape(self) -> Shape:
        return self.layout.extent

    @property
    def block_shape(self) -> Shape:
        return self.layout.block

    def _to_image_box(self, box: Box) -> Box:
        return make_box(get_box_origin(box) + self.layout.origin, get_box_shape(box))

    def may_have_labels(self, box: Box) -> bool:
        return bool(self.find_blocks_near(self._to_image_box(box)))

    def create_rasterizer(self, outer_box: Box) -> Callable[[Box, type], np.ndarray]:
        """Load the runs of `outer_box` once, and return a function that rasterizes any sub-box."""
        image_box = self._to_image_box(outer_box)
        block_runs = [
            self.load_runs(index, image_box) for index in self.find_blocks_near(image_box)
        ]

        def rasterize_box(box: Box, dtype: type) -> np.ndarray:
            labels: np.ndarray = np.zeros(get_box_shape(box), dtype)
            for runs in block_runs:
                runs.translate(-get_box_origin(box) - self.layout.origin).rasterize(labels)
            return labels

        return rasterize_box

    def rasterize(self, box: Box | None = None, dtype: type | None = None) -> np.ndarray:
        """Return the (z, y, x) labels in `box`, by default all of them, as `id_dtype`."""
        box = box or make_box((0, 0, 0), self.shape)
        return self.create_rasterizer(box)(box, dtype or self.id_dtype)


def iter_table_chunks(
    labels: BlockwiseLabels, extra_store: BlockStore | None = None, near_box: Box | None = None
) -> Iterator[Columns]:
    """Yield the selected rows of each block, with an `id` column and those of `extra_store`.

    With `near_box`, only blocks whose nuclei may overlap it are read. At least one chunk is
    yielded, so that the caller gets the columns.
    """
    indices = (
        labels.find_blocks_near(near_box) or labels.occupied_blocks[:1]
        if near_box
        else labels.occupied_blocks
    )
    for index in indices:
        ids = labels.get_ids(index)
        columns = {"id": ids} | labels.store.load_columns(index)
        if extra_store:
            columns |= extra_store.load_columns(index)
        selection = ids > 0 if index in labels.selection_bits else slice(None)
        yield {name: values[selection] for name, values in columns.items()}
