"""One threshold for the foci of images that were measured in separate runs."""

from collections.abc import Sequence

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.measurement.nuclei import Columns, select_rows
from ranca_jax.measurement.spot_thresholds import summarize_spots
from ranca_jax.measurement.spots import get_spots_prefix
from ranca_jax.results.stored import StoredImage


def find_shared_spot_thresholds(
    images: Sequence[StoredImage], column_names: Sequence[str]
) -> dict[str, float]:
    """Return the highest threshold of each compared channel whose thresholds differ.

    Only the foci above an image's own threshold are in its table, so no lower one can be shared.

    Args:
        images: the compared images.
        column_names: the columns whose means are compared.
    """
    shared_thresholds = {}
    for channel in (spots["channel"] for spots in images[0].record.settings["spots"]):
        prefix = get_spots_prefix(channel)
        names = {name for name in column_names if name.startswith(f"{prefix}_")}
        thresholds = {
            image.summary.get(f"{prefix}_threshold") for image in images if image.count
        } - {None}
        if not names or len(thresholds) < 2:
            continue
        if summary_names := names & {f"{prefix}_total", f"{prefix}_per_nucleus"}:
            raise RancaError(
                f"the images differ in the threshold of the foci in channel {channel}, so "
                f"{min(summary_names)} cannot be compared: use --measure {prefix}_count"
            )
        shared_thresholds[channel] = max(map(float, thresholds))  # type: ignore[arg-type]
    return shared_thresholds


def recount_spots(image: StoredImage, chunk: Columns, channel: str, threshold: float) -> Columns:
    """Return the columns on the foci in `channel` for `chunk`, a part of the nuclei of `image`."""
    if image.summary.get(f"{get_spots_prefix(channel)}_threshold") in (None, threshold):
        return {}
    spots = image.read_spot_columns(channel, ["nucleus_id", "intensity"])
    spots = select_rows(
        spots, (spots["intensity"] > threshold) & np.isin(spots["nucleus_id"], chunk["id"])
    )
    order = np.argsort(chunk["id"])
    row_indices = order[np.searchsorted(chunk["id"], spots["nucleus_id"], sorter=order)]
    return summarize_spots(channel, spots, row_indices, len(order))
