"""Tile positions from the metadata that instruments write in or beside the images."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.image_source import to_micrometres
from ranca_jax.io.read.tiff import read_ome_xml
from ranca_jax.io.text import decode_text
from ranca_jax.io.tiles.positions import Tile, TilePositions
from ranca_jax.io.tiles.stitchers import read_xml_positions

_MESOSPIM_LINE_PATTERN = re.compile(r"^\[(.+?)\] *(\S+)", re.MULTILINE)
_STAGE_TILE_PATTERN = re.compile(r"(\d{6})_(\d{6})")  # x and y
_STAGE_NAME_UNIT_UM = 0.1
_LAVISION_TILE_PATTERN = re.compile(r"\[(\d+ x \d+)\][^;]*;;\( *([^,]+), *([^,)]+)")


def _read_big_data_viewer(tiles: Sequence[Tile]) -> TilePositions | None:
    path = tiles[0].input.path
    has_xml = path.suffix in (".h5", ".xml") and path.with_suffix(".xml").is_file()
    return read_xml_positions(path.with_suffix(".xml"), tiles) if has_xml else None


def _read_mesospim(tiles: Sequence[Tile]) -> TilePositions | None:
    """Read the `_meta.txt` file beside each stack."""
    paths = [Path(f"{tile.input.files[0]}_meta.txt") for tile in tiles]
    if not (tiles[0].is_only_scene and any(map(Path.is_file, paths))):
        return None
    positions = []
    rotations = set()
    for path in paths:
        with wrap_read_errors(path):
            fields = dict(_MESOSPIM_LINE_PATTERN.findall(decode_text(path.read_bytes())))
            z_step_um = float(fields["z_stepsize"])
            pixel_um = float(fields["Pixelsize in um"])
            z_direction = np.sign(float(fields["z_end"]) - float(fields["z_start"])) or 1
            z, y, x = (float(fields[key]) for key in ("z_start", "y_pos", "x_pos"))
            positions.append([z * z_direction, y, x])
            rotations.add(float(fields.get("rot", 0)))
        if len(rotations) > 1:
            raise RancaError(
                f"{path} has another rotation than {paths[0].name}, but tiles can only be "
                "translated: give the tiles of one rotation"
            )
    voxel_um = (abs(z_step_um) or None, pixel_um, pixel_um)
    return TilePositions(np.array(positions), "mesoSPIM metadata", voxel_um, is_stage=True)


def _read_smartspim_pixel_um(directory: Path) -> float | None:
    if not (path := directory / "metadata.json").is_file():
        return None
    with wrap_read_errors(path):
        settings = json.loads(decode_text(path.read_bytes())).get("session_config", {})
        sizes = (value for key, value in settings.items() if re.search(r"m(/|_per_)pix", key))
        return to_micrometres(next(sizes, None), "um")


def _read_stage_names(tiles: Sequence[Tile]) -> TilePositions | None:
    """Read the positions that name the directories and planes of SmartSPIM and TeraStitcher."""
    positions = []
    for tile in tiles:
        if not (match := _STAGE_TILE_PATTERN.fullmatch(tile.input.files[0].parent.name)):
            return None
        digits = {file.stem[-6:] for file in tile.input.files}
        planes = sorted(int(text) for text in digits if text.isdecimal()) or [0]
        positions.append([planes[0], int(match[2]), int(match[1])])
    z_step = (planes[-1] - planes[0]) / max(len(planes) - 1, 1)
    pixel_um = _read_smartspim_pixel_um(tiles[0].directory)
    return TilePositions(
        np.array(positions) * _STAGE_NAME_UNIT_UM,
        "the directory names",
        (z_step * _STAGE_NAME_UNIT_UM or None, pixel_um, pixel_um),
        is_stage=True,
    )


def _read_lavision(tiles: Sequence[Tile]) -> TilePositions | None:
    """Read the TileConfiguration in a tile's first file. Its stage's y opposes the image's."""
    labels = [tile.input.origin.location.tile for tile in tiles]
    if not all(" x " in label for label in labels):
        return None
    positions = {}
    for tile in tiles:
        path = min(tile.input.files)
        with wrap_read_errors(path):
            for label, x, y in _LAVISION_TILE_PATTERN.findall(read_ome_xml(path)):
                positions[label] = [0, -float(y), float(x)]
        if positions.keys() >= set(labels):
            break
    else:
        return None
    if missing_labels := positions.keys() - set(labels):
        raise RancaError(
            f"the metadata of {path} lists the tile [{min(missing_labels)}], which is not among "
            "the inputs: add it, or give the positions of the other tiles in a CSV file"
        )
    values = np.array([positions[label] for label in labels])
    return TilePositions(values, "LaVision metadata", is_stage=True)


def _read_source_positions(tiles: Sequence[Tile]) -> TilePositions | None:
    """Read the translation of OME-Zarr images, or the stage position of any other format."""
    positions = []
    for tile in tiles:
        position_um = tile.source.stage_position_um
        if placement := tile.source.placement:
            factors = [to_micrometres(1, unit) or np.nan for unit in placement.units]
            position_um = tuple(np.multiply(placement.translation, factors))
        if position_um is None or np.isnan(position_um[1:]).any():
            return None
        positions.append(position_um)
    return TilePositions(np.nan_to_num(positions), "the images' metadata", is_stage=True)


def read_metadata_positions(tiles: Sequence[Tile]) -> TilePositions | None:
    """Return the positions of `tiles`, or None unless their metadata has one for each."""
    readers = (
        _read_big_data_viewer,
        _read_mesospim,
        _read_stage_names,
        _read_lavision,
        _read_source_positions,
    )
    return next(filter(None, (read_positions(tiles) for read_positions in readers)), None)
