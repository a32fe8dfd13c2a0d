"""Argument types and validation that several public functions share."""

import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError

PathLike = str | Path
MarkersLike = str | int | Sequence[str | int] | None
LengthLike = float | str | None
CropLike = str | Sequence[slice | tuple[int, int]] | None
VoxelSizeLike = float | str | Sequence[float] | None
BlockLike = int | str | Sequence[int] | None
RegionNamesLike = PathLike | Mapping[int, str] | None


def parse_path(path: Any, parameter_name: str) -> Path:
    """Return `path` with `~` expanded, or raise a `RancaError` that names `parameter_name`."""
    if not isinstance(path, str | Path):
        raise RancaError(f"{parameter_name} must be a path, not a {type(path).__name__}")
    return Path(path).expanduser()


def check_number(
    value: Any, parameter_name: str, minimum: float, maximum: float = math.inf, integer: bool = True
) -> None:
    """Raise `RancaError` unless `value` is a finite number in [`minimum`, `maximum`]."""
    has_valid_type = isinstance(value, numbers.Integral if integer else numbers.Real)
    if (
        isinstance(value, bool)
        or not has_valid_type
        or not minimum <= float(value) <= maximum
        or value == math.inf
    ):
        kind = "an integer" if integer else "a number"
        bounds = (
            f"of at least {minimum:g}"
            if maximum == math.inf
            else f"from {minimum:g} to {maximum:g}"
        )
        raise RancaError(f"{parameter_name} must be {kind} {bounds}, not {value!r}")
