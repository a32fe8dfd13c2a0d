"""Rows from the naming scheme of an instrument."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.manifest.rows import (
    SERIES_DIRECTORY_PATTERN,
    Location,
    ManifestRow,
    create_file_row,
    get_file_stem,
    strip_series_directories,
)
from ranca_jax.io.manifest.schemes import SCHEMES, Scheme
from ranca_jax.io.names import format_well, normalize_well, parse_channel
from ranca_jax.io.read.formats import list_images

# Letters that also abbreviate day, embryonic day, field, hour, mouse, number, postnatal day, and
# everything after row P. Names with only these letters are no evidence of a plate.
_ABBREVIATION_ROWS = re.compile(r"[DEFHMNP-Z]|A[A-F]")
_PLATE_COLUMNS_PATTERN = re.compile(rb'<(?:\w+:)?Plate\s[^>]*\bColumns="([1-9]\d*)"')
_CQ1_METADATA_FILENAME = "MeasurementResult.ome.xml"
_METADATA_READ_BYTES = 2**20
(_AMBIGUOUS_SCHEME,) = (scheme for scheme in SCHEMES if not scheme.is_distinctive)


def _read_plate_column_count(directory: Path) -> int | None:
    """Return the number of columns that a CQ1's metadata declares for the plate, if it exists."""
    for path in (directory / _CQ1_METADATA_FILENAME, directory.parent / _CQ1_METADATA_FILENAME):
        if path.is_file():
            with wrap_read_errors(path), path.open("rb") as file:
                match = _PLATE_COLUMNS_PATTERN.search(file.read(_METADATA_READ_BYTES))
            return int(match[1]) if match else None
    return None


def _parse_location(fields: dict[str, str], column_count: int | None = None) -> Location:
    well = normalize_well(fields["well"]) if "well" in fields else ""
    if column_count:
        row_index, column_index = divmod(int(fields["well_number"]) - 1, column_count)
        well = format_well(row_index + 1, column_index + 1)
    plate = fields.get("plate", "")
    site = str(int(fields["site"])) if "site" in fields else ""
    acquisition = fields.get("acquisition", plate)
    return Location(plate, well, site, fields.get("tile", ""), acquisition)


def _get_fields(match: re.Match[str]) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text}


def _read_series_indices(directory: Path) -> dict[str, str]:
    """Return the fields `z` and `time` that trailing ZStep and TimePoint directories give."""
    fields = {}
    while match := SERIES_DIRECTORY_PATTERN.fullmatch(directory.name):
        fields["z" if match[1][0] in "Zz" else "time"] = match[2]
        directory = directory.parent
    return fields


def _skip_projections(rows: list[ManifestRow]) -> list[ManifestRow]:
    """Skip the files in ZStep_0, or above the ZStep directories, of an image that has planes."""

    def is_plane(row: ManifestRow) -> bool:
        return bool(row.z) and row.path.parent.name.lower().startswith("zstep_")

    volumes = {(row.directory, row.image) for row in rows if is_plane(row)}
    return [
        row._replace(skipped="a projection")
        if (row.directory, row.image) in volumes and not row.z
        else row
        for row in rows
    ]


def match_scheme(scheme: Scheme, paths: Iterable[Path]) -> tuple[list[ManifestRow], list[Path]]:
    """Return the rows of the `paths` that fit `scheme` or are auxiliary, and the other paths."""
    get_column_count = cache(_read_plate_column_count)
    get_series_indices = cache(_read_series_indices)
    rows = []
    other_paths = []
    for path in paths:
        stem = get_file_stem(path.name)
        parents = path.parts[-1 - scheme.directory_count : -1] if scheme.directory_count else ()
        if not (match := scheme.pattern.fullmatch("/".join([*parents, stem]))):
            if scheme.auxiliary_reason and re.match(scheme.auxiliary_regex, stem):
                rows.append(create_file_row(path)._replace(skipped=scheme.auxiliary_reason))
            else:
                other_paths.append(path)
            continue
        parent = path.parents[scheme.directory_count]
        fields = _get_fields(match) | get_series_indices(parent)
        directory = strip_series_directories(parent)
        name_parts = [fields.get("name"), fields.get("name_suffix", "").lstrip("_")]
        channel = (
            f"C{int(fields['filter']):02}" if "filter" in fields else fields.get("channel", "")
        )
        if "tile" in fields:
            fields.setdefault("acquisition", directory.name)
        column_count = get_column_count(directory) if "well_number" in fields else None
        rows.append(
            ManifestRow(
                path,
                directory,
                "_".join(filter(None, name_parts)) or directory.name,
                f"by the {scheme.name} naming scheme",
                (int(fields["number"]), channel) if "number" in fields else parse_channel(channel),
                int(fields["z"]) if "z" in fields else None,
                int(fields["time"]) if "time" in fields else None,
                _parse_location(fields, column_count),
            )
        )
    return _skip_projections(rows), other_paths


def _has_plate_evidence(names: Iterable[str], directory: Path) -> bool:
    """Return whether `names`, or the files beside them, have a row that abbreviates nothing."""
    sibling_names = (
        get_file_stem(path.name) for parent in [directory] for path in list_images(parent)
    )
    matches = map(_AMBIGUOUS_SCHEME.pattern.fullmatch, chain(names, sibling_names))
    return any(match and not _ABBREVIATION_ROWS.fullmatch(match["well"][:-2]) for match in matches)


def _is_likely_plate(rows: Sequence[ManifestRow]) -> bool:
    """Return whether `rows`, whose names fit a scheme that is not distinctive, are of a plate.

    Names without a site must have several wells, and wavelengths that count from 1, unlike weeks.
    """
    if not all(row.location.site for row in rows):
        numbers = {row.channel[0] for row in rows}
        well_count = len({row.location.well for row in rows})
        if min(well_count, len(numbers)) < 2 or numbers != set(range(1, len(numbers) + 1)):
            return False
    names = (get_file_stem(row.path.name) for row in rows)
    return _has_plate_evidence(names, rows[0].path.parent)


def apply_schemes(paths: Sequence[Path], is_strict: bool) -> list[ManifestRow] | None:
    """Read the images of one directory by the scheme that they all fit.

    Args:
        paths: The directory's images, with those of its TimePoint and ZStep subdirectories.
        is_strict: Whether to raise RancaError if only some of the images fit a scheme.

    Returns:
        A row for each path, or None if no scheme fits.
    """
    error_message = ""
    for scheme in (scheme for scheme in SCHEMES if not scheme.is_self_evident):
        rows, other_paths = match_scheme(scheme, paths)
        field_rows = [row for row in rows if not row.skipped]
        if not field_rows:
            continue
        if not (scheme.is_distinctive or _is_likely_plate(field_rows)):
            continue
        if not other_paths:
            return rows
        if len({row.image for row in field_rows}) < len(field_rows) and not error_message:
            error_message = (
                f"{field_rows[0].path} is named by the {scheme.name} scheme, but "
                f"{other_paths[0].name} is not: pass --pattern '{scheme.name}' to skip the files "
                "that do not fit it, or --no-group to count each file as an image"
            )
    if error_message and is_strict:
        raise RancaError(error_message)
    return None


def assign_wells(rows: list[ManifestRow]) -> list[ManifestRow]:
    """Add wells to the `rows` of one directory if all image names have the form assay_B02_s1."""
    matches = [_AMBIGUOUS_SCHEME.pattern.fullmatch(row.image) for row in rows]
    fields = [_get_fields(match) for match in matches if match and match["site"]]
    if len(fields) < len(rows) or not _has_plate_evidence(
        (row.image for row in rows), rows[0].directory
    ):
        return rows
    return [
        row._replace(location=_parse_location(row_fields))
        for row, row_fields in zip(rows, fields, strict=True)
    ]
