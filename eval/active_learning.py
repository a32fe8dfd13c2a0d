"""Compare suggested with random crops of equal area. Ground-truth labels replace the user's.

    python -m eval.active_learning POOL_DIR TEST_DIR runs/quick --out runs/active

The initial model must not have been trained on the pool: `quick.yaml` trains on simulation only.
Every trial fine-tunes the first stage for the same number of steps, and scores that stage.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import ranca_jax
from eval.tables import format_mean_and_std, format_table, load_or_compute
from ranca_jax.calibration.estimate import calibrate_array
from ranca_jax.finetuning.active_learning import (
    CropScore,
    generate_candidate_boxes,
    score_crop,
    select_crops,
)
from ranca_jax.finetuning.schedule import (
    build_finetuning_config,
    fill_untrained_networks,
    plan_finetuning_phases,
)
from ranca_jax.io.label_files import find_pairs
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.model import Model
from ranca_jax.pipeline import segment_array
from ranca_jax.process_setup import configure_process
from ranca_jax.training.log import MetricsLog
from ranca_jax.training.run import run_phase, score_model
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import read_samples


def _select_first_nonempty(scores: Sequence[CropScore], count: int) -> list[int]:
    """Select at random, since `scores` is shuffled. Skip empty crops, which nobody would label."""
    return [index for index, score in enumerate(scores) if score.nucleus_count][:count]


# The keys are also part of the names of cached results.
STRATEGIES: dict[str, Callable[[Sequence[CropScore], int], list[int]]] = {
    "random": _select_first_nonempty,
    "doubt and crowding": partial(select_crops, diversity_exponent=0),
    "doubt, crowding and variety": partial(select_crops, diversity_exponent=1),
}


def _score_candidates(model: Model, pool: Sequence[Sample]) -> list[tuple[Sample, CropScore]]:
    candidates = []
    for sample in pool:
        calibration = calibrate_array(model, sample.image)
        for box in generate_candidate_boxes(sample.image.shape, calibration, 4):
            labels = renumber_labels(sample.labels[box])
            crop = Sample(sample.name, sample.image[box], labels, source_calibration=calibration)
            candidates.append((crop, score_crop(segment_array(model, crop.image, calibration))))
    return candidates


def _finetune_first_stage(model: Model, crops: list[Sample], step_count: int, seed: int) -> Model:
    config = build_finetuning_config(model.config, seed=seed)
    config = config.model_copy(update={"pool_mpx": 1, "round_steps": step_count})
    phase = plan_finetuning_phases(config)[0].with_steps(step_count)
    model = replace(model, config=config.model)
    with tempfile.TemporaryDirectory() as directory:
        model = run_phase(config, phase, crops, model, MetricsLog(Path(directory)))
    return fill_untrained_networks(model)


def main(
    pool_directory: Path,
    test_directory: Path,
    model_path: Path,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/active"),
    budgets: Annotated[str, typer.Option(help="Comma-separated numbers of crops.")] = "6,12",
    step_count: Annotated[int, typer.Option("--steps")] = 400,
    seed_count: Annotated[int, typer.Option("--seeds")] = 3,
) -> None:
    configure_process()
    model = ranca_jax.load_model(model_path)
    first_stage_config = model.config.model_copy(update={"stages": 1, "clump_stages": 0})
    initial_model = replace(model, config=first_stage_config)
    test_samples = read_samples(find_pairs(test_directory))
    candidates = _score_candidates(model, read_samples(find_pairs(pool_directory)))

    def run_trial(strategy: str, crop_count: int, seed: int) -> dict[str, float]:
        # Each seed uses a different half of the pool, or a strategy would select the same crops.
        permutation = np.random.default_rng(seed).permutation(len(candidates))
        subset = [candidates[index] for index in permutation[::2]]
        selected_indices = STRATEGIES[strategy]([score for _, score in subset], crop_count)
        crops = [subset[index][0] for index in selected_indices]
        finetuned_model = _finetune_first_stage(initial_model, crops, step_count, seed)
        scores = score_model(finetuned_model, test_samples)
        return scores | {"labelled": sum(crop.label_count for crop in crops)}

    initial_f1 = score_model(initial_model, test_samples)["f1"]
    rows = [{"strategy": "no fine-tuning", "crops": 0, "f1": initial_f1}]
    for strategy in STRATEGIES:
        for crop_count in map(int, budgets.split(",")):
            trials = [
                load_or_compute(
                    output_directory / f"{strategy} {crop_count} {step_count} {seed}.json",
                    partial(run_trial, strategy, crop_count, seed),
                )
                for seed in range(seed_count)
            ]
            rows.append(
                {
                    "strategy": strategy,
                    "crops": crop_count,
                    "f1": format_mean_and_std(trial["f1"] for trial in trials),
                    "nuclei labelled": round(np.mean([trial["labelled"] for trial in trials])),
                }
            )
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
