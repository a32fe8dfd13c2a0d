"""A contrast threshold that makes a model count only the labelled subset of the nuclei."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ranca_jax.finetuning.model_comparison import select_scored_labels
from ranca_jax.finetuning.specimens import Specimen, flatten_specimens
from ranca_jax.model import Model
from ranca_jax.postprocessing.contrast_filter import measure_contrasts, remove_low_contrast
from ranca_jax.postprocessing.decode import Instances
from ranca_jax.training.samples import Sample

_MAX_FOLD_COUNT = 10
_MAX_CANDIDATE_COUNT = 2000


class ContrastFit(NamedTuple):
    """The result of `fit_contrast_threshold`. Labels are in the order of the samples.

    Attributes:
        model: The model with the threshold that was fitted to all specimens.
        unfiltered_labels: Each sample's predicted labels without a threshold.
        held_out_labels: Each sample's labels with a threshold fitted to other specimens only.
    """

    model: Model
    unfiltered_labels: list[np.ndarray]
    held_out_labels: list[np.ndarray]


class _Prediction(NamedTuple):
    instances: Instances
    contrasts: np.ndarray  # by label id
    labels: np.ndarray
    scored_contrasts: np.ndarray  # of the nuclei in the annotated part of the image


def _predict_contrasts(model: Model, sample: Sample) -> _Prediction:
    calibration = sample.get_calibration(model)
    segmentation = sample.segment(model, calibration)
    contrasts = measure_contrasts(sample.image, segmentation.instances, calibration)
    labels = segmentation.rasterize_labels()
    scored_ids = np.unique(labels[select_scored_labels(sample, labels) > 0])
    return _Prediction(segmentation.instances, contrasts, labels, contrasts[scored_ids])


def find_best_threshold(contrasts: Sequence[np.ndarray], true_counts: Sequence[int]) -> float:
    """Return the threshold with the least sum of the images' absolute count errors.

    Args:
        contrasts: For each image, the contrasts of its predicted nuclei.
        true_counts: For each image, the number of labelled nuclei.

    Returns:
        The midpoint between two consecutive contrasts, or a value below all. Of equally good
        thresholds, the lowest.
    """
    values = np.unique(np.concatenate(contrasts))
    candidates = np.r_[values.min(initial=0) - 1, (values[:-1] + values[1:]) / 2]
    candidates = candidates[:: 1 + len(candidates) // _MAX_CANDIDATE_COUNT]
    errors = sum(
        np.abs(len(image_values) - np.searchsorted(np.sort(image_values), candidates) - true_count)
        for image_values, true_count in zip(contrasts, true_counts, strict=True)
    )
    return float(candidates[np.argmin(errors)])


def set_min_contrast(model: Model, min_contrast: float | None) -> Model:
    """Return `model` with this contrast threshold; None for no threshold."""
    return replace(model, config=model.config.model_copy(update={"min_contrast": min_contrast}))


def fit_contrast_threshold(model: Model, specimens: Sequence[Specimen]) -> ContrastFit:
    """Fit `ModelConfig.min_contrast` to the labelled counts, and cross-validate it by specimen.

    Args:
        model: The model that finds all nuclei. It must have no threshold.
        specimens: At least 2 specimens.

    Returns:
        The fitted model, whose weights are unchanged, and the labels to score it by.
    """
    # A bright tissue edge sets the image's contrast, and must not affect which nuclei are found.
    model = replace(model, config=model.config.model_copy(update={"contrast_share": 0.0}))
    samples = flatten_specimens(specimens)
    predictions = [_predict_contrasts(model, sample) for sample in samples]
    folds = (np.arange(len(specimens)) % _MAX_FOLD_COUNT).repeat(list(map(len, specimens)))

    def fit_threshold(is_used: np.ndarray) -> float:
        indices = np.flatnonzero(is_used).tolist()
        return find_best_threshold(
            [predictions[index].scored_contrasts for index in indices],
            [samples[index].true_count for index in indices],
        )

    thresholds = {fold: fit_threshold(folds != fold) for fold in set(folds)}
    held_out_labels = [
        remove_low_contrast(instances, contrasts, thresholds[fold]).rasterize_labels(labels.shape)
        for (instances, contrasts, labels, _), fold in zip(predictions, folds, strict=True)
    ]
    return ContrastFit(
        set_min_contrast(model, fit_threshold(np.ones(len(samples), bool))),
        [prediction.labels for prediction in predictions],
        held_out_labels,
    )
