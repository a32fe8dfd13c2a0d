"""`ranca compare`: compare groups of wells or animals, in whole images and by region."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ranca_jax.analysis.group_statistics import (
    INFERENCE_COLUMNS,
    UNEQUAL_AREAS,
    compute_contrasts,
    compute_group_means,
    select_paired_units,
)
from ranca_jax.analysis.measured_study import MeasuredStudy
from ranca_jax.analysis.pooling import STRATUM_COLUMNS, UNIT_COLUMNS
from ranca_jax.analysis.study import GROUP_SEPARATOR, Study, format_truncated_list, normalize_text
from ranca_jax.errors import RancaError
from ranca_jax.io.sample_sheet import read_sample_sheet
from ranca_jax.io.tables import normalize_heading
from ranca_jax.io.text import encode_csv
from ranca_jax.progress import ProgressCallback, ignore_progress, resolve_progress
from ranca_jax.report.comparison_page import PAGE_FILENAME, list_rows, render_comparison
from ranca_jax.report.study_figures import StudyFigures
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.manifest import OutputManifest
from ranca_jax.results.stored import StoredImage, open_results
from ranca_jax.workflows.arguments import PathLike, parse_path

_INTERNAL_COLUMNS = ["noise", "size"]
_CONTROL_NAME_PATTERN = re.compile(
    r".*(control|ctrl)|wt|wildtype|vehicle|sham|untreated|dmso|saline|naive|mock"
)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The tables that `compare` wrote, as pandas data frames.

    Attributes:
        unit: The independent experimental unit: "animal", "well", "volume" or "field".
        tidy: The value of each measure for each unit and region.
        groups: The mean and 95% confidence interval of each group.
        tests: The test of each group against the reference group.
        flagged: One row for each image that has a quality flag.
        notes: Messages about excluded data, and warnings about the comparison's validity.
    """

    unit: str
    tidy: pd.DataFrame
    groups: pd.DataFrame
    tests: pd.DataFrame
    flagged: list[dict[str, Any]]
    notes: list[str]


def _is_control_name(group_name: str) -> bool:
    """Return whether `group_name` names a control other than a positive control."""
    name = normalize_heading(group_name)
    return bool(_CONTROL_NAME_PATTERN.fullmatch(name)) and "pos" not in name


def _select_reference(study: Study, reference: str | None) -> str:
    """Return the group named `reference`. Its case and spaces matter only if it is ambiguous."""
    if reference is None:
        levels = max(study.group_levels, key=lambda levels: sum(map(_is_control_name, levels)))
        return GROUP_SEPARATOR.join(levels)
    name = normalize_text(str(reference))
    if name in study.groups:
        return name

    def fold_name(text: str) -> str:
        return text.replace(" ", "").casefold()

    matches = [group for group in study.groups if fold_name(group) == fold_name(name)]
    if len(matches) != 1:
        raise RancaError(
            f"the reference {reference!r} is not one of the groups: set --reference to one of "
            f"{format_truncated_list(list(map(repr, matches or study.groups)))}"
        )
    return matches[0]


def _parse_names(value: Any, parameter_name: str) -> list[str]:
    """Return the distinct column names in `value`, which is one name or a sequence of them."""
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
        raise RancaError(
            f"{parameter_name} must be a column's name or a list of names, not {value!r}"
        )
    return list(dict.fromkeys(names))


def _open_images(directories: Sequence[PathLike]) -> tuple[list[StoredImage], list[str]]:
    """Return the finished images in `directories`, and a note if any image is unfinished."""
    images = [image for directory in directories for image in open_results(directory).values()]
    if not images:
        raise RancaError(
            f"there are no finished results to compare in {list(map(str, directories))}: "
            "run `ranca segment` first"
        )
    unfinished_names = [
        name for path in directories for name in ResultDirectory(path).list_unfinished_names()
    ]
    note = (
        "these images failed or are unfinished, so they are missing from the comparison: "
        f"{format_truncated_list(unfinished_names)}; run `ranca segment` on them again"
    )
    return images, [note] if unfinished_names else []


def _select_pairs(units: pd.DataFrame, reference: str, notes: list[str]) -> pd.DataFrame:
    """Return the rows of `units` that have a partner, and add a note on the other units."""
    paired_units = select_paired_units(units, reference)
    if paired_units.empty:
        raise RancaError(
            f"--paired finds no partner in the reference group {reference}: "
            "choose another --reference, or correct the sample sheet"
        )
    all_keys, paired_keys = (
        dict.fromkeys(table[UNIT_COLUMNS].itertuples(index=False))
        for table in (units, paired_units)
    )
    if names := [f"{key.unit} ({key.group})" for key in all_keys if key not in paired_keys]:
        notes.append(
            "the paired comparison leaves out the samples that have no partner: "
            f"{format_truncated_list(names)}"
        )
    return paired_units


def _compute_statistics(
    study: Study, units: pd.DataFrame, reference: str, paired: bool, notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the group means and the tests, and add a note on counts that are not tested."""
    means = compute_group_means(units)
    tests = compute_contrasts(units, reference, paired)
    if study.unit == "field":  # fields are not independent, so intervals and tests are invalid
        means[["low", "high"]] = np.nan
        tests[INFERENCE_COLUMNS] = np.nan
        tests["significant"] = False
        tests["not_tested"] = "fields are not independent"
    if untested_count := (tests["not_tested"] == UNEQUAL_AREAS).sum():
        notes.append(
            f"counts over unequal areas or volumes are not tested ({untested_count} of the rows "
            "of tests.csv): compare the densities instead"
        )
    has_regions = (tests["region"] != "").any()
    return means, tests.sort_values("p", kind="stable") if has_regions else tests


def _prepare_output_table(table: pd.DataFrame, measured: MeasuredStudy) -> pd.DataFrame:
    """Add the column `region_name`, and drop internal columns and empty stratum columns."""
    table = table.drop(columns=_INTERNAL_COLUMNS, errors="ignore").reset_index(drop=True)
    table.insert(2, "region_name", [measured.region_names.get(key, "") for key in table["region"]])
    empty_columns = [
        column for column in (*STRATUM_COLUMNS, "region_name") if (table[column] == "").all()
    ]
    return table.drop(columns=empty_columns)


def _to_rounded_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table`, with floats rounded to 6 significant digits and NaN as None."""
    return [
        {
            column: (None if np.isnan(value) else float(f"{value:.6g}"))
            if isinstance(value, float)
            else value
            for column, value in row.items()
        }
        for row in list_rows(table)
    ]


def _pivot_by_unit(units: pd.DataFrame, measured: MeasuredStudy) -> pd.DataFrame:
    """Return a table with a row for each region and measure, and a column for each unit."""
    if units.groupby("unit")["group"].nunique().max() != 1:
        units = units.assign(unit=units["group"] + " " + units["unit"])
    table = units.pivot_table("value", [*STRATUM_COLUMNS, "measure"], "unit", sort=False)
    # A trailing space distinguishes a unit that is named like one of the index columns.
    reserved_names = (*table.index.names, "region_name", *_INTERNAL_COLUMNS)
    table.columns = [f"{name} " if name in reserved_names else name for name in table]
    return _prepare_output_table(table.reset_index(), measured)


def _format_command(directories: Sequence[PathLike], options: dict[str, Any]) -> str:
    """Return the command line for `options`, whose values are flags, values or lists of values."""
    arguments = ["ranca", "compare", *directories]
    for name, value in options.items():
        for item in filter(None, value if isinstance(value, list) else [value]):
            arguments += [f"--{name}"] if item is True else [f"--{name}", item]
    return shlex.join(map(str, arguments))


def compare(
    results: PathLike | Sequence[PathLike],
    samples: PathLike,
    by: str | Sequence[str],
    out: PathLike,
    *,
    measures: str | Sequence[str] | None = None,
    reference: str | None = None,
    paired: bool = False,
    exclude_flagged: bool = False,
    region_names: PathLike | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = ignore_progress,
) -> Comparison:
    """Compare groups of wells or animals, and write tables, figures and `comparison.html`.

    Args:
        results: One or more result directories.
        samples: A CSV or xlsx sample sheet with a column `image` or `well`, and optionally
            `animal`. If it has a column `atlas`, nuclei are counted in that atlas's regions,
            even if the original run did not count them there.
        by: The column of the sample sheet that names each sample's group. With several columns,
            each combination of their values is a group, with a name such as "WT, female".
        out: The output directory.
        measures: What to compare, in whole images and by region: a count, density or percentage
            such as `marker_GFP_density`, or any numeric column of the results. Only these are
            tested and corrected for. The default is the count, the density and the percentages.
        reference: The group with which the others are compared. The default is the first group
            that is named like a control, or else the first group.
        paired: Whether every group has the same animals or wells, so that tests are paired.
            Those without a partner are left out.
        exclude_flagged: Whether to exclude the images that have a quality flag.
        region_names: A table or structure tree of the regions' names and parents.
        overwrite: Whether to replace files in `out` that were edited.
        progress: Called with a task's name, its completed count and its total count.

    Returns:
        The tables that were written.

    Raises:
        RancaError: If an argument or the sample sheet is invalid, an output was edited, or the
            images differ in a way that their stored tables cannot make up for.
    """
    directories = [results] if isinstance(results, str | Path) else results
    if not isinstance(directories, Sequence):
        raise RancaError(
            f"results must be a path or a list of paths, not a {type(results).__name__}"
        )
    if not (group_columns := _parse_names(by, "by")):
        raise RancaError("by must name at least one column of the sample sheet")
    measure_names = _parse_names(() if measures is None else measures, "measures")
    sheet = read_sample_sheet(parse_path(samples, "samples"))
    progress = resolve_progress(progress)
    images, notes = _open_images(directories)
    names_path = None if region_names is None else parse_path(region_names, "region_names")
    group_keys = list(dict.fromkeys(map(sheet.get_column_key, group_columns)))
    study = Study.from_sample_sheet(images, sheet, group_keys, names_path)
    _select_reference(study, reference)  # fails before the tables are read
    manifest = OutputManifest.for_command(parse_path(out, "out"), "compare", overwrite)
    measured = MeasuredStudy.from_study(study, sheet, measure_names, exclude_flagged, progress)
    study = measured.study
    reference = _select_reference(study, reference)
    if names_path and not measured.region_names:
        raise RancaError(
            f"region_names is {names_path}, but no image has regions: "
            f"add a column `atlas` to {sheet.path}"
        )
    notes += [*study.notes, *study.iter_design_notes(paired), *measured.iter_notes()]

    units = measured.build_unit_table()
    units = _select_pairs(units, reference, notes) if paired else units
    means, tests = _compute_statistics(study, units, reference, paired, notes)
    present_groups = set(units["group"])
    group_order = [
        group for group in dict.fromkeys([reference, *study.groups]) if group in present_groups
    ]
    figures = StudyFigures()
    figures.add_plots(measured, units, means, tests, group_order)
    figures.add_maps(study, tests, reference, progress)
    tables = {
        name: _prepare_output_table(table, measured)
        for name, table in {"tidy": units, "groups": means, "tests": tests}.items()
    }
    comparison = Comparison(
        study.unit, flagged=measured.flagged, notes=notes + figures.notes, **tables
    )
    if measured.region_names:
        tables[f"regions_by_{study.unit}"] = _pivot_by_unit(units[units["region"] != ""], measured)
    files = {
        f"{name}.csv": encode_csv(_to_rounded_rows(table), list(table.columns))
        for name, table in tables.items()
    }
    files["flagged.csv"] = encode_csv(measured.flagged, ("image", "group", "flags", "left_out"))
    files |= figures.files
    options = {
        "samples": samples,
        "by": group_columns,
        "measure": measure_names,
        "reference": reference,
        "paired": bool(paired),
        "exclude-flagged": bool(exclude_flagged),
        "region-names": region_names,
        "out": out,
    }
    page = render_comparison(
        tables,
        figures.figures,
        group_order,
        unit=study.unit,
        group_columns=group_columns,
        paired=paired,
        notes=comparison.notes,
        flagged=comparison.flagged,
        command=_format_command(directories, options),
        file_names=list(files),
        region_columns=figures.region_columns,
    )
    manifest.write_files(files | {PAGE_FILENAME: page}, (sheet.path,))
    return comparison
