"""Measure foci counts and nuclear to cytoplasmic ratios, drawn in real nuclei.

python -m eval.foci_and_ratios DATA

The second channel is drawn in the true nuclei. They are then segmented by the shipped model, except
in the conditions with true outlines.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from scipy.spatial import KDTree

import ranca_jax
from eval.synthetic_channels import FociStyle, draw_foci, draw_translocation
from eval.tables import format_table
from ranca_jax.io.label_files import find_pairs
from ranca_jax.process_setup import configure_process
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import read_samples

# By name: the data set, and the style of the foci. Half of each run's images have none.
FOCI_CONDITIONS = {
    "2D": ("bbbc039", FociStyle()),
    "3D": ("bbbc050", FociStyle()),
    "2D, wider foci": ("bbbc039", FociStyle(width_px=1.5, min_distance_px=5)),
    "2D, overlapping foci": ("bbbc039", FociStyle(min_distance_px=0)),
    "2D, bright and varied": ("bbbc039", FociStyle(snr=30, brightness_spread=0.4)),
    "2D, uneven staining": ("bbbc039", FociStyle(snr=12, texture=0.1)),
    "2D, true outlines": ("bbbc039", FociStyle()),
    "3D, true outlines": ("bbbc050", FociStyle()),
}
RATIOS = (0.5, 1, 2, 4)
# By name: the data set, and the fraction of each image that cells cover, in rotation.
RATIO_CONDITIONS: dict[str, tuple[str, list[float]]] = {
    "sparse": ("bbbc039", [0.5]),
    "97% covered": ("bbbc039", [0.97]),
    "fully covered, in a run with gaps": ("bbbc039", [1, 1, 1, 0.8]),
    "fully covered, alone": ("bbbc039", [1]),
    "3D": ("bbbc050", [0.3]),
}
_MATCH_DISTANCE_PX = 2.5
_BLOCK_SHAPES = {"bbbc039": (1, 192, 256), "bbbc050": (24, 64, 64)}
_READ_OPTIONS: dict[str, Any] = {"axes": "CZYX", "channel": 0}

Rows = Iterator[dict[str, Any]]


def _stack(sample: Sample, channel: np.ndarray) -> np.ndarray:
    return np.stack([sample.image, channel]).astype(np.uint16)


def _get_positions(table: Any) -> np.ndarray:
    names = [name for name in ("z_px", "y_px", "x_px") if name in table.column_names]
    positions = np.column_stack([table[name].to_numpy().astype(float) for name in names])
    return np.pad(positions, [(0, 0), (3 - len(names), 0)])


def _run(images: dict[str, np.ndarray], path: Path, **options: Any) -> list[Any]:
    function: Any = ranca_jax.measure if "labels" in options else ranca_jax.segment_files
    function(images, path, **_READ_OPTIONS, **options)
    results = ranca_jax.open_results(path)
    return [results[name] for name in images]


def _compare_halves(path: Path, names: list[str], measure: str) -> str:
    """Compare the first half of `names` with the second, and describe the result."""
    lines = [f"{name},{name},{2 * index // len(names)}" for index, name in enumerate(names)]
    sheet_path = path / "sheet.csv"
    sheet_path.write_text("\n".join(["image,animal,group", *lines]), encoding="utf-8")
    comparison = ranca_jax.compare(path, sheet_path, "group", path / "out", measures=measure)
    row = comparison.tests.iloc[0]
    return f"{row['mean_reference']:.3f} vs {row['mean']:.3f}, q={row['q']:.1g}"


def iter_foci_rows(samples: dict[str, list[Sample]], directory: Path) -> Rows:
    """Yield the found over the drawn foci, and the false foci per nucleus, in each condition."""
    for index, (name, (data_set, style)) in enumerate(FOCI_CONDITIONS.items()):
        rng = np.random.default_rng(index)
        fields = samples[data_set]
        drawn = [
            (sample, *draw_foci(rng, sample.labels, style._replace(max_count=max_count)))
            for max_count in (0, style.max_count)
            for sample in fields
        ]
        images = {f"f{k}": _stack(sample, channel) for k, (sample, channel, _) in enumerate(drawn)}
        path = directory / f"foci{index}"
        labels = {f"f{k}": sample.labels.squeeze() for k, (sample, *_) in enumerate(drawn)}
        stored = _run(images, path, spots=1, **({"labels": labels} if "true" in name else {}))
        controls, treated = stored[: len(fields)], stored[len(fields) :]
        truths = [truth[:, 1:] for _, _, truth in drawn[len(fields) :]]
        true_count = sum(map(len, truths))
        found_count = sum(len(image.spots) for image in treated)
        matched_count = sum(
            (KDTree(truth).query(_get_positions(image.spots))[0] < _MATCH_DISTANCE_PX).sum()
            for image, truth in zip(treated, truths, strict=True)
        )
        outlined_count = sum(
            np.count_nonzero(
                image.labels[:].reshape(image.shape)[*truth.round().astype(int).clip(0).T]
            )
            for image, truth in zip(treated, truths, strict=True)
        )
        nucleus_count = sum(image.count for image in controls)
        yield {
            "foci": name,
            "nuclei": nucleus_count,
            "drawn": true_count,
            "found / drawn": found_count / true_count,
            "found / drawn inside outlines": found_count / outlined_count,
            "at a drawn focus": matched_count / max(found_count, 1),
            "false per nucleus": sum(len(image.spots) for image in controls) / nucleus_count,
            "compare": _compare_halves(path, list(images), "spots_1_count") if not index else "",
        }


def iter_ratio_rows(samples: dict[str, list[Sample]], directory: Path) -> Rows:
    """Yield the median measured ratio for each drawn one, which are mixed in every image."""
    for index, (name, (data_set, coverages)) in enumerate(RATIO_CONDITIONS.items()):
        rng = np.random.default_rng(index)
        fields = samples[data_set]
        ratios = [rng.choice(RATIOS, sample.label_count) for sample in fields]
        images = {
            f"f{k}": _stack(
                sample,
                draw_translocation(rng, sample.labels, ratios[k], coverages[k % len(coverages)]),
            )
            for k, sample in enumerate(fields)
        }
        path = directory / f"ratios{index}"
        pairs = []
        for k, image in enumerate(_run(images, path, markers=1)):
            if coverages[k % len(coverages)] == coverages[0]:
                true_ids = fields[k].labels[*_get_positions(image.table).round().astype(int).T]
                measured = next(image.iter_column_chunks())["marker_1_ratio"]
                pairs.append([np.r_[np.nan, ratios[k]][true_ids], measured])
        true, measured = np.hstack(pairs)
        is_measured = np.isfinite(measured) & np.isfinite(true)
        row: dict[str, Any] = {"cells": name, "nuclei": len(true)}
        row["blank"] = np.isnan(measured).mean()
        if is_measured.any():
            row |= {f"{r}": float(np.median(measured[is_measured & (true == r)])) for r in RATIOS}
            row["within 10%"] = (np.abs(measured / true - 1)[is_measured] < 0.1).mean()
        if not index:
            row["compare"] = _compare_halves(path, list(images), "marker_1_ratio")
        yield row


def _draw_both(samples: list[Sample]) -> dict[str, np.ndarray]:
    """Return images whose channel 1 has foci, and whose channel 2 has cytoplasm."""
    rng = np.random.default_rng(0)
    return {
        f"f{index}": np.stack(
            [
                sample.image,
                draw_foci(rng, sample.labels, FociStyle())[0],
                draw_translocation(rng, sample.labels, np.full(sample.label_count, 2), 0.9),
            ]
        ).astype(np.uint16)
        for index, sample in enumerate(samples)
    }


def iter_block_rows(samples: dict[str, list[Sample]], directory: Path) -> Rows:
    """Yield the number of nuclei whose values differ between one block and many."""
    for data_set, block in _BLOCK_SHAPES.items():
        row = {"nuclei": 0, "other outline": 0, "other foci count": 0, "other ratio": 0}
        for image in _draw_both(samples[data_set][:4]).values():
            whole, blocked = (
                ranca_jax.segment(image, block=shape, spots=1, markers=2, **_READ_OPTIONS)
                .table.to_pandas()
                .rename(columns={"volume_px": "area_px"})
                for shape in (None, block)
            )
            pairs = whole.merge(blocked, on=["y_px", "x_px", "area_px"])
            ratios = pairs["marker_2_ratio_x"], pairs["marker_2_ratio_y"]
            row["nuclei"] += len(whole)
            row["other outline"] += len(whole) - len(pairs)
            row["other foci count"] += (pairs["spots_1_count_x"] != pairs["spots_1_count_y"]).sum()
            row["other ratio"] += (~np.isclose(*ratios, rtol=1e-5, equal_nan=True)).sum()
        yield {"blocks": f"{data_set}, {block}"} | row


def iter_time_rows(samples: dict[str, list[Sample]], directory: Path) -> Rows:
    """Yield the CPU time that each option adds to a warm `segment_files`, at best of three."""
    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "--spots": {"spots": 1},
        "--marker": {"markers": 2},
    }
    for data_set, fields in samples.items():
        images = _draw_both(fields)
        seconds = dict.fromkeys(variants, np.inf)
        for repeat in range(3):
            for name, options in variants.items():
                start_time = time.process_time()
                _run(images, directory / f"{data_set}{name}{repeat}", **options)
                seconds[name] = min(seconds[name], time.process_time() - start_time)
        plain = seconds.pop("plain")
        added = {name: f"{value / plain - 1:+.0%}" for name, value in seconds.items()}
        yield {"time": data_set, "CPU seconds": plain} | added


_TABLES: dict[str, Callable[[dict[str, list[Sample]], Path], Rows]] = {
    "foci": iter_foci_rows,
    "ratios": iter_ratio_rows,
    "blocks": iter_block_rows,
    "time": iter_time_rows,
}


def main(
    data_directory: Path,
    table: Annotated[list[str] | None, typer.Option(help=", ".join(_TABLES))] = None,
    split: str = "test",
    image_count: int = 8,
) -> None:
    configure_process()
    samples = {
        name: read_samples(find_pairs(data_directory / name / split), image_count)
        for name in _BLOCK_SHAPES
    }
    for name in table or _TABLES:
        with tempfile.TemporaryDirectory() as directory:
            rows = []
            for row in _TABLES[name](samples, Path(directory)):
                rows.append(row)
                print(row, file=sys.stderr)
            print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
