"""Run-length encoding of label images along x.

There are about ten times fewer runs than labelled voxels to measure and store.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranca_jax.numba_jit import numba_jit


@numba_jit
def encode_runs(labels: np.ndarray) -> np.ndarray:
    """Return a row (label id, z, y, x, length) for each run of a positive id, in raster order."""
    runs = np.empty((1024, 5), np.int32)
    run_count = 0
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            row = labels[z, y]
            x = 0
            if run_count + len(row) > len(runs):
                runs = np.concatenate((runs, np.empty((len(runs) + len(row), 5), np.int32)))
            while x < len(row):
                start_x = x
                label_id = row[x]
                while x < len(row) and row[x] == label_id:
                    x += 1
                if label_id > 0:
                    runs[run_count, 0] = label_id
                    runs[run_count, 1] = z
                    runs[run_count, 2] = y
                    runs[run_count, 3] = start_x
                    runs[run_count, 4] = x - start_x
                    run_count += 1
    return runs[:run_count]


@numba_jit
def rasterize_runs(
    label_ids: np.ndarray, start: np.ndarray, length: np.ndarray, labels: np.ndarray
) -> None:
    """Write each run's id into the (z, y, x) array `labels`, clipped to its bounds."""
    for index in range(len(label_ids)):
        z, y, x = start[0, index], start[1, index], start[2, index]
        if 0 <= z < labels.shape[0] and 0 <= y < labels.shape[1]:
            for column in range(max(x, 0), min(x + length[index], labels.shape[2])):
                labels[z, y, column] = label_ids[index]


@numba_jit
def _sum_over_runs(start: np.ndarray, length: np.ndarray, image: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(length))
    for index in range(len(length)):
        for x in range(start[2, index], start[2, index] + length[index]):
            sums[index] += image[start[0, index], start[1, index], x]
    return sums


class RunLengthLabels(NamedTuple):
    """A label image as runs of consecutive voxels along x.

    Attributes:
        label_ids: the label of each run.
        start: the (z, y, x) index of each run's first voxel, with shape (3, run count).
        length: the length of each run, in voxels.
    """

    label_ids: np.ndarray
    start: np.ndarray
    length: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> RunLengthLabels:
        """Encode a (z, y, x) label image, in raster order."""
        return cls.from_rows(encode_runs(np.ascontiguousarray(labels, np.int32)))

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> RunLengthLabels:
        """Convert rows of (label id, z, y, x, length), as `encode_runs` returns them."""
        columns = np.ascontiguousarray(rows.T)
        return cls(columns[0].astype(np.int64), columns[1:4], columns[4])

    @classmethod
    def create_empty(cls) -> RunLengthLabels:
        return cls.from_rows(np.zeros((0, 5), np.int32))

    @classmethod
    def concatenate(cls, chunks: Sequence[RunLengthLabels]) -> RunLengthLabels:
        """Join the runs of `chunks` in order, without changing their label ids."""
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*chunks, strict=True)))

    def sort_in_raster_order(self) -> RunLengthLabels:
        """Return the runs sorted by z, then y, then x."""
        z, y, x = self.start.astype(np.int64)
        return self.select_runs(np.argsort((z << 42) + (y << 21) + x, kind="stable"))

    def clip_to_shape(self, shape: tuple[int, ...]) -> RunLengthLabels:
        """Return the runs clipped to the bounds of an array of this (z, y, x) `shape`."""
        z, y, x = self.start
        start_x = np.maximum(x, 0)
        stop_x = np.minimum(x + self.length, shape[2])
        is_inside = (z >= 0) & (z < shape[0]) & (y >= 0) & (y < shape[1]) & (start_x < stop_x)
        clipped = RunLengthLabels(self.label_ids, np.stack([z, y, start_x]), stop_x - start_x)
        return clipped.select_runs(is_inside)

    def select_runs(self, selection: np.ndarray) -> RunLengthLabels:
        """Return the runs that `selection`, a boolean mask or an index array, selects."""
        return RunLengthLabels(
            self.label_ids[selection],
            np.ascontiguousarray(self.start[:, selection]),
            self.length[selection],
        )

    def translate(self, offset: np.ndarray) -> RunLengthLabels:
        """Return the runs shifted by the (z, y, x) `offset`, in voxels."""
        return self._replace(start=self.start + np.asarray(offset, np.int32)[:, None])

    def rasterize(self, labels: np.ndarray) -> None:
        """Write the runs into the (z, y, x) array `labels`, clipped to its bounds."""
        rasterize_runs(self.label_ids, self.start, self.length, labels)

    def sum_intensities(self, image: np.ndarray) -> np.ndarray:
        """Return the sum of `image` over each run. All runs must be within its bounds."""
        if image.dtype not in (np.uint8, np.uint16, np.float32):
            image = image.astype(np.float64)
        return _sum_over_runs(self.start, self.length, image)
