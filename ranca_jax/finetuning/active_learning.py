"""Selection of the crops that are most useful to label: uncertain, crowded and diverse."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranca_jax.calibration.sampling import sample_boxes_evenly
from ranca_jax.geometry import Box
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.tables import read_table
from ranca_jax.io.text import unescape_formula
from ranca_jax.networks.outputs import FOREGROUND
from ranca_jax.pipeline import WindowSegmentation

SUGGESTIONS_FILENAME = "suggestions.csv"
_CROP_SIDE_PX = 128  # in working pixels: 6 to 10 nucleus diameters
_CROP_PLANE_COUNT = 12  # in working planes


class CropScore(NamedTuple):
    uncertainty: float  # approximately the expected number of wrong nuclei
    nucleus_count: int
    clumped_count: int
    features: tuple[float, ...]  # appearance: contrast, background, texture, size and density


def generate_candidate_boxes(
    shape: tuple[int, ...], calibration: Calibration, count: int
) -> Iterator[Box]:
    """Yield up to about `count` disjoint (z, y, x) boxes, evenly spaced in an image of `shape`."""
    plane_count, *plane_shape = (shape[axis] for axis in calibration.axes)
    side_px = round(_CROP_SIDE_PX / calibration.grid.zoom)
    depth = min(_CROP_PLANE_COUNT * calibration.grid.binning, plane_count)
    tiled_shape = (length // side_px * side_px or length for length in plane_shape)
    for slab, *yx_box in sample_boxes_evenly((plane_count // depth, *tiled_shape), side_px, count):
        box = (slice(slab.start * depth, slab.stop * depth), *yx_box)
        yield tuple(box[axis] for axis in np.argsort(calibration.axes))


def score_crop(segmentation: WindowSegmentation) -> CropScore:
    """Return the uncertainty, counts and appearance features of a segmented crop."""
    labels = segmentation.rasterize_labels()
    instances = segmentation.instances
    voxel_counts = np.bincount(labels.ravel())
    label_ids = np.flatnonzero(voxel_counts[1:]) + 1
    image = np.nan_to_num(segmentation.raw.astype(np.float32), posinf=0, neginf=0)
    background, median, peak = np.percentile(image, [5, 50, 99.5])
    contrast = max(peak - background, 1e-9)
    features = (
        np.log(contrast),
        (median - background) / contrast,
        np.log(np.abs(np.diff(image)).mean() / contrast + 1e-3),
        np.log(np.median(voxel_counts[label_ids])) if len(label_ids) else 0,
        np.sqrt(1 - voxel_counts[0] / labels.size),
    )
    # Missed nuclei have no confidence. They are estimated from the area whose quantized foreground
    # probability is raised, but below a half.
    foreground = segmentation.maps[:, FOREGROUND]
    missed_count = np.count_nonzero((foreground > 40) & (foreground < 128)) / 400
    error_count = np.sum(1 - instances.confidence[label_ids] + instances.uncertainty[label_ids])
    return CropScore(
        float(error_count + missed_count),
        len(label_ids),
        int(segmentation.from_clump[label_ids].sum()),
        tuple(map(float, features)),
    )


def select_crops(
    scores: Sequence[CropScore], count: int, diversity_exponent: float = 1
) -> list[int]:
    """Select crops greedily, by acquisition score times feature distance to those selected.

    Args:
        scores: The score of each candidate crop.
        count: The maximum number of crops to select.
        diversity_exponent: The exponent of the feature distance. With 0, it is ignored.

    Returns:
        Indices into `scores`, best first. A crop whose acquisition score is 0 is never selected.
    """
    acquisition_scores = np.sqrt([crop.uncertainty + 0.2 * crop.clumped_count for crop in scores])
    candidates = np.flatnonzero(acquisition_scores > 0)
    if not len(candidates):
        return []
    features = np.array([scores[index].features for index in candidates.tolist()], float)
    features /= features.std(0) + 1e-9
    distances = np.full(len(candidates), 3.0)
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        priorities = acquisition_scores[candidates] * (distances + 1e-3) ** diversity_exponent
        priorities[selected] = -1
        selected.append(int(priorities.argmax()))
        distances = np.minimum(distances, np.linalg.norm(features - features[selected[-1]], axis=1))
    return candidates[selected].tolist()


def read_suggestions(directory: Path) -> list[dict[str, str]]:
    """Return the rows of the suggestions.csv in `directory`, or [] if it has none."""
    if not (path := directory / SUGGESTIONS_FILENAME).exists():
        return []
    rows = read_table(path, {"crop": ("crop",)}, bool, "a column crop")
    return [
        {"rank": "", "crop": ""}
        | {name: unescape_formula(cell) for name, cell in row.cells.items()}
        for row in rows
    ]
