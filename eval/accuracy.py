"""Compute the model card's scores, with default settings.

python -m eval.accuracy DATA
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import ranca_jax
from eval.tables import format_table
from ranca_jax.config import Precision
from ranca_jax.io.label_files import find_pairs, read_pairs
from ranca_jax.measurement.metrics import score_pairs
from ranca_jax.model import Model
from ranca_jax.process_setup import configure_process

DATASETS_2D = ("bitdepth", "intestine", "polyps", "bbbc038", "bbbc039", "s_bsst265")
DATASETS_3D = ("bbbc050", "celegans", "organoids", "ovule", "cellos")
_DIAMETER_OVERRIDES_PX = (16, 24, 36)
# Quality flags are tabulated by relative count error, on images with at least this many nuclei.
_MIN_NUCLEUS_COUNT = 30
_LARGE_COUNT_ERROR = 0.25
_SMALL_COUNT_ERROR = 0.1


class DatasetScores(NamedTuple):
    pooled: dict[str, float]
    image_scores: list[dict[str, float]]
    image_flags: list[list[str]]


def score_dataset(directory: Path, model: Model, **options: Any) -> DatasetScores:
    """Segment and score the labelled images in `directory`, passing `options` to `segment`."""
    pairs = find_pairs(directory)
    axes = "ZYX" if directory.parent.name in DATASETS_3D else None
    image_flags = []

    def iter_label_pairs() -> Iterator[tuple[Any, Any]]:
        for name, image, true_labels in read_pairs(pairs):
            result = ranca_jax.segment(pairs[name][0], model, axes=axes, **options)
            image_flags.append(result.flags)
            yield true_labels, result.labels.reshape(image.shape)

    return DatasetScores(*score_pairs(iter_label_pairs()), image_flags)


def _format_scores(
    results: dict[tuple[str, str], DatasetScores], datasets: Iterable[str], *metrics: str
) -> str:
    return format_table(
        {"set": name, "images": pooled["images"], "nuclei": pooled["true"], "run": mode}
        | {metric: pooled[metric] for metric in metrics}
        | {"bias": f"{pooled['found'] / pooled['true'] - 1:+.1%}"}
        for (name, mode), (pooled, _, _) in results.items()
        if name in datasets
    )


def _format_flag_counts(results: Iterable[DatasetScores]) -> str:
    """Tabulate how many images with a large or a small count error have a quality flag."""
    images = [
        (scores["count_error"], bool(flags))
        for result in results
        for scores, flags in zip(result.image_scores, result.image_flags, strict=True)
        if scores["true"] >= _MIN_NUCLEUS_COUNT
    ]
    groups = {
        f"over {_LARGE_COUNT_ERROR:.0%}": [
            is_flagged for error, is_flagged in images if error > _LARGE_COUNT_ERROR
        ],
        f"within {_SMALL_COUNT_ERROR:.0%}": [
            is_flagged for error, is_flagged in images if error <= _SMALL_COUNT_ERROR
        ],
    }
    return format_table(
        {"count error": name, "images": len(is_flagged), "flagged": sum(is_flagged)}
        for name, is_flagged in groups.items()
    )


def main(
    data_directory: Path,
    model_path: Annotated[Path | None, typer.Option("--model")] = None,
    precision: Precision | None = None,
) -> None:
    configure_process()
    model = ranca_jax.load_model(model_path, precision=precision)
    results = {
        (name, mode): score_dataset(data_directory / name / "test", model, fast=mode == "--fast")
        for name in (*DATASETS_2D, *DATASETS_3D)
        for mode in ("default", "--fast")
    }
    print(
        _format_scores(results, DATASETS_2D, "f1", "count_error", "touching_recall", "dice", "map")
    )
    print(_format_scores(results, DATASETS_3D, "hit_f1", "count_error", "precision", "recall"))
    print(_format_flag_counts(result for (_, mode), result in results.items() if mode == "default"))
    rows = []
    for diameter_px in _DIAMETER_OVERRIDES_PX:
        scores = score_dataset(data_directory / "intestine/test", model, diameter=diameter_px)
        rows.append({"--diameter, px": diameter_px, "count": scores.pooled["found"]})
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
