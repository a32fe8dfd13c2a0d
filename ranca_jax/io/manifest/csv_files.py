"""The manifest as a table that the user can edit."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.rows import (
    Location,
    Manifest,
    ManifestRow,
    find_image_directory,
    get_file_stem,
    reserve_name,
)
from ranca_jax.io.names import format_channel, normalize_well, parse_channel
from ranca_jax.io.tables import Row, read_table
from ranca_jax.io.text import unescape_formula
from ranca_jax.io.urls import is_url, parse_location

MANIFEST_SUFFIXES = (".csv", ".tsv", ".xlsx")
COLUMNS = ("path", "image", "channel", "z", "time", *Location._fields, "skipped")


def iter_table_rows(manifest: Manifest, base_directory: Path | None) -> Iterator[dict[str, Any]]:
    """Yield a row of `COLUMNS` for each file.

    Args:
        manifest: The manifest. Images of one name are numbered, so that they stay separate.
        base_directory: Paths under this directory are written relative to it. None for none.
    """
    prefix = f"{base_directory}{os.sep}" if base_directory else ""
    used_names: set[str] = set()
    get_channel_text = cache(format_channel)
    named_rows = [(reserve_name(image.name, used_names), image.rows) for image in manifest.images]
    for name, rows in (*named_rows, ("", manifest.skipped)):
        for row in rows:
            path = str(row.path).removeprefix(prefix)
            cells = (path, name, get_channel_text(row.channel), row.z, row.time, *row.location)
            yield dict(zip(COLUMNS, (*cells, row.skipped), strict=True))


def _parse_index(cells: dict[str, str], column: str, position: str) -> int | None:
    text = cells[column].removesuffix(".0")
    if text and not text.isdecimal():
        raise RancaError(f"{position}: {column} must be a whole number or empty, not {text!r}")
    return int(text) if text else None


def _parse_row(manifest_path: Path, table_row: Row) -> ManifestRow:
    position = f"{manifest_path} line {table_row.line}"
    cells = {column: unescape_formula(table_row.cells.get(column, "")) for column in COLUMNS}
    if not cells["path"]:
        raise RancaError(f"{position}: the column path is empty")
    path = parse_location(cells["path"].strip('"').replace("\\", "/"))
    path = path if is_url(path) else manifest_path.parent / path
    if not (cells["skipped"] or path.exists()):
        raise RancaError(f"{position}: {path} does not exist")
    image = cells["image"] or get_file_stem(path.name)
    if image != Path(image).name or image == ".." or "\\" in image:
        raise RancaError(f"{position}: the image name {image!r} must not contain a path")
    well = cells["well"] and normalize_well(cells["well"], position)
    return ManifestRow(
        path.parent.resolve() / path.name,
        path.parent,
        image,
        f"as {manifest_path.name} lists them",
        parse_channel(cells["channel"]),
        _parse_index(cells, "z", position),
        _parse_index(cells, "time", position),
        Location(cells["plate"], well, cells["site"], cells["tile"], cells["acquisition"]),
        cells["skipped"],
    )


def read_manifest_rows(path: Path) -> list[ManifestRow]:
    """Read the manifest table at `path`. Relative paths in it start at its directory."""
    aliases = {column: (column,) for column in COLUMNS}
    table = read_table(path, aliases, lambda keys: "path" in keys, "a column path, as a manifest")
    rows = [_parse_row(path, table_row) for table_row in table]
    lines_by_path: dict[Path, int] = {}
    paths_by_image = defaultdict(list)
    for table_row, row in zip(table, rows, strict=True):
        if (line := lines_by_path.setdefault(row.path, table_row.line)) != table_row.line:
            raise RancaError(
                f"{path}: lines {line} and {table_row.line} both list {row.path.name}; remove one"
            )
        if not row.skipped:
            paths_by_image[row.image].append(row.path)
    for table_row, row in zip(table, rows, strict=True):
        is_shared = table_row.cells.get("image") and len(paths_by_image.get(row.image, ())) > 1
        if is_shared and not (row.is_partial or row.skipped):
            raise RancaError(
                f"{path} line {table_row.line}: several files have the image name {row.image}, "
                "so each needs a channel, z or time; or give each file its own image name"
            )
    directories = {image: find_image_directory(paths) for image, paths in paths_by_image.items()}
    return [row._replace(directory=directories.get(row.image, row.directory)) for row in rows]
