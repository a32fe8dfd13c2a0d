"""`ranca evaluate`: score predicted labels against ground truth, paired by file name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.label_files import (
    LABEL_SUFFIXES,
    check_shapes_match,
    find_label_files,
    get_image_name,
    is_point_file,
    open_label_item,
    read_labels,
)
from ranca_jax.io.read.formats import READERS, list_files
from ranca_jax.io.read.points import POINT_SUFFIXES, ImageGeometry, read_centres
from ranca_jax.measurement.metrics import CentreAnnotations, score_pairs
from ranca_jax.results.stored import open_results
from ranca_jax.workflows.arguments import PathLike, parse_path


def _find_prediction(
    true_path: Path, paths_by_name: dict[str, list[Path]], directory: Path
) -> Path:
    """Return the file for `true_path`. `x_labels.tif` is preferred, as `x.tif` may be the image."""
    name = get_image_name(true_path)
    candidates = paths_by_name.get(true_path.stem) or paths_by_name.get(name)
    if not candidates:
        raise RancaError(
            f"{directory} has no prediction for {true_path.name}: add {name}_labels.tif"
        )
    return max(candidates, key=lambda path: path.name.endswith("_labels.tif"))


def _read_geometry(predicted_path: Path) -> ImageGeometry:
    """Return the geometry of the input that a prediction was made from, or else of its labels."""
    with suppress(RancaError, KeyError):  # not a result directory, or its input is gone
        image = open_results(predicted_path.parent)[get_image_name(predicted_path)]
        return ImageGeometry.from_source(image.image_item.source)
    return ImageGeometry.from_source(open_label_item(predicted_path).source)


def _read_pair(
    true_path: Path, predicted_path: Path
) -> tuple[np.ndarray | CentreAnnotations, np.ndarray]:
    predicted_labels = read_labels(predicted_path).clip(0)
    shape = predicted_labels.shape
    if is_point_file(true_path):
        centres = read_centres(true_path, shape, _read_geometry(predicted_path))
        return CentreAnnotations(centres), predicted_labels
    true_labels = read_labels(true_path, shape)
    check_shapes_match(true_path, true_labels.shape, predicted_path, shape)
    return true_labels, predicted_labels


def evaluate(true_dir: PathLike, predicted_dir: PathLike) -> dict[str, Any]:
    """Score a directory of predicted labels against a directory of ground truth.

    Args:
        true_dir: A directory with a label image, an outline file or a CSV of centres per image.
        predicted_dir: A directory with `<name>_labels.tif` or `<name>.tif` for each of them.

    Returns:
        The scores of `score`, pooled over all images. The key `each` has a row per image.

    Raises:
        RancaError: If a prediction is missing, or its shape differs from the ground truth's.
    """
    true_dir = parse_path(true_dir, "true_dir")
    predicted_dir = parse_path(predicted_dir, "predicted_dir")
    paths_by_name = find_label_files(predicted_dir, tuple(READERS))
    true_paths = list_files(true_dir, LABEL_SUFFIXES) or list_files(true_dir, POINT_SUFFIXES)
    if not true_paths:
        raise RancaError(
            f"{true_dir} has no label files: give a directory of label images, outlines or "
            "CSV files of centres"
        )
    predicted_paths = [_find_prediction(path, paths_by_name, predicted_dir) for path in true_paths]
    pooled_scores, image_scores = score_pairs(
        map(_read_pair, true_paths, predicted_paths, strict=True)
    )
    rows = [
        {"image": get_image_name(path)}
        | {name: value for name, value in scores.items() if name != "images"}
        for path, scores in zip(true_paths, image_scores, strict=True)
    ]
    return pooled_scores | {"each": rows}
