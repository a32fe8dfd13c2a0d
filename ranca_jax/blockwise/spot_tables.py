"""The stored candidate foci of an image, as columns of its nuclei and as a table of foci."""

from dataclasses import dataclass

import numpy as np

from ranca_jax.blockwise.store import BlockStore
from ranca_jax.measurement.nuclei import Columns, Spacing, select_rows
from ranca_jax.measurement.spot_thresholds import get_statistic_column, summarize_spots
from ranca_jax.measurement.spots import NUCLEUS_STATISTICS


@dataclass(frozen=True, eq=False)
class StoredSpots:
    """The blocks that a `SpotJob` stored for `channel`."""

    channel: str
    store: BlockStore
    content_digest: str = ""  # changes whenever the channel's voxels change

    def load_nucleus_columns(self, index: int, threshold: float | None) -> Columns:
        """Return a row for each nucleus of block `index`, with its foci if `threshold` is known."""
        rows = self.store.load_columns(index)
        nuclei = select_rows(rows, np.isnan(rows["intensity"]))
        columns = {
            get_statistic_column(self.channel, name): nuclei[name] for name in NUCLEUS_STATISTICS
        }
        if threshold is None:
            return columns
        spots = select_rows(rows, rows["intensity"] > threshold)
        row_count = len(nuclei["nucleus"])
        return columns | summarize_spots(self.channel, spots, spots["nucleus"], row_count)

    def load_spots(
        self, index: int, threshold: float, ids: np.ndarray, is_2d: bool, voxel_um: Spacing | None
    ) -> Columns:
        """Return the public table of the foci in block `index`.

        Args:
            index: the block.
            threshold: the intensity that a focus exceeds.
            ids: the id of each of the block's nuclei, or 0 for one that a filter excluded.
            is_2d: whether to omit z.
            voxel_um: the (z, y, x) voxel size in micrometres, if it is known.
        """
        rows = self.store.load_columns(index)
        rows = rows | {"nucleus_id": ids[rows["nucleus"]]}
        rows = select_rows(rows, (rows["intensity"] > threshold) & (rows["nucleus_id"] > 0))
        axes = "yx" if is_2d else "zyx"
        names = ["nucleus_id", *(f"{axis}_px" for axis in axes), "diameter_px"]
        columns = {name: rows[name] for name in names}
        if voxel_um:
            for axis, step_um in zip(axes, voxel_um[-len(axes) :], strict=True):
                columns[f"{axis}_um"] = rows[f"{axis}_px"] * step_um
            columns["diameter_um"] = rows["diameter_px"] * voxel_um[2]
        return columns | {name: rows[name] for name in ("intensity", "total_intensity")}
