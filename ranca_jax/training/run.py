"""A resumable training run in an output directory."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from ranca_jax.calibration.estimate import calibrate_array
from ranca_jax.config import validate_settings
from ranca_jax.errors import RancaError
from ranca_jax.io.atomic import create_directory, describe_changes, read_versioned_json, write_json
from ranca_jax.io.models import load_model, save_model
from ranca_jax.measurement.metrics import score
from ranca_jax.migrations.training_runs import get_stored_defaults, get_unresumable_reason
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.pipeline import segment_array
from ranca_jax.progress import ProgressCallback, ignore_progress
from ranca_jax.training.config import TrainConfig, read_config
from ranca_jax.training.log import MetricsLog
from ranca_jax.training.phases import Phase, plan_phases
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import assign_halves, hash_samples, load_samples
from ranca_jax.training.train_phase import train_phase

FORMAT_VERSION = 2
_LOGGED_SCORES = ("dice", "jaccard", "f1", "touching_recall", "count_error")
logger = logging.getLogger(__name__)


def score_model(
    model: Model, samples: Sequence[Sample], sequence: NetworkSequence | None = None
) -> dict[str, float]:
    """Return the scores on `samples` with default options, using `sequence` or all networks."""
    segmentations = (
        segment_array(model, sample.image, calibrate_array(model, sample.image), sequence)
        for sample in samples
    )
    return score(
        (sample.labels, segmentation.rasterize_labels())
        for sample, segmentation in zip(samples, segmentations, strict=True)
    )


def _apply_stored_defaults(identity_path: Path, config: TrainConfig) -> TrainConfig:
    """Return `config` with the defaults that an existing run began with."""
    if not identity_path.exists():
        return config
    defaults = get_stored_defaults(read_versioned_json(identity_path, FORMAT_VERSION))
    unset_keys = defaults.keys() - config.model_fields_set
    return config.model_copy(update={key: defaults[key] for key in unset_keys})


def _is_finished_and_unresumable(identity_path: Path, config: TrainConfig) -> bool:
    """Return whether a run of `config` is complete, but has no checkpoints that can be restored."""
    if not (identity_path.exists() and identity_path.with_name("model.json").exists()):
        return False
    stored = read_versioned_json(identity_path, FORMAT_VERSION)
    return (
        get_unresumable_reason(stored, is_finished=True) is not None
        and validate_settings(TrainConfig, stored["config"], identity_path) == config
    )


def start_or_resume_run(path: Path, identity: dict[str, Any]) -> None:
    """Record a new run, or check that the existing run is the same one.

    Args:
        path: The JSON file that identifies the run, inside the run's output directory.
        identity: The settings and data hashes that a resumed run must match.

    Raises:
        RancaError: If the directory holds another model, or a run that cannot be resumed.
    """
    directory = path.parent
    create_directory(directory)
    identity = {"format_version": FORMAT_VERSION, **identity}
    has_model = (directory / "model.json").exists()
    if not path.exists():
        if has_model or (directory / "checkpoints").exists():
            raise RancaError(
                f"{directory} already holds a model or checkpoints: choose another output directory"
            )
        write_json(path, identity)
        return
    stored = read_versioned_json(path, FORMAT_VERSION)
    if reason := get_unresumable_reason(stored, is_finished=has_model):
        raise RancaError(f"{directory} {reason}: choose another output directory")
    if changes := describe_changes(stored, identity):
        raise RancaError(
            f"{directory} holds a run with other settings: {', '.join(changes)}; "
            "restore them to resume, or choose another output directory"
        )


def run_phase(
    config: TrainConfig,
    phase: Phase,
    samples: Sequence[Sample],
    model: Model,
    metrics_log: MetricsLog,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Train or resume one phase, and log its losses.

    Args:
        config: The training config.
        phase: The networks to train, and their schedule.
        samples: The stored training images.
        model: The networks trained so far. One that `phase` also names starts from these weights.
        metrics_log: Receives the losses. Checkpoints are written under its directory.
        progress: Called with the phase's name, the completed steps and the total steps.

    Returns:
        `model` with the phase's networks added or replaced.
    """

    def report_losses(step: int, losses: list[float]) -> None:
        metrics_log.add_entry(phase=phase.name, step=step, loss=[round(loss, 5) for loss in losses])
        progress(phase.name, step, phase.schedule.steps)

    checkpoint_directory = metrics_log.directory / "checkpoints" / phase.name
    networks = train_phase(config, phase, samples, model, checkpoint_directory, report_losses)
    return replace(model, networks={**model.networks, **networks})


def collect_provenance(config: TrainConfig, samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the versions, devices, data and config of a run, for model.json."""
    return {
        "versions": {name: version(name) for name in ("ranca-jax", "jax", "flax", "optax")},
        "date": time.strftime("%Y-%m-%d"),
        "devices": [device.device_kind for device in jax.local_devices()],
        "images": len(samples),
        "nuclei": sum(sample.label_count for sample in samples),
        "data_hash": hash_samples(samples),
        "training": config.model_dump(mode="json", exclude={"model"}),
    }


def train(
    config: TrainConfig | str | Path, out: str | Path, progress: ProgressCallback = ignore_progress
) -> Model:
    """Train a model from scratch. Repeating the call resumes an interrupted run.

    Args:
        config: A `TrainConfig`, a YAML file, or the name of a shipped config ("quick.yaml").
        out: The output directory, for the model, its metrics and its checkpoints.
        progress: Called with the phase's name, the completed steps and the total steps.

    Returns:
        The trained model, which is also saved in `out`.

    Raises:
        RancaError: If the config or data is invalid, `out` holds another run, or training diverges.
    """
    config = config if isinstance(config, TrainConfig) else read_config(config)
    output_directory = Path(out)
    create_directory(output_directory)
    identity_path = output_directory / "training.json"
    config = _apply_stored_defaults(identity_path, config)
    if _is_finished_and_unresumable(identity_path, config):
        return load_model(output_directory)
    samples = load_samples(config.data, config.seed)
    validation_samples = load_samples(config.validation, config.seed, rng_stream=1)
    has_unbounded_source = any(source.is_unbounded for source in config.data)
    if not (has_unbounded_source or any(sample.label_count for sample in samples)):
        raise RancaError(
            f"the labels of the {len(samples)} image(s) in the config's data hold no nuclei: "
            "give each nucleus a positive id in labels/"
        )
    identity = {"config": config.model_dump(mode="json"), "data": hash_samples(samples)}
    start_or_resume_run(identity_path, identity)
    model = Model(config.model, {})
    metrics_log = MetricsLog(output_directory)
    assigned_samples = assign_halves(samples, config.seed, has_unbounded_source)
    for phase in plan_phases(config):
        model = run_phase(config, phase, assigned_samples, model, metrics_log, progress)
        sequence = phase.validation_sequence
        if sequence and validation_samples and phase.name not in metrics_log.validation_scores:
            scores = score_model(model, validation_samples, sequence)
            metrics_log.add_entry(phase=phase.name, validation=scores)
            summary = ", ".join(f"{name} {scores[name]:.3f}" for name in _LOGGED_SCORES)
            logger.info("%s: %s", phase.name, summary)
    metrics_log.plot_curves()
    provenance = collect_provenance(config, samples) | {"validation": metrics_log.validation_scores}
    model = replace(model, provenance=provenance)
    save_model(model, output_directory)
    return model
