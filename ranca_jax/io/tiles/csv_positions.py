"""Tile positions from the user's table."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.rows import get_file_stem
from ranca_jax.io.tables import Row, read_table
from ranca_jax.io.text import unescape_formula
from ranca_jax.io.tiles.positions import (
    Tile,
    TilePositions,
    check_entries_match,
    iter_trailing_paths,
)

_POSITION_KEYS = ("z_um", "y_um", "x_um")
_HEADING_ALIASES = {
    "image": ("image", "tile", "name", "file", "filename", "path"),
    **{key: (f"{key[0]}um", f"{key[0]}\N{GREEK SMALL LETTER MU}m") for key in _POSITION_KEYS},
}


def _parse_position(path: Path, row: Row) -> list[float]:
    position = []
    for key in _POSITION_KEYS:
        text = row.cells.get(key, "") or "0" * (key == "z_um")
        try:
            value = float(unescape_formula(text).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise RancaError(
                f"{path} line {row.line}: {key} must be a number in micrometres, not {text!r}"
            )
        position.append(value)
    return position


def _normalize_name(text: str) -> str:
    return text.strip('"').replace("\\", "/").removeprefix("./").rstrip("/").casefold()


def _iter_tile_names(tile: Tile) -> Iterator[str]:
    yield from (tile.name, tile.source.scene, tile.input.origin.location.tile)
    if tile.is_only_scene:
        for path in {tile.input.path, *tile.input.files}:
            yield from iter_trailing_paths(path)
            yield from iter_trailing_paths(path.with_name(get_file_stem(path.name)))


def read_csv_positions(path: Path, tiles: Sequence[Tile]) -> TilePositions:
    """Return the position of each of `tiles` in the CSV or Excel table at `path`.

    A row names a tile by its image name, its tile name, its scene, or one of its files.
    """
    rows = read_table(
        path,
        _HEADING_ALIASES,
        lambda keys: {"image", "y_um", "x_um"} <= keys,
        "the columns image, z_um, y_um and x_um; a 2D scan needs no z_um",
    )
    positions = np.array([_parse_position(path, row) for row in rows])
    row_indices = defaultdict(list)
    for index, row in enumerate(rows):
        row_indices[_normalize_name(unescape_formula(row.cells["image"]))].append(index)
    matches = [
        sorted(
            {
                k
                for name in _iter_tile_names(tile)
                if name
                for k in row_indices.get(_normalize_name(name), ())
            }
        )
        for tile in tiles
    ]
    labels = [f"{row.cells['image']!r} (line {row.line})" for row in rows]
    check_entries_match(path, tiles, matches, labels)
    for tile, (first, *others) in zip(tiles, matches, strict=True):
        if conflicts := [index for index in others if (positions[index] != positions[first]).any()]:
            raise RancaError(
                f"{path}: lines {rows[first].line} and {rows[conflicts[0]].line} give the image "
                f"{tile.name} two positions; remove one"
            )
    return TilePositions(positions[[indices[0] for indices in matches]], path.name)
