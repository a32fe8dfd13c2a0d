"""`ranca estimate`: a corrected count and its confidence interval, from the checked boxes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ranca_jax.analysis.stereology import (
    CheckedBoxes,
    ConfidenceInterval,
    estimate_extra_box_count,
    match_points,
)
from ranca_jax.analysis.verification import (
    MIN_CHECKED_BOX_COUNT,
    SampledBox,
    SamplingDesign,
    VerificationDirectory,
)
from ranca_jax.errors import RancaError
from ranca_jax.measurement.boxes import are_points_in_box, round_to_voxels
from ranca_jax.measurement.regions import Points
from ranca_jax.report.overlays import HIGHLIGHT_COLOR, encode_jpeg_url, render_overlay
from ranca_jax.report.page import render_template
from ranca_jax.results.manifest import OutputManifest
from ranca_jax.workflows.arguments import PathLike, check_number, parse_path

_PAGE_FILENAME = "estimate.html"
_DEFAULT_HALF_WIDTHS_PERCENT = (10, 5, 2)
_MAX_FIGURES_PER_ERROR_TYPE = 24
_FIGURE_SIZE_PX = 150
_FIGURE_RADIUS_DIAMETERS = 1.5


class _BoxResult(NamedTuple):
    """The comparison of the marked and the predicted nuclei of one checked box.

    Attributes:
        is_blind: Whether the box was marked from scratch, so that no marked point equals its
            matched prediction. None if no points match.
    """

    directory: VerificationDirectory
    box_id: str
    true_count: int
    predicted_count: int
    false_negatives: Points
    false_positives: Points
    is_blind: bool | None

    @classmethod
    def from_points(
        cls, directory: VerificationDirectory, box_id: str, true_points: Points
    ) -> _BoxResult:
        box = directory.design.boxes[box_id]
        predicted_points = box.predicted_points
        nucleus_extent = np.array(directory.design.images[box.image].extent)
        is_inside = are_points_in_box(predicted_points, box.box)
        true_indices, predicted_indices = match_points(
            true_points, predicted_points, nucleus_extent, is_inside
        )
        is_matched = np.isin(np.arange(len(is_inside)), predicted_indices)
        is_unedited = np.isclose(
            true_points[:, true_indices], predicted_points[:, predicted_indices], rtol=0, atol=1e-4
        ).all(0)
        return cls(
            directory,
            box_id,
            true_count=true_points.shape[1],
            predicted_count=int(is_inside.sum()),
            false_negatives=np.delete(true_points, true_indices, 1),
            false_positives=predicted_points[:, is_inside & ~is_matched],
            is_blind=not is_unedited.any() if len(true_indices) else None,
        )

    @property
    def box(self) -> SampledBox:
        return self.directory.design.boxes[self.box_id]

    def render_point(self, point: np.ndarray) -> dict[str, str]:
        """Return a figure of the plane around the (z, y, x) `point`, with a cross on it."""
        voxels, labels = self.directory.read_crop(self.box_id)
        crop_point = round_to_voxels(self.box.convert_to_crop_coordinates(point[:, None]))[:, 0]
        z, *yx = crop_point.clip(0, np.subtract(voxels.shape, 1))
        diameter_px = self.directory.design.images[self.box.image].extent[2]
        radius = math.ceil(_FIGURE_RADIUS_DIAMETERS * diameter_px / self.box.steps[2])
        window = (z, *(slice(max(index - radius, 0), index + radius + 1) for index in yx))
        pixels = render_overlay(voxels[window], labels[window], _FIGURE_SIZE_PX)
        y, x = (np.minimum(yx, radius) + 0.5) * _FIGURE_SIZE_PX / max(voxels[window].shape)
        cv2.drawMarker(pixels, (round(x), round(y)), HIGHLIGHT_COLOR, cv2.MARKER_CROSS, 10, 2)
        return {"url": encode_jpeg_url(pixels), "caption": f"box {self.box_id}"}


def _summarize_interval(predicted_count: int, interval: ConfidenceInterval) -> dict[str, Any]:
    count, low, high = interval
    return {
        "count": round(count),
        "low": math.floor(low + 1e-6),
        "high": math.ceil(high - 1e-6),
        "found": predicted_count,
        "bias": round(predicted_count / count - 1, 4) if count else None,
    }


def _compute_fraction(numerator: float, denominator: float) -> float | None:
    """Return the ratio, capped at 1, or None if `denominator` is 0."""
    return round(min(float(numerator / denominator), 1), 4) if denominator else None


def _format_methods(design: SamplingDesign, statistics: dict[str, Any], is_blind: bool) -> str:
    """Return a paragraph for the methods section of a paper."""
    procedure = "marked from scratch by eye" if is_blind else "corrected by eye"
    accuracy = (
        f" The automatic segmentation had a precision of {statistics['precision']:.3f} "
        f"and a recall of {statistics['recall']:.3f}."
        if None not in (statistics["precision"], statistics["recall"])
        else ""
    )
    return (
        f"Nuclei were segmented with ranca-jax {design.release}, which found "
        f"{design.predicted_count:,}. To validate that count, {statistics['boxes_checked']} boxes "
        "were sampled at random with known probabilities, from across the images and including "
        "areas in which no nuclei were detected. In these boxes, the centres of "
        f"{statistics['nuclei_checked']:,} nuclei were {procedure}. "
        "The count was corrected with the Horvitz-Thompson estimator of the difference, giving "
        f"{statistics['count']:,} nuclei (95% confidence interval {statistics['low']:,} to "
        f"{statistics['high']:,}).{accuracy}"
    )


def _read_box_results(
    directories: Sequence[VerificationDirectory], points_path: Path | None
) -> tuple[list[_BoxResult], list[str]]:
    """Return the checked boxes, in the order of systematic sampling, and the notes on them."""
    designs = [directory.design for directory in directories]
    paths = ", ".join(str(directory.path) for directory in directories)
    if len({design.results_key for design in designs}) > 1:
        raise RancaError(f"{paths} were sampled from different results: estimate them separately")
    if len({design.seed for design in designs}) < len(designs):
        raise RancaError(
            f"two of {paths} were sampled with the same seed: "
            "run `ranca verify` with a different --seed for each"
        )
    box_results = []
    notes = list(designs[0].notes)
    for directory in directories:
        points_by_box, point_notes = directory.read_checked_points(points_path)
        box_ids = sorted(points_by_box, key=lambda box_id: directory.design.boxes[box_id].rank)
        box_results += [
            _BoxResult.from_points(directory, box_id, points_by_box[box_id]) for box_id in box_ids
        ]
        notes += point_notes
    min_count = min(MIN_CHECKED_BOX_COUNT, sum(len(design.boxes) for design in designs))
    if len(box_results) < min_count:
        raise RancaError(
            f"only {len(box_results)} boxes are checked in {paths}, but a confidence interval "
            f"needs {min_count}: check more boxes in verify.html, and save points.csv again"
        )
    return box_results, list(dict.fromkeys(notes))


def _compute_statistics(
    designs: Sequence[SamplingDesign],
    results: Sequence[_BoxResult],
    half_widths_percent: Sequence[float],
) -> dict[str, Any]:
    """Return the numeric entries of `estimate`'s result."""
    predicted_total = designs[0].predicted_count
    sampled_count = sum(len(design.boxes) for design in designs)
    checked_count = len(results)
    design_sizes = np.array([len(result.directory.design.boxes) for result in results])
    probabilities = np.array([result.box.inclusion_probability for result in results])
    weights = design_sizes / checked_count / probabilities
    true_counts = np.array([result.true_count for result in results], float)
    predicted_counts = np.array([result.predicted_count for result in results], float)
    missed_counts = np.array([result.false_negatives.shape[1] for result in results], float)
    sample = CheckedBoxes(weights, predicted_counts, true_counts, checked_count / sampled_count)
    interval = sample.estimate_count(predicted_total)
    true_positive_total = weights @ (true_counts - missed_counts)
    half_width = (interval.high - interval.low) / 2 / max(interval.estimate, 1)
    group_totals = {
        name: count for design in designs for name, count in design.predicted_group_counts.items()
    }
    group_rows = []
    for name, total in group_totals.items():
        mask = np.array([name in result.box.group_names for result in results])
        # A group that covers everything would repeat the overall estimate.
        if mask.sum() >= MIN_CHECKED_BOX_COUNT and not (mask.all() and total == predicted_total):
            row = _summarize_interval(total, sample.estimate_count(total, mask))
            group_rows.append({"group": name, **row, "boxes_checked": int(mask.sum())})
    return _summarize_interval(predicted_total, interval) | {
        "precision": _compute_fraction(true_positive_total, weights @ predicted_counts),
        "recall": _compute_fraction(true_positive_total, weights @ true_counts),
        "boxes": sampled_count,
        "boxes_checked": checked_count,
        "nuclei_checked": int(true_counts.sum()),
        "more_boxes": {
            f"{percent:g}%": estimate_extra_box_count(
                checked_count, designs[0].estimate_population_size(), 100 * half_width / percent
            )
            for percent in half_widths_percent
        },
        "groups": group_rows,
    }


def _render_error_figures(results: Sequence[_BoxResult]) -> dict[str, list[dict[str, str]]]:
    """Return figures of the first false negatives and false positives, by section heading."""
    results = sorted(results, key=lambda result: int(result.box_id))
    errors_by_heading = {
        "Nuclei that you marked, but that were not detected": [
            (result, point) for result in results for point in result.false_negatives.T
        ],
        "Detections that you did not mark as nuclei": [
            (result, point) for result in results for point in result.false_positives.T
        ],
    }
    return {
        heading: [
            result.render_point(point) for result, point in errors[:_MAX_FIGURES_PER_ERROR_TYPE]
        ]
        for heading, errors in errors_by_heading.items()
    }


def estimate(
    folder: PathLike | Sequence[PathLike],
    *,
    points: PathLike | None = None,
    within: float | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Estimate the true count and its 95% confidence interval from the checked boxes.

    The result is also written to the first directory, as `estimate.json` and `estimate.html`.

    Args:
        folder: An output directory of `verify`, or several that were sampled from the same
            results with different seeds.
        points: A file of marked points, or a directory with one file for each image. The default
            is `points.csv` in `folder`, or its latest numbered copy, such as `points (1).csv`.
        within: The target half-width of the interval, in percent of the count, for `more_boxes`.
            The default reports 10, 5 and 2 percent.
        overwrite: Whether to replace the two output files even if they were edited.

    Returns:
        A dictionary with these keys:

        - `count`, `low`, `high`: The corrected count and the ends of its interval.
        - `found`, `bias`: The automatic count, and its error as a fraction of `count`.
        - `precision`, `recall`: The accuracy of the automatic detections, from 0 to 1.
        - `boxes`, `boxes_checked`, `nuclei_checked`: The size of the sample.
        - `more_boxes`: The number of additional boxes that each target half-width needs.
        - `groups`: A row for each image, group and region that has enough checked boxes.
        - `notes`, `methods`: Warnings, and a paragraph for a methods section.

    Raises:
        RancaError: If too few boxes are checked, or the directories or points do not match.
    """
    paths = folder if isinstance(folder, list | tuple) and folder else [folder]
    directories = [VerificationDirectory(parse_path(path, "folder")) for path in paths]
    if within is not None:
        check_number(within, "within", 0.1, 100, integer=False)
    if points is not None and len(directories) > 1:
        raise RancaError(
            f"--points {points} cannot apply to {len(directories)} directories: "
            "omit it, and save a points.csv in each directory"
        )
    points_path = None if points is None else parse_path(points, "points")
    results, notes = _read_box_results(directories, points_path)
    designs = [directory.design for directory in directories]
    half_widths_percent = [within] if within else _DEFAULT_HALF_WIDTHS_PERCENT
    statistics = _compute_statistics(designs, results, half_widths_percent) | {"notes": notes}
    is_blind = {result.is_blind for result in results} - {None} == {True}
    statistics["methods"] = _format_methods(designs[0], statistics, is_blind)
    page = render_template(
        _PAGE_FILENAME,
        **statistics,
        min_box_count=MIN_CHECKED_BOX_COUNT,
        error_figures=_render_error_figures(results),
    )
    OutputManifest.for_command(directories[0].path, "estimate", overwrite).write_files(
        {"estimate.json": json.dumps(statistics, indent=1).encode(), _PAGE_FILENAME: page}
    )
    return statistics
