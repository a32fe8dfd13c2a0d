"""Utilities shared by the experiments: Markdown tables, and a result cache for resuming."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.io.atomic import write_json


def format_table(rows: Iterable[Mapping[str, Any]]) -> str:
    """Format `rows` as a Markdown table with one column per key, and floats to 3 decimals."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def format_cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    lines = [columns, ["---"] * len(columns)]
    lines += [[format_cell(row.get(column, "")) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_mean_and_std(values: Iterable[float]) -> str:
    """Format the mean and the sample standard deviation of `values`."""
    values = list(values)
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) if len(values) > 1 else 0:.3f}"


def load_or_compute(path: Path, compute: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Return the JSON at `path`, first writing the result of `compute` there if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, compute())
    return dict(json.loads(path.read_bytes()))
