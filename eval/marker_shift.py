"""Score the estimate of a marker's shift, on markers that are made from real nuclei.

python -m eval.marker_shift DATA_DIR
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from skimage.segmentation import expand_labels

import ranca_jax
from eval.tables import format_table
from ranca_jax.blockwise.marker_shifts import estimate_marker_shifts
from ranca_jax.cli.console import create_app, run_app
from ranca_jax.io.image_source import ImageSource, Volume
from ranca_jax.io.label_files import read_image

_DATASETS = ("cleared_nuclei/unlabelled", "cfos_lightsheet/test", "bbbc039/test", "polyps/test")
_IMAGE_COUNT = 4  # of each data set
_TRIAL_COUNT = 2  # for each image and type of marker
_SIGNAL_PHOTONS = 50
_BACKGROUND_PHOTONS = 100


def iter_markers(
    image: np.ndarray, labels: np.ndarray, diameter_px: float, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the noise-free, unshifted signal of each type of marker."""
    stain = np.clip((image - np.percentile(image, 5)) / np.median(image[labels > 0]), 0, 3)
    grown = expand_labels(labels, diameter_px / 3, spacing=(3, 1, 1))
    for percent in (100, 30, 5):
        is_positive = np.r_[False, rng.random(labels.max()) < percent / 100]
        yield f"{percent}% of nuclei positive", stain * is_positive[grown]
    yield "cytoplasm", 1.0 * (grown > 0) * (labels == 0)
    yield "noise only", 0 * stain
    yield "unrelated nuclei", stain[::-1, ::-1, ::-1]


def main(data_directory: Path) -> None:
    """Print how often a shift is reported, and its error, for each data set and type of marker."""
    rng = np.random.default_rng(0)
    for dataset in _DATASETS:
        rows = []
        errors: dict[str, list[Any]] = defaultdict(list)
        cpu_times_s = []
        for path in sorted((data_directory / dataset / "images").iterdir())[:_IMAGE_COUNT]:
            image = read_image(path, 0, "ZYX" if dataset.startswith("c") else None)
            segmentation = ranca_jax.segment(image.squeeze(), fast=True)
            result = segmentation._segmentation
            labels = result.nuclei.rasterize().astype(np.int32)
            diameter_px = result.diameter_px or 1
            for name, signal in iter_markers(image, labels, diameter_px, rng):
                for _ in range(_TRIAL_COUNT):
                    limits = [1.5 * (len(image) > 1), diameter_px / 2, diameter_px / 2]
                    shift = rng.uniform(-1, 1, 3) * limits
                    shifted = ndimage.shift(signal, shift, order=1, mode="nearest")
                    marker = rng.poisson(_BACKGROUND_PHOTONS + _SIGNAL_PHOTONS * shifted)
                    start_s = time.process_time()
                    sources = {"marker": Volume(ImageSource(marker, "ZYX"))}
                    estimate = estimate_marker_shifts(result.nuclei, sources).get("marker")
                    cpu_times_s.append(time.process_time() - start_s)
                    errors[name].append(estimate and np.abs(estimate.voxels - shift).max())
        for name, trial_errors in errors.items():
            known_errors = [error for error in trial_errors if error is not None] or [np.nan]
            rows.append(
                {
                    "marker": name,
                    "trials": len(trial_errors),
                    "reported": sum(error is not None for error in trial_errors),
                    "median error, voxels": float(np.median(known_errors)),
                    "largest error": float(np.max(known_errors)),
                    "CPU s": float(np.median(cpu_times_s)),
                }
            )
        print(f"## {dataset}\n\n{format_table(rows)}\n")


if __name__ == "__main__":
    app = create_app()
    app.command()(main)
    run_app(app)
