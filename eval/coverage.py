"""Measure how often the confidence interval of `ranca estimate` contains the true count.

    python -m eval.coverage DATA/intestine/test DATA/polyps/val

Ground-truth centroids replace the points that a user would mark.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import ranca_jax
from eval.tables import format_table
from ranca_jax.analysis.box_sampler import BoxSampler, iterate_stored_centroids
from ranca_jax.analysis.stereology import CheckedBoxes
from ranca_jax.io.label_files import find_pairs, read_labels
from ranca_jax.measurement.boxes import are_points_in_box
from ranca_jax.measurement.metrics import compute_label_centroids, renumber_labels
from ranca_jax.measurement.regions import Points
from ranca_jax.process_setup import configure_process
from ranca_jax.simulate import CORTEX, simulate
from ranca_jax.workflows.verify import DEFAULT_BOX_COUNT

_SIMULATED_SHAPE = (40, 448, 448)
_ERASED_BOX = np.s_[:24, 100:320, 60:300]


def _measure_coverage(
    result_directory: Path, true_centres: Mapping[str, Points], trial_count: int
) -> dict[str, Any]:
    """Sample boxes `trial_count` times, and summarize the resulting confidence intervals."""
    images = list(ranca_jax.open_results(result_directory).values())
    sampler = BoxSampler(images)
    centre_pairs = [
        (np.hstack(list(iterate_stored_centroids(image))), true_centres[image.name])
        for image in images
    ]
    predicted_total = sum(predicted.shape[1] for predicted, _ in centre_pairs)
    true_total = sum(true.shape[1] for _, true in centre_pairs)
    trials = []
    for seed in range(trial_count):
        boxes_by_image = sampler.sample_boxes(np.random.default_rng(seed), DEFAULT_BOX_COUNT)
        box_rows = [
            (
                1 / probability,
                *(are_points_in_box(points, box).sum() for points in centre_pairs[index]),
            )
            for index, selected_boxes in boxes_by_image.items()
            for box, probability, _ in selected_boxes
        ]
        weights, predicted_counts, true_counts = np.transpose(box_rows)
        checked_boxes = CheckedBoxes(weights, predicted_counts, true_counts, checked_fraction=1)
        _, low, high = checked_boxes.estimate_count(predicted_total)
        trials.append((low <= true_total <= high, (high - low) / 2 / true_total, true_counts.sum()))
    is_covered, half_widths, checked_counts = np.transpose(trials)
    return {
        "true": true_total,
        "found": predicted_total,
        "coverage": f"{is_covered.mean():.1%}",
        "mean half-width": f"{half_widths.mean():.1%}",
        "nuclei checked: mean, max": f"{checked_counts.mean():.0f}, {checked_counts.max():.0f}",
    }


def _segment_dataset(
    directory: Path, output_directory: Path, model: Path | None
) -> dict[str, Points]:
    """Segment the labelled images in `directory`, and return their true centres by name."""
    ranca_jax.segment_files(directory / "images", output_directory, model, group=False)
    return {
        name: compute_label_centroids(renumber_labels(read_labels(label_path))).T
        for name, (_, label_path) in find_pairs(directory).items()
    }


def _segment_with_erased_box(output_directory: Path, model: Path | None) -> dict[str, Points]:
    """Force an undercount by erasing a sixth of a simulated volume; return its true centres."""
    image, true_labels = simulate(_SIMULATED_SHAPE, CORTEX, 9001)
    image[_ERASED_BOX] = np.median(image[true_labels == 0])
    ranca_jax.segment_files({"volume": image}, output_directory, model, fast=True)
    return {"volume": compute_label_centroids(true_labels).T}


def main(
    directories: list[Path],
    model: Path | None = None,
    trial_count: Annotated[int, typer.Option("--draws")] = 200,
) -> None:
    configure_process()
    rows = []
    for directory in (*directories, None):
        with tempfile.TemporaryDirectory() as temporary_directory:
            output_directory = Path(temporary_directory)
            if directory:
                name = "/".join(directory.parts[-2:])
                true_centres = _segment_dataset(directory, output_directory, model)
            else:
                name = "simulated, with a region missed"
                true_centres = _segment_with_erased_box(output_directory, model)
            coverage = _measure_coverage(output_directory, true_centres, trial_count)
            rows.append({"images": name} | coverage)
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
