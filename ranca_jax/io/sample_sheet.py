"""The sample sheet: a table that assigns a condition, animal and atlas to each image or well."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from ranca_jax.errors import RancaError
from ranca_jax.io.names import find_well_words, normalize_well
from ranca_jax.io.read.formats import READERS
from ranca_jax.io.tables import Row, normalize_heading, read_table

_HEADING_ALIASES = {
    "image": ("image", "file", "filename", "imagename", "imagefile", "path"),
    "name": ("name",),
    "well": ("well", "wellid", "wellname", "wellposition"),
    "folder": ("folder",),
    "plate": ("plate",),
    "animal": ("animal", "animalid", "mouse", "mouseid", "subject"),
    "atlas": ("atlas", "regions"),
    "hemispheres": ("hemispheres",),
    "control": ("control", "markercontrol"),
}
# "Negative control" and "isotype" are omitted, because they also name treatments.
_UNSTAINED_PATTERN = re.compile(
    r"(unstained|nostain(ing)?|noprimary(antibody|ab)?|secondary(antibody|ab)?only)(control|ctrl)?"
)
# Alleles, whose case is their meaning: A, Aa, AaBb, Sb/sb.
_GENOTYPE_PATTERN = re.compile(r"[a-z]|(?:([a-z])\1[ ;,]*)+|([a-z]+)/\2")
_PATH_KEYS = ("image", "atlas", "hemispheres")
_CONTROL_ROLES = {
    **dict.fromkeys(["negative", "neg", "-", "yes", "y", "true", "x", "1"], -1),
    **dict.fromkeys(["positive", "pos", "+"], 1),
    **dict.fromkeys(["", "no", "n", "false", "0", "none", "na", "n/a", "sample"], 0),
}


def _normalize_path(path: str) -> str:
    """Return `path` case-folded, with forward slashes and without an image suffix."""
    path = (
        unicodedata.normalize("NFC", path)
        .replace("\\", "/")
        .casefold()
        .strip("/")
        .removeprefix("'")
    )
    if PurePosixPath(path).suffix in READERS:
        path = path.rpartition(".")[0]
    return path.removesuffix(".ome")


def _get_directory_name(row: Row) -> str:
    """Return the parent directory's name in a row's `image` cell, or else its `folder` cell."""
    parent = _normalize_path(row.cells.get("image", "")).rpartition("/")[0]
    return parent.rpartition("/")[2] or _normalize_path(row.cells.get("folder", ""))


@dataclass(frozen=True)
class SampleSheet:
    """The rows of a sample sheet, with lookups by image and by column."""

    path: Path
    rows: list[Row]

    def get_column_key(self, name: str) -> str:
        """Return the key in `Row.cells` of the column with the heading or alias `name`."""
        keys = self.rows[0].cells
        for key in keys:
            if normalize_heading(name) == normalize_heading(key):
                return key
        for key in keys:
            if normalize_heading(name) in _HEADING_ALIASES.get(key, ()):
                return key
        raise RancaError(f"{self.path} has no column {name!r}; its columns are {', '.join(keys)}")

    @cached_property
    def _rows_by_key(self) -> dict[str, list[Row]]:
        """Rows by normalized file name, or by well if they name no image."""
        rows_by_key = defaultdict(list)
        rows_by_name = defaultdict(list)
        for row in self.rows:
            filename = _normalize_path(row.cells.get("image", "")).rpartition("/")[2]
            rows_by_key[filename or row.cells.get("well", "")].append(row)
            if not filename and (name := _normalize_path(row.cells.get("name", ""))):
                rows_by_name[name].append(row)
        # Beside a column `well`, a column `name` may hold either image names or treatments.
        rows_by_key |= {name: rows for name, rows in rows_by_name.items() if len(rows) == 1}
        return rows_by_key

    def _filter_by_directory(self, rows: list[Row], summary: Mapping[str, Any]) -> list[Row]:
        """Disambiguate rows with the same file name or well by their directory or plate name."""
        image_directory = f"/{_normalize_path(str(summary.get('folder') or ''))}/"
        image_name = _normalize_path(summary["name"])
        directory_names = [_get_directory_name(row) for row in rows]
        matching_rows = [
            row
            for row, name in zip(rows, directory_names, strict=True)
            if f"/{name}/" in image_directory or image_name.startswith(f"{name}_")
        ]
        if matching_rows or len(set(directory_names)) != 1:
            return matching_rows
        return rows if len({row.cells.get("folder") for row in self.rows}) == 1 else []

    def _find_listed_well(self, summary: Mapping[str, Any]) -> str:
        """Return the one well of this sheet that is a word of an image's scene or name, or ""."""
        for name in (summary.get("scene") or "", summary["image"]):
            if len(wells := find_well_words(name) & self._wells) == 1:
                return wells.pop()
        return ""

    @cached_property
    def _wells(self) -> set[str]:
        return {row.cells.get("well", "") for row in self.rows}

    def find_row(self, summary: Mapping[str, Any]) -> Row | None:
        """Find the row that describes an image.

        Args:
            summary: The image's summary row, with `name`, `image`, `folder`, `scene` and `well`.

        Returns:
            The row that matches by output name, or else by file name, or else by well. An image
            without a well matches a well of the sheet that is a word of its name. None if no row
            matches.
        """
        well = summary.get("well") or self._find_listed_well(summary)
        scene_wells = find_well_words((summary.get("scene") or "").replace("/", "", 1))
        keys = [_normalize_path(summary["name"]), _normalize_path(summary["image"]), well]
        for key in dict.fromkeys(keys):
            rows = self._rows_by_key.get(key, [])
            # The wells of a plate in one file share an image name. Otherwise the sheet's well wins.
            if well and (len(rows) > 1 or well in scene_wells):
                rows = [row for row in rows if row.cells.get("well", "") in ("", well)]
            rows = self._filter_by_directory(rows, summary)
            if conflicts := [row for row in rows if row.cells != rows[0].cells]:
                raise RancaError(
                    f"{self.path}: lines {rows[0].line} and {conflicts[0].line} both match "
                    f"{summary['name']}; remove one, or distinguish them with a folder column"
                )
            if rows:
                return rows[0]
        return None

    def resolve_path(self, row: Row | None, key: str) -> Path | None:
        """Return the path in column `key` of `row`, or None if there is no row or no value.

        A relative path is resolved against the sheet's directory, unless it exists only relative
        to the working directory.
        """
        if not (text := row.cells.get(key) if row else None):
            return None
        path = Path(text.strip('"').replace("\\", "/")).expanduser()
        sheet_relative_path = self.path.parent / path
        return path if path.exists() and not sheet_relative_path.exists() else sheet_relative_path

    def get_control_role(self, row: Row | None) -> int:
        """Return -1 if `row` is a negative marker control, 1 if a positive one, or else 0."""
        if row is None:
            return 0
        if not (control := row.cells.get("control", "")):
            values = (normalize_heading(cell) for key, cell in row.cells.items() if key != "image")
            return -any(map(_UNSTAINED_PATTERN.fullmatch, values))
        name = normalize_heading(control)
        role = -1 if _UNSTAINED_PATTERN.fullmatch(name) else _CONTROL_ROLES.get(control.casefold())
        if role is None and name.endswith(("control", "ctrl")):
            role = _CONTROL_ROLES.get(name.removesuffix("control").removesuffix("ctrl") or "yes")
        if role is None:
            raise RancaError(
                f"{self.path} line {row.line}: control must be negative, positive or empty, "
                f"not {control!r}"
            )
        return role


def read_sample_sheet(path: Path) -> SampleSheet:
    """Read a sample sheet.

    Args:
        path: A CSV file or Excel workbook with an `image` or a `well` column.

    Returns:
        The sheet, with wells in the form A01. Values of one column that differ only in case,
        such as Control and control, get the first spelling, so that they form one group.
        Genotypes, such as AA, Aa and aa, keep their case.
    """
    rows = read_table(
        path,
        _HEADING_ALIASES,
        lambda keys: bool({"image", "well", "name"} & keys),
        "a column image or well",
    )
    if not rows:
        raise RancaError(f"{path} has no rows below its header: add one for each image or well")
    spellings: dict[tuple[str, str], str] = {}
    for line, cells in rows:
        if "image" not in cells and "well" not in cells:
            cells["image"] = cells["name"]
        for key in cells.keys() - _PATH_KEYS:
            cells[key] = text = unicodedata.normalize("NFC", cells[key])
            if key == "animal" or not _GENOTYPE_PATTERN.fullmatch(text.casefold()):
                cells[key] = spellings.setdefault((key, text.casefold()), text)
        if "plate" in cells:  # a plate is matched to its images by its directory's name
            cells.setdefault("folder", cells["plate"])
        if cells.get("well"):
            cells["well"] = normalize_well(cells["well"], f"{path} line {line}")
    return SampleSheet(
        path, [row for row in rows if row.cells.get("image") or row.cells.get("well")] or rows
    )
