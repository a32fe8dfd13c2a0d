"""Measure the default marker calls on wells of real nuclei with a synthetic marker channel.

python -m eval.plates DATA/bbbc039/test
"""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import typer
from scipy.ndimage import gaussian_filter

import ranca_jax
from eval.tables import format_table
from ranca_jax.io.label_files import find_pairs
from ranca_jax.process_setup import configure_process
from ranca_jax.training.sources import read_samples

POSITIVE_FRACTIONS = (0, 0.02, 0.4, 0.95)  # one well each
# The (background, bleed_through) arguments of `add_marker_channel`.
CONDITIONS = {
    "clean": (0, 0),
    "background": (60, 0),
    "bleed-through": (0, 0.05),
    "both": (60, 0.05),
}
_FIELDS_PER_WELL = 3
_POSITIVE_INTENSITY = 600
_CAMERA_OFFSET = 100


def add_marker_channel(
    rng: np.random.Generator,
    image: np.ndarray,
    labels: np.ndarray,
    positive_fraction: float,
    background: float = 0,
    bleed_through: float = 0,
) -> tuple[np.ndarray, int]:
    """Add a synthetic marker as the second channel of a 2D image.

    Args:
        rng: The random generator.
        image: The (y, x) nuclear channel.
        labels: Its nuclei, numbered consecutively from 1.
        positive_fraction: The fraction of nuclei that are positive.
        background: The median non-specific signal of a nucleus, in camera counts.
        bleed_through: The fraction of the nuclear signal that appears in the marker channel.

    Returns:
        The (2, y, x) image, and the number of positive nuclei.
    """
    count = labels.max()
    is_positive = rng.permutation(count) < round(positive_fraction * count)
    intensities = is_positive * _POSITIVE_INTENSITY * rng.lognormal(0, 0.4, count)
    intensities += background * rng.lognormal(0, 0.25, count)
    signal = gaussian_filter(np.r_[0, intensities][labels], 1)
    marker = rng.poisson(_CAMERA_OFFSET + (signal + bleed_through * (image - image.min())))
    return np.stack([image, marker]).astype(np.uint16), int(is_positive.sum())


def measure_positive_percents(
    directory: Path, background: float, bleed_through: float
) -> list[tuple[float, float]]:
    """Return the true and the measured percentage of positive nuclei in each well."""
    well_count = len(POSITIVE_FRACTIONS)
    samples = iter(read_samples(find_pairs(directory), well_count * _FIELDS_PER_WELL))
    rng = np.random.default_rng(0)
    fields = {}
    true_percents = []
    for well, positive_fraction in enumerate(POSITIVE_FRACTIONS, 1):
        positive_total = 0
        nucleus_total = 0
        for site, sample in enumerate(islice(samples, _FIELDS_PER_WELL)):
            fields[f"A0{well}_s{site}"], positive_count = add_marker_channel(
                rng, sample.image[0], sample.labels[0], positive_fraction, background, bleed_through
            )
            positive_total += positive_count
            nucleus_total += sample.label_count
        true_percents.append(100 * positive_total / nucleus_total)
    with tempfile.TemporaryDirectory() as output_directory:
        rows = ranca_jax.segment_files(fields, output_directory, axes="CYX", channel=0, markers=1)
    counts = np.array([(row["marker_1_positive"], row["count"]) for row in rows], float)
    positive_counts, nucleus_counts = counts.reshape(well_count, _FIELDS_PER_WELL, 2).sum(1).T
    return list(zip(true_percents, 100 * positive_counts / nucleus_counts, strict=True))


def main(directory: Path) -> None:
    configure_process()
    rows = []
    for name, (background, bleed_through) in CONDITIONS.items():
        percents = measure_positive_percents(directory, background, bleed_through)
        cells = {f"{true:.1f}% positive": f"{measured:.1f}" for true, measured in percents}
        rows.append({"marker": name} | cells)
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
