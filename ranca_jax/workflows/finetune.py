"""`ranca finetune`: adapt a model to a user's labelled images, within a time budget."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ranca_jax.analysis.study import format_truncated_list
from ranca_jax.errors import RancaError
from ranca_jax.finetuning import schedule
from ranca_jax.finetuning.contrast_threshold import fit_contrast_threshold, set_min_contrast
from ranca_jax.finetuning.cropping import MIN_SAMPLE_COUNT, split_into_crops
from ranca_jax.finetuning.datasets import add_labels_from_centres, read_dataset
from ranca_jax.finetuning.model_comparison import (
    MatchCounts,
    find_worse_specimens,
    is_significantly_better,
)
from ranca_jax.finetuning.specimens import (
    Dataset,
    Specimen,
    flatten_specimens,
    group_by_specimen,
    split_specimens,
    subsample_images,
    subsample_specimens,
)
from ranca_jax.finetuning.threshold_search import search_thresholds
from ranca_jax.io.atomic import read_versioned_json, write_json
from ranca_jax.io.models import ModelLike, load_model, resolve_model, save_model
from ranca_jax.measurement.metrics import score
from ranca_jax.model import Model
from ranca_jax.options import Options, parse_options
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.training.config import TrainConfig
from ranca_jax.training.log import MetricsLog
from ranca_jax.training.run import (
    FORMAT_VERSION,
    collect_provenance,
    run_phase,
    start_or_resume_run,
)
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import hash_samples
from ranca_jax.workflows.arguments import PathLike, check_number, parse_path

_CANDIDATE_DIRECTORY_NAME = "candidate"
_MIN_NUCLEUS_COUNT = 20
_HELD_OUT_FRACTION = 0.25
_MAX_HELD_OUT_VOXELS = 2e7
_MAX_TUNING_VOXELS = 1e7
_MAX_PROBE_VOXELS = 3e6  # to decide whether the labels are selective
_MAX_CROSS_VALIDATION_VOXELS = 2e7
# The diameter estimate is kept if it is within _MAX_SIZE_ERROR_OCTAVES of the labels' diameter in
# at least _MIN_CORRECT_SIZE_FRACTION of the images.
_MAX_SIZE_ERROR_OCTAVES = 0.5
_MIN_CORRECT_SIZE_FRACTION = 0.85
# If a smaller fraction of the predicted nuclei is labelled, the labels are taken as selective.
_MIN_LABELLED_FRACTION = 0.55
logger = logging.getLogger(__name__)

Scores = dict[str, float]


@dataclass(frozen=True)
class FinetuningResult:
    """The result of `finetune`.

    Attributes:
        model: The saved model: the fine-tuned one if `improved`, else the starting one.
        held_out: The names of the images that were scored, each by networks and thresholds that
            were fitted without its specimen.
        before: The starting model's scores on those images.
        after: The fine-tuned model's scores on those images, even if it was not saved.
        improved: Whether the fine-tuned model was significantly better, and counted no held-out
            specimen significantly worse.
        candidate_directory: Where the fine-tuned model was saved, if it was better overall but
            counted a specimen worse. Otherwise None.
    """

    model: Model
    held_out: list[str]
    before: Scores
    after: Scores
    improved: bool
    candidate_directory: Path | None = None


class _Candidate(NamedTuple):
    """An adapted model, with its predicted labels for the samples of the held-out specimens."""

    model: Model
    held_out: list[Specimen]
    predictions: list[np.ndarray]


def _read_usable_dataset(path: Path, model: Model, options: Options) -> Dataset:
    """Read the labelled images, and split them into crops if they are few or large."""
    dataset = read_dataset(path, model, options)
    # A checked box without nuclei is a valid example. An empty label file may just be unfinished.
    empty_names = [
        sample.name for sample in dataset if not (sample.true_count or sample.annotated_box)
    ]
    if empty_names:
        logger.warning("skipping images whose labels are empty: %s", ", ".join(empty_names))
    dataset = {sample: dataset[sample] for sample in dataset if sample.name not in empty_names}
    nucleus_count = sum(sample.true_count for sample in dataset)
    crops = split_into_crops(model, dataset) if nucleus_count >= _MIN_NUCLEUS_COUNT else {}
    if len(crops) < MIN_SAMPLE_COUNT:
        raise RancaError(
            f"too little data in {path}: {nucleus_count} nuclei in {len(dataset)} labelled "
            f"image(s); label at least {_MIN_NUCLEUS_COUNT} nuclei, in {MIN_SAMPLE_COUNT} images "
            "or in one that is at least 6 nuclei wide and high"
        )
    return crops


def _choose_sizing(model: Model, samples: Sequence[Sample]) -> Model:
    """Keep the diameter estimate, which suits any magnification, unless it fails on `samples`."""
    if model.config.sizing is None:
        return model
    estimating_model = model.with_settings("sizing", diameter_px=None, planes=None)
    ratios = [
        (sample.get_calibration(estimating_model).diameter_px or 1) / sample.diameter_px
        for sample in samples
        if sample.diameter_px
    ]
    if not ratios:
        return model
    if np.mean(np.abs(np.log2(ratios)) < _MAX_SIZE_ERROR_OCTAVES) >= _MIN_CORRECT_SIZE_FRACTION:
        return estimating_model
    return _fix_nucleus_size(model, samples)


def _fix_nucleus_size(model: Model, samples: Sequence[Sample]) -> Model:
    """Return `model` with its nucleus diameter and depth set to the medians of the labels."""
    if model.config.sizing is None:
        return model
    samples = [sample for sample in samples if sample.label_count]
    diameter_px = float(np.median([sample.diameter_px or 0 for sample in samples]))
    depths = [sample.labelled_depth_planes for sample in samples if sample.is_3d]
    # Upsampling by more than 2 adds no detail, and leaves time for fewer steps.
    diameter_px = round(max(diameter_px, model.config.sizing.least_in_volumes_px / 2), 2)
    depth_planes = round(float(np.median(depths)), 2) if depths else None
    return model.with_settings("sizing", diameter_px=diameter_px, planes=depth_planes)


def _measure_labelled_fraction(model: Model, samples: Sequence[Sample]) -> float:
    """Return the mean fraction of predicted nuclei that overlap a label, where labels are known."""
    fractions = []
    for sample in samples:
        predicted = sample.segment(model).rasterize_labels()
        labelled_ids = np.setdiff1d(predicted[sample.labels > 0], 0)
        unlabelled_ids = np.setdiff1d(
            predicted[sample.labels == 0], np.r_[0, predicted[sample.labels != 0]]
        )
        if nucleus_count := len(labelled_ids) + len(unlabelled_ids):
            fractions.append(len(labelled_ids) / nucleus_count)
    return float(np.mean(fractions or 1))


def _fit_selective_labels(model: Model, specimens: Sequence[Specimen]) -> _Candidate | None:
    """Return `model` with a contrast threshold, or None if contrast does not explain the labels."""
    specimens = subsample_specimens(specimens, _MAX_CROSS_VALIDATION_VOXELS)
    fit = fit_contrast_threshold(model, specimens)
    samples = flatten_specimens(specimens)
    unfiltered_f1, filtered_f1 = (
        MatchCounts.from_predictions(samples, labels).compute_f1_and_count_error()[0]
        for labels in (fit.unfiltered_labels, fit.held_out_labels)
    )
    # A threshold that is unrelated to the labels lowers F1, although it corrects the count.
    if filtered_f1 <= unfiltered_f1:
        return None
    return _Candidate(fit.model, specimens, fit.held_out_labels)


def _train_until(
    config: TrainConfig,
    samples: Sequence[Sample],
    model: Model,
    output_directory: Path,
    deadline: float,
    progress: ProgressCallback,
) -> Model:
    """Train each phase for the steps that fit before `deadline`, a `time.monotonic()` value.

    The step counts are stored in steps.json, so that a resumed run uses the same ones.
    """
    path = output_directory / "steps.json"
    step_counts = read_versioned_json(path, FORMAT_VERSION)["steps"] if path.exists() else {}
    metrics_log = MetricsLog(output_directory)
    phases = schedule.plan_finetuning_phases(config)
    trained_model = Model(config.model, model.networks)
    for phase in phases:
        if phase.name not in step_counts:
            timing = schedule.measure_step_timing(config, phase, samples, trained_model)
            remaining_s = deadline - time.monotonic()
            step_counts[phase.name] = timing.get_step_count(remaining_s, phase is phases[-1])
            write_json(path, {"format_version": FORMAT_VERSION, "steps": step_counts})
        timed_phase = phase.with_steps(step_counts[phase.name])
        trained_model = run_phase(
            config, timed_phase, samples, trained_model, metrics_log, progress
        )
    metrics_log.plot_curves()
    provenance = collect_provenance(config, samples) | {"steps": step_counts}
    return replace(schedule.fill_untrained_networks(trained_model), provenance=provenance)


def _predict_labels(model: Model, specimens: Sequence[Specimen]) -> list[np.ndarray]:
    return [sample.segment(model).rasterize_labels() for sample in flatten_specimens(specimens)]


def _adapt_model(
    model: Model,
    specimens: Sequence[Specimen],
    output_directory: Path,
    deadline: float,
    progress: ProgressCallback,
) -> _Candidate:
    """Fit a contrast threshold to selective labels. Otherwise train the networks."""
    training_samples, held_out = split_specimens(
        specimens, _HELD_OUT_FRACTION, _MAX_HELD_OUT_VOXELS
    )
    tuning_samples = subsample_images(training_samples, _MAX_TUNING_VOXELS)
    start_time = time.monotonic()
    model = _choose_sizing(set_min_contrast(model, None), tuning_samples)
    probe_samples = subsample_images(tuning_samples, _MAX_PROBE_VOXELS)
    is_selective = _measure_labelled_fraction(model, probe_samples) < _MIN_LABELLED_FRACTION
    if is_selective and (candidate := _fit_selective_labels(model, specimens)):
        return candidate
    # For the threshold search and for scoring both models: at most 1/5 of the time.
    tuning_s = (time.monotonic() - start_time) * len(tuning_samples) / len(probe_samples)
    reserved_s = min(5 * tuning_s + 8, max(deadline - start_time, 0) / 5)
    config = schedule.build_finetuning_config(model.config)
    trained_model = _train_until(
        config, training_samples, model, output_directory, deadline - reserved_s, progress
    )
    variants = [trained_model]
    if trained_model.config.clump_stages:
        variants.append(schedule.remove_specialists(trained_model))
    search_deadline = max(deadline - reserved_s / 3, time.monotonic() + reserved_s / 2)
    tuned_model = search_thresholds(variants, tuning_samples, search_deadline)
    return _Candidate(tuned_model, held_out, _predict_labels(tuned_model, held_out))


def _compare_models(starting_model: Model, candidate: _Candidate) -> dict[str, Any]:
    """Score both on the held-out specimens. Return the record for the model's provenance."""
    samples = flatten_specimens(candidate.held_out)
    labels_before = _predict_labels(starting_model, candidate.held_out)
    before = MatchCounts.from_predictions(samples, labels_before)
    after = MatchCounts.from_predictions(samples, candidate.predictions)
    if worse_specimens := find_worse_specimens(after, before, candidate.held_out):
        names = [sample.name for sample in flatten_specimens(worse_specimens)]
        logger.warning("fine-tuning made the count worse in %s", format_truncated_list(names))
    is_better_overall = is_significantly_better(after, before)
    return {
        "held_out": [sample.name for sample in samples],
        "before": score(map(Sample.pair_with_truth, samples, labels_before, strict=True)),
        "after": score(map(Sample.pair_with_truth, samples, candidate.predictions, strict=True)),
        "better_overall": is_better_overall,
        "improved": is_better_overall and not worse_specimens,
    }


def _save_with_record(model: Model, record: dict[str, Any], directory: Path) -> Model:
    model = replace(model, provenance={**model.provenance, "finetuning": record})
    save_model(model, directory)
    return model


def _build_result(model: Model, output_directory: Path) -> FinetuningResult:
    record = model.provenance["finetuning"]
    candidate_directory = output_directory / _CANDIDATE_DIRECTORY_NAME
    return FinetuningResult(
        model,
        record["held_out"],
        record["before"],
        record["after"],
        record["improved"],
        candidate_directory if candidate_directory.is_dir() else None,
    )


def finetune(
    data: PathLike,
    out: PathLike,
    minutes: float = 10,
    model: ModelLike = None,
    *,
    channel: int | str | None = None,
    axes: str | None = None,
    samples: PathLike | None = None,
    progress: ProgressCallback | None = ignore_progress,
) -> FinetuningResult:
    """Fine-tune a model on labelled images, and save it. Repeating the call resumes the run.

    Labels that mark only the brighter nuclei give the model a contrast threshold. Other labels
    train its networks. Unless the result is significantly better on held-out specimens, and counts
    none of them significantly worse, the starting model is saved instead.

    Args:
        data: A result directory, whose corrected label images are used, or one of its label images;
            an image file with its label file beside it; a directory with images/ and labels/, where
            labels are outlines or centres; or a directory that `verify` wrote, with its points.csv.
        out: The output directory, for the model, its metrics and its checkpoints.
        minutes: The total time budget, in minutes; at least 0.5.
        model: The starting model or its directory; by default the shipped model.
        channel: The nuclear channel, as for `segment`.
        axes: The axis order of the image files, as for `segment`.
        samples: A sample sheet with each image's `animal` or `well`. By default a result
            directory's own are used, and otherwise each image file is one specimen.
        progress: Called with the phase's name, the completed steps and the total steps.

    Returns:
        The saved model, and the scores on the held-out images before and after fine-tuning.

    Raises:
        RancaError: If `data` has too few labels, or `out` holds another model or run.
    """
    check_number(minutes, "--minutes", 0.5, integer=False)
    deadline = time.monotonic() + 60 * minutes
    options = parse_options(channel=channel, axes=axes, samples=samples)
    model = resolve_model(model)
    output_directory = parse_path(out, "out")
    progress = resolve_progress(progress)
    dataset = _read_usable_dataset(parse_path(data, "data"), model, options)
    identity = {"starting_model": model.hash, "data": hash_samples([*dataset]), "minutes": minutes}
    labelled_samples = add_labels_from_centres(model, [*dataset])
    specimens = group_by_specimen(dict(zip(labelled_samples, dataset.values(), strict=True)))
    if len(specimens) < len(dataset):  # a resumed run must hold out the same samples
        names = [[sample.name for sample in specimen] for specimen in specimens]
        identity["specimens"] = xxhash.xxh3_64_hexdigest(repr(names).encode())
    start_or_resume_run(output_directory / "finetuning.json", identity)
    if (output_directory / "model.json").exists():
        return _build_result(load_model(output_directory), output_directory)

    candidate = _adapt_model(model, specimens, output_directory, deadline, progress)
    record = identity | _compare_models(model, candidate)
    if record["better_overall"] and not record["improved"]:
        _save_with_record(candidate.model, record, output_directory / _CANDIDATE_DIRECTORY_NAME)
    saved_model = candidate.model if record["improved"] else model
    return _build_result(_save_with_record(saved_model, record, output_directory), output_directory)
