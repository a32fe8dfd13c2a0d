"""Fine-tune on c-Fos with one parent block left out at a time, and count that parent's blocks.

    python -m eval.cfos DATA/cfos_lightsheet SCRATCH_DIR [--centres]

The block `block695_2` was cut from the parent `block695`, which is treated as one specimen.
"""

import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import ranca_jax
from eval.tables import format_table, load_or_compute
from ranca_jax.io.label_files import find_pairs, read_labels, read_pairs
from ranca_jax.io.text import write_csv
from ranca_jax.measurement.metrics import compute_label_centroids, renumber_labels, score
from ranca_jax.model import Model
from ranca_jax.process_setup import configure_process, retain_large_allocations

Pairs = dict[str, tuple[Path, Path]]

_METRICS = ("count_error", "centre_f1")


def _group_by_parent(data_directory: Path) -> dict[str, Pairs]:
    parents: dict[str, Pairs] = defaultdict(dict)
    for split in ("train", "test"):
        for name, paths in find_pairs(data_directory / split).items():
            parents[name.partition("_")[0]][name] = paths
    return parents


def _write_dataset(parents: dict[str, Pairs], directory: Path, as_centres: bool) -> None:
    """Write images/, labels/ and samples.csv, which has each block's parent as its animal."""
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    rows = []
    for parent, pairs in parents.items():
        for name, (image_path, label_path) in pairs.items():
            rows.append({"image": name, "animal": parent})
            shutil.copyfile(image_path, directory / "images" / image_path.name)
            if as_centres:
                centres = compute_label_centroids(renumber_labels(read_labels(label_path)))
                csv_path = directory / f"labels/{name}.csv"
                np.savetxt(csv_path, centres, "%.2f", ",", header="z,y,x", comments="")
            else:
                shutil.copyfile(label_path, directory / "labels" / label_path.name)
    write_csv(directory / "samples.csv", rows)


def _score_model(model: Model, pairs: Pairs) -> dict[str, float]:
    return score(
        (labels, ranca_jax.segment(image, model, axes="ZYX").labels)
        for _, image, labels in read_pairs(pairs)
    )


def _run_fold(
    parents: dict[str, Pairs], held_out: str, directory: Path, minutes: float, as_centres: bool
) -> dict[str, Any]:
    """Fine-tune on all parents but `held_out`, and score the models on `held_out`."""
    training_parents = {parent: parents[parent] for parent in parents if parent != held_out}
    _write_dataset(training_parents, directory, as_centres)
    result = ranca_jax.finetune(
        directory, directory / "model", minutes, samples=directory / "samples.csv"
    )
    models = {
        "shipped": ranca_jax.load_model(),
        "saved": result.model,
        "candidate": ranca_jax.load_model(result.candidate_directory or directory / "model"),
    }
    distinct_models = {model.hash: model for model in models.values()}
    scores = {key: _score_model(model, parents[held_out]) for key, model in distinct_models.items()}
    return {
        "held out": held_out,
        "nuclei": scores[result.model.hash]["true"],
        "min_contrast": models["candidate"].config.min_contrast,
    } | {
        f"{metric} {name}": scores[model.hash][metric]
        for metric in _METRICS
        for name, model in models.items()
    }


def main(
    data_directory: Path,
    scratch_directory: Path,
    minutes: float = 10,
    as_centres: Annotated[bool, typer.Option("--centres", help="Train on centroids.")] = False,
) -> None:
    configure_process()
    retain_large_allocations()
    parents = _group_by_parent(data_directory)
    directory = scratch_directory / ("centres" if as_centres else "outlines")
    rows = [
        load_or_compute(
            directory / f"{parent}.json",
            partial(_run_fold, parents, parent, directory / parent, minutes, as_centres),
        )
        for parent in parents
    ]
    columns = [column for column in rows[0] if column.startswith(_METRICS)]
    means = {column: float(np.mean([row[column] for row in rows])) for column in columns}
    print(format_table([*rows, {"held out": "mean"} | means]))


if __name__ == "__main__":
    typer.run(main)
