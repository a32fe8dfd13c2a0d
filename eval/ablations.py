"""Measure what each component of RANCA contributes on real tissue. Run it again to resume.

    RANCA_DATA=DATA python -m eval.ablations

All networks but the size network are retrained with the default config. `--share` is the fraction
of its steps to run.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import ranca_jax
from eval.tables import format_table, load_or_compute
from ranca_jax.config import UNetConfig
from ranca_jax.finetuning.schedule import measure_step_timing, plan_finetuning_phases
from ranca_jax.io.label_files import find_pairs
from ranca_jax.model import SIZE_NETWORK, Model, NetworkSequence
from ranca_jax.process_setup import configure_process, retain_large_allocations
from ranca_jax.training.config import TrainConfig, read_config
from ranca_jax.training.log import MetricsLog
from ranca_jax.training.phases import Phase, plan_phases
from ranca_jax.training.run import run_phase, score_model, start_or_resume_run
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import assign_halves, load_samples, read_samples

TISSUE_DATASETS = ("bitdepth", "intestine", "polyps")
# Run densely on tissue, this single network takes about as long as the full method.
BASELINE_BACKBONE = UNetConfig(widths=(48, 96, 128, 160), depths=(1, 2, 1, 1), planes=2)


def _train_phases(
    directory: Path,
    config: TrainConfig,
    phases: Sequence[Phase],
    samples: Sequence[Sample],
    model: Model,
) -> tuple[Model, float]:
    """Return the trained model and the training time in seconds.

    The time is computed from the step counts, since a resumed run's wall time would be too short.
    """
    model = replace(model, config=config.model)
    seconds = 0.0
    for phase in phases:
        step_s = _measure_step_seconds(directory, config, phase, samples, model)
        seconds += phase.schedule.steps * step_s
        model = run_phase(config, phase, samples, model, MetricsLog(directory))
    return model, seconds


def _measure_step_seconds(
    directory: Path, config: TrainConfig, phase: Phase, samples: Sequence[Sample], model: Model
) -> float:
    """Return the duration of one training step of `phase`, cached in `directory`."""
    timing = load_or_compute(
        directory / f"{phase.name}-pace.json",
        lambda: {"step": measure_step_timing(config, phase, samples, model).step_s},
    )
    return float(timing["step"])


def _score_variant(
    model: Model, sequence: NetworkSequence, test_sets: dict[str, list[Sample]]
) -> dict[str, Any]:
    """Return the f1 on each of `test_sets`, and the time of a second, already compiled pass."""
    scores = {
        name: score_model(model, samples, sequence)["f1"] for name, samples in test_sets.items()
    }
    start = time.perf_counter()
    for samples in test_sets.values():
        score_model(model, samples, sequence)
    return scores | {"seconds": f"{time.perf_counter() - start:.1f}"}


def main(
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/ablations"),
    step_fraction: Annotated[float, typer.Option("--share")] = 0.05,
    seed: int = 0,
) -> None:
    configure_process()
    retain_large_allocations()
    data_directory = Path(os.environ["RANCA_DATA"])
    config = read_config("default.yaml").model_copy(update={"seed": seed})
    identity = {
        "config": config.model_dump(mode="json"),
        "rival": BASELINE_BACKBONE.model_dump(mode="json"),
        "share": step_fraction,
    }
    start_or_resume_run(output_directory / "ablations.json", identity)
    samples = assign_halves(load_samples(config.data, seed), seed, has_unbounded_source=True)
    size_network = ranca_jax.load_model().networks[SIZE_NETWORK]
    initial_model = Model(config.model, {SIZE_NETWORK: size_network})

    def plan_shortened_phases(config: TrainConfig) -> list[Phase]:
        return [
            phase.with_steps(round(step_fraction * phase.schedule.steps))
            for phase in plan_phases(config)[1:]
        ]

    full_model, training_s = _train_phases(
        output_directory / "whole", config, plan_shortened_phases(config), samples, initial_model
    )

    # Retrain only the second stage, without cross-training.
    uncrossed_config = config.model_copy(update={"cross_training": False})
    reused_networks = {
        name: weights for name, weights in full_model.networks.items() if "stage2" not in name
    }
    uncrossed_model, _ = _train_phases(
        output_directory / "uncrossed",
        uncrossed_config,
        plan_shortened_phases(uncrossed_config)[1:2],
        samples,
        replace(full_model, networks=reused_networks),
    )

    # Train one larger network for as long as the full model trained.
    baseline_model_config = config.model.model_copy(
        update={"backbone": BASELINE_BACKBONE, "specialist": None, "stages": 1, "clump_stages": 0}
    )
    baseline_config = config.model_copy(update={"model": baseline_model_config})
    baseline_directory = output_directory / "rival"
    [phase] = plan_finetuning_phases(baseline_config)
    initial_model = replace(initial_model, config=baseline_model_config)
    step_s = _measure_step_seconds(
        baseline_directory, baseline_config, phase, samples, initial_model
    )
    phase = phase.with_steps(round(training_s / step_s))
    baseline_model, _ = _train_phases(
        baseline_directory, baseline_config, [phase], samples, initial_model
    )

    full_sequence = NetworkSequence.from_config(config.model)
    first_stage = NetworkSequence.from_config(config.model, fast=True)
    cascade = NetworkSequence(full_sequence.stages)
    variants = {
        "first network": (full_model, first_stage),
        "cascade": (full_model, cascade),
        "cascade without cross-training": (uncrossed_model, cascade),
        "full method": (full_model, full_sequence),
        "one network with equal inference and training time": (baseline_model, first_stage),
    }
    test_sets = {
        name: read_samples(find_pairs(data_directory / name / "test")) for name in TISSUE_DATASETS
    }
    print(f"Each of the last two variants trained for {training_s / 60:.0f} minutes.")
    print(
        format_table(
            {"variant": name} | _score_variant(model, sequence, test_sets)
            for name, (model, sequence) in variants.items()
        )
    )


if __name__ == "__main__":
    typer.run(main)
