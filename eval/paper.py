"""Reproduce the paper's tables and figures. Run it again to resume.

    python -m eval.paper DATA/bbbc038 --out runs/experiments [--config paper.yaml]

`--fields 41,71` adds receptive fields to the one in the config. `--stardist` takes a directory of
StarDist's label images for the test split.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure

import ranca_jax
from eval.baselines import segment_with_otsu, train_random_forest
from eval.protocol import Protocol, crop_centre
from eval.tables import format_table, load_or_compute
from ranca_jax.config import DeepCellConfig
from ranca_jax.io.label_files import read_labels
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.process_setup import configure_process
from ranca_jax.training.config import TrainConfig, read_config
from ranca_jax.training.phases import plan_phases
from ranca_jax.training.run import start_or_resume_run

OVERLAP_METRIC_TITLES = {
    "dice": "Dice",
    "dice_fp": "Dice FP",
    "dice_fn": "Dice FN",
    "jaccard": "Jaccard",
}
# The paper's Table 2, on its own labels, in the order of OVERLAP_METRIC_TITLES.
PUBLISHED_OVERLAPS = {
    "ilastik": (90.24, 8.72, 10.80, 82.22),
    "U-Net": (82.50, 35.00, 0.02, 70.21),
    "RANCA": (92.16, 9.47, 6.21, 85.46),
}
# The paper's Table 3: the Dice of (CAC, RANCA) by receptive field.
PUBLISHED_DICE = {
    31: (81.65, 82.85),
    41: (83.35, 85.73),
    51: (85.79, 86.14),
    61: (85.98, 86.08),
    71: (88.04, 89.24),
    81: (86.56, 87.92),
}
CLUMP_THRESHOLDS = {
    "ovality": (1, 2, 3, 6),
    "concavity_px": (0, 10, 30, 120),
    "area_px": (0, 150, 500, 3000),
}

Experiment = Callable[[Protocol, TrainConfig, int], dict]


def _train_deepcell(protocol: Protocol, config: TrainConfig, receptive_field: int) -> Model:
    backbone = config.model.backbone.model_copy(update={"receptive_field": receptive_field})
    model_config = config.model.model_copy(update={"backbone": backbone})
    config = config.model_copy(update={"model": model_config})
    return protocol.train_model(f"deepcell-{receptive_field}", config)


def _score_variants(protocol: Protocol, config: TrainConfig, receptive_field: int) -> dict:
    """Return the scores of the first network, of the cascade (CAC) and of the full method."""
    model = _train_deepcell(protocol, config, receptive_field)
    first_stage = NetworkSequence.from_config(model.config, fast=True)
    return {
        "one network": protocol.score_model(model, first_stage),
        "CAC": protocol.score_model(model, clump_stages=0),
        "RANCA": protocol.score_model(model),
    }


def _score_phases(protocol: Protocol, config: TrainConfig, receptive_field: int) -> dict:
    """Return the scores after each training phase."""
    model = _train_deepcell(protocol, config, receptive_field)
    return {
        phase.name: protocol.score_model(model, phase.validation_sequence)
        for phase in plan_phases(config)
    }


def _sweep_clump_thresholds(protocol: Protocol, config: TrainConfig, receptive_field: int) -> dict:
    """Return the Dice at each value in `CLUMP_THRESHOLDS`, varying one threshold at a time."""
    model = _train_deepcell(protocol, config, receptive_field)
    clumps = config.model.clumps
    compute_dice = cache(lambda clumps: protocol.score_model(model, clumps=clumps)["dice"])
    return {
        name: [compute_dice(clumps.model_copy(update={name: value})) for value in values]
        for name, values in CLUMP_THRESHOLDS.items()
    }


def _score_baselines(protocol: Protocol, stardist_directory: Path | None) -> dict[str, dict]:
    score = protocol.score_segmenter
    experiments = {
        "Local Otsu and watershed": lambda: score(segment_with_otsu),
        "Random forest": lambda: score(train_random_forest(protocol.train_samples)),
        "Shipped model (other data)": lambda: score(
            lambda sample: ranca_jax.segment(sample.image[0]).labels[None]
        ),
    }
    if stardist_directory:
        experiments["StarDist (other data)"] = lambda: score(
            lambda sample: crop_centre(read_labels(stardist_directory / f"{sample.name}.tif"))
        )
    return {
        name: load_or_compute(protocol.output_directory / f"{name}.json", experiment)
        for name, experiment in experiments.items()
    }


def format_table_2(results: dict[str, dict]) -> str:
    """Tabulate the overlap metrics of each method in `results`, above the published ones."""
    measured_rows = (
        {"method": name}
        | {title: f"{100 * scores[key]:.2f}" for key, title in OVERLAP_METRIC_TITLES.items()}
        | {"f1": scores["f1"]}
        for name, scores in results.items()
    )
    published_rows = (
        {"method": f"In the paper: {name}"}
        | {
            title: f"{value:.2f}"
            for title, value in zip(OVERLAP_METRIC_TITLES.values(), values, strict=True)
        }
        for name, values in PUBLISHED_OVERLAPS.items()
    )
    return format_table([*measured_rows, *published_rows])


def format_table_3(results_by_field: dict[int, dict]) -> str:
    """Tabulate each variant's Dice and f1 by receptive field, beside the published Dice."""
    return format_table(
        {"field": receptive_field}
        | {f"{name} Dice": f"{100 * scores['dice']:.2f}" for name, scores in results.items()}
        | {f"{name} f1": scores["f1"] for name, scores in results.items()}
        | {"paper's CAC, RANCA": "{:.2f}, {:.2f}".format(*PUBLISHED_DICE[receptive_field])}
        for receptive_field, results in results_by_field.items()
    )


def plot_figure_10(dice_by_threshold: dict[str, list[float]], path: Path) -> None:
    """Plot the Dice against each clump threshold."""
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (name, values) in zip(
        figure.subplots(1, 3, sharey=True), CLUMP_THRESHOLDS.items(), strict=True
    ):
        axes.plot(list(map(str, values)), 100 * np.array(dice_by_threshold[name]), "o-")
        axes.set_xlabel(name)
    figure.supylabel("Dice, %")
    figure.savefig(path, dpi=90)


def plot_figure_12(protocol: Protocol, results: dict[str, dict], path: Path) -> None:
    """Plot the count error in each quartile of the images, ranked by nuclear area fraction."""
    area_fractions = np.array([(sample.labels > 0).mean() for sample in protocol.test_samples])
    quartiles = np.array_split(np.argsort(area_fractions), 4)
    area_percents = [100 * area_fractions[indices].mean() for indices in quartiles]
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, scores in results.items():
        true_counts = np.array([image_scores["true"] for image_scores in scores["each"]])
        predicted_counts = np.array([image_scores["found"] for image_scores in scores["each"]])
        errors = np.abs(predicted_counts - true_counts)
        error_percents = [
            100 * errors[indices].sum() / true_counts[indices].sum() for indices in quartiles
        ]
        axes.plot(area_percents, error_percents, "o-", label=name)
    axes.set(xlabel="field covered by nuclei, %", ylabel="counting error, %", ylim=0)
    axes.legend()
    figure.savefig(path, dpi=90)


def main(
    bbbc038_directory: Path,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/experiments"),
    config_name: Annotated[str, typer.Option("--config")] = "narrow.yaml",
    stardist_directory: Annotated[Path | None, typer.Option("--stardist")] = None,
    extra_fields: Annotated[str, typer.Option("--fields")] = "",
) -> None:
    configure_process()
    protocol = Protocol(bbbc038_directory, output_directory)
    config = read_config(config_name)
    if not isinstance(backbone := config.model.backbone, DeepCellConfig):
        raise typer.BadParameter(
            f"--config {config_name} has no DeepCell backbone; use narrow.yaml or paper.yaml"
        )
    identity = {"config": config.model_dump(mode="json")}
    start_or_resume_run(output_directory / "experiments.json", identity)
    default_field = backbone.receptive_field

    def run_cached(cache_name: str, experiment: Experiment, receptive_field: int) -> dict:
        path = output_directory / f"{cache_name}-{receptive_field}.json"
        return load_or_compute(path, partial(experiment, protocol, config, receptive_field))

    receptive_fields = sorted({default_field, *map(int, filter(None, extra_fields.split(",")))})
    results_by_field = {
        field: run_cached("receptive_field", _score_variants, field) for field in receptive_fields
    }
    default_results = results_by_field[default_field]
    dice_by_threshold = run_cached("thresholds", _sweep_clump_thresholds, default_field)
    plot_figure_10(dice_by_threshold, output_directory / "figure-10.png")
    plot_figure_12(protocol, default_results, output_directory / "figure-12.png")
    deepcell_results = {f"DeepCell, {name}": scores for name, scores in default_results.items()}
    baseline_results = _score_baselines(protocol, stardist_directory)
    tables = {
        "Table 2": format_table_2(deepcell_results | baseline_results),
        "Table 3": format_table_3(results_by_field),
        "After each network": format_table(
            {"after": name} | {key: scores[key] for key in ("dice", "f1", "count_error")}
            for name, scores in run_cached("links", _score_phases, default_field).items()
        ),
    }
    text = "\n".join(f"## {title}\n\n{table}" for title, table in tables.items())
    (output_directory / "tables.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    typer.run(main)
