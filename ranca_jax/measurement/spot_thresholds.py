"""One threshold for the foci of a channel, from the nuclei of all images in a run."""

from typing import NamedTuple

import numpy as np

from ranca_jax.measurement.nuclei import Columns
from ranca_jax.measurement.spots import MIN_SPOT_SNR, NUCLEUS_STATISTICS, get_spots_prefix
from ranca_jax.options import SpotChannel

# Relative to the median nucleus's noise. A nucleus with less noise than that keeps its foci.
_NOISE_THRESHOLD_SNR = 0.9 * MIN_SPOT_SNR
# The texture of the diffuse staining is measured in the nuclei that vary least, since they have
# the fewest foci: those within a factor of a low quantile.
_UNIFORM_QUANTILE = 0.03
_UNIFORM_FACTOR = 1.5
_MAX_TEXTURE_SKEWNESS = 0.35  # foci skew the intensities upwards, and texture does not
# In units of the noise. White noise leaves about 0.85 unexplained, and so do crowded faint foci.
_MIN_TEXTURE_UNEXPLAINED = 1.05
_MIN_TEXTURE_VARIATION = 1.3


class SpotRule(NamedTuple):
    """A candidate is a focus if its intensity exceeds `threshold`."""

    threshold: float
    is_from_texture: bool = False  # whether uneven staining, and not noise, determined it


def get_statistic_column(channel: str, statistic: str) -> str:
    """Return the name of the private column with one of a nucleus's `NUCLEUS_STATISTICS`."""
    return f"_{get_spots_prefix(channel)}_{statistic}"


def estimate_spot_rule(sample: Columns, spots: SpotChannel) -> SpotRule:
    """Estimate the threshold of a channel's foci, unless `spots` specifies it.

    Args:
        sample: rows of the nucleus table, with the channel's statistics.
        spots: the channel.

    Returns:
        The rule, whose threshold is in the channel's intensity unit.
    """
    if spots.threshold is not None:
        return SpotRule(spots.threshold)
    statistics = np.array(
        [sample[get_statistic_column(spots.channel, name)] for name in NUCLEUS_STATISTICS]
    )
    noise, variation, skewness, unexplained = statistics[:, statistics[0] > 0]
    if not len(noise):
        return SpotRule(0.0)
    relative_variation = variation / noise
    limit = _UNIFORM_FACTOR * np.quantile(relative_variation, _UNIFORM_QUANTILE)
    is_uniform = relative_variation <= limit
    is_unskewed = is_uniform & (skewness < _MAX_TEXTURE_SKEWNESS)
    threshold = _NOISE_THRESHOLD_SNR * np.median(noise)
    has_texture = bool(
        2 * is_unskewed.sum() > is_uniform.sum()
        and np.median(relative_variation[is_unskewed]) > _MIN_TEXTURE_VARIATION
        and np.median((unexplained / noise)[is_unskewed]) > _MIN_TEXTURE_UNEXPLAINED
    )
    if has_texture:
        threshold = MIN_SPOT_SNR * np.median(relative_variation[is_unskewed]) * np.median(noise)
    # Rounded, so that passing the value in summary.csv reproduces the counts.
    return SpotRule(float(f"{threshold:.4g}"), has_texture)


def summarize_spots(
    channel: str, spots: Columns, row_indices: np.ndarray, row_count: int
) -> Columns:
    """Return the count and the mean intensity of each nucleus's foci.

    Args:
        channel: the channel, which names the columns.
        spots: the foci, with the column `intensity`.
        row_indices: each focus's row in the table of nuclei.
        row_count: the number of rows of that table.
    """
    counts = np.bincount(row_indices, minlength=row_count)
    sums = np.bincount(row_indices, spots["intensity"], row_count)
    prefix = get_spots_prefix(channel)
    return {
        f"{prefix}_count": counts,
        f"{prefix}_intensity": np.ma.masked_array(sums / np.maximum(counts, 1), counts == 0),
    }
