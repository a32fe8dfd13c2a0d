"""Filters that exclude nuclei from the count."""

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.measurement.nuclei import Columns, Spacing, convert_to_table_units, get_diameters
from ranca_jax.options import Options


def find_excluded_rows(
    columns: Columns, options: Options, voxel_um: Spacing | None
) -> dict[str, np.ndarray]:
    """Apply the filters in `options` to a nucleus table.

    Args:
        columns: the table.
        options: the border, diameter and confidence filters.
        voxel_um: the voxel size in micrometres, if known.

    Returns:
        A row mask for each active filter, keyed by its summary column. A row that fails several
        filters is attributed to the first.
    """
    diameters, _ = get_diameters(columns)
    failures = {}
    if options.exclude_border:
        failures["border"] = columns["touches_border"]
    if options.min_diameter:
        failures["small"] = diameters < convert_to_table_units(options.min_diameter, voxel_um)
    if options.max_diameter:
        failures["large"] = diameters > convert_to_table_units(options.max_diameter, voxel_um)
    if options.min_confidence is not None:
        if "confidence" not in columns:
            raise RancaError(
                f"--min-confidence {options.min_confidence:g} cannot apply, because these labels "
                "have no confidence values: remove the option"
            )
        failures["unsure"] = columns["confidence"] < options.min_confidence
    is_excluded = np.zeros(len(diameters), bool)
    masks = {}
    for reason, has_failed in failures.items():
        masks[f"left_out_{reason}"] = has_failed & ~is_excluded
        is_excluded |= has_failed
    return masks
