"""The step from the inputs that are tiles to one input for each mosaic."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from ranca_jax.errors import RancaError
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.image_source import check_size
from ranca_jax.io.inputs import Input, InputOrigin, create_mosaic_input
from ranca_jax.io.manifest.rows import format_count
from ranca_jax.io.tiles.discovery import ErrorHandler, iter_file_groups, iter_metadata_groups
from ranca_jax.io.tiles.grid import TileGrid
from ranca_jax.io.tiles.grouping import TileGroup
from ranca_jax.io.tiles.layout import MosaicLayout, TilePlacement
from ranca_jax.io.tiles.positions import Tile
from ranca_jax.io.tiles.registration import estimate_background, register_tiles
from ranca_jax.measurement.quality_flags import SEAM_FLAG
from ranca_jax.options import Options

MAX_TILE_COUNT = 20_000
_MIN_FILL_RATIO = 0.02
_MIN_NOTED_UNCOVERED_FRACTION = 0.05
_MAX_NAMED_SEAM_COUNT = 3
log = logging.getLogger(__name__)


def _check_grid(grid: TileGrid, group: TileGroup, path: Path) -> None:
    description = group.positions.description
    check_size(path, grid.shape)
    for first, second in grid.find_duplicates()[:1]:
        raise RancaError(
            f"the tiles {group.tiles[first].name} and {group.tiles[second].name} have nearly the "
            f"same position in {description}: check its units and the voxel size; if they are two "
            "channels, illuminations or samples, tell them apart with --pattern, or leave one out"
        )
    if grid.fill_ratio < _MIN_FILL_RATIO:
        raise RancaError(
            f"the positions from {description} spread the tiles of {path.name} over {grid.shape} "
            "voxels, nearly all empty: check the positions' units and the voxel size, or omit "
            "--tiles to count separate fields"
        )


def _choose_path(tiles: Sequence[Tile]) -> tuple[Path, str]:
    """Return the directory and the name of the mosaic of `tiles`."""
    first = tiles[0]
    directory = first.directory.with_segments(
        os.path.commonpath({tile.directory for tile in tiles})
    )
    location = first.input.origin.location
    is_one_file = not first.is_only_scene and all(tile.input is first.input for tile in tiles)
    stem = first.input.name if is_one_file else location.acquisition or directory.name
    scene_well = first.source.scene.rpartition("/")[0].replace("/", "")
    return directory, "_".join(filter(None, (stem, location.well, scene_well))) or "mosaic"


def _register_layout(layout: MosaicLayout, group: TileGroup, options: Options) -> MosaicLayout:
    """Return `layout` with refined positions, equalizing levels and measured seams."""
    items = (
        ImageItem(tile.source, {"P": tile.position_index}, str(tile.input.path))
        for tile in group.tiles
    )
    volumes = [item.select_nuclear_channel(options.channel)[0] for item in items]
    grids = list(group.iter_grids(options.voxel_size))
    registration = register_tiles(volumes, grids, group.positions.is_refined)
    origins = registration.origins - registration.origins.min(0)
    corrections = registration.origins - registration.given_origins
    tiles = tuple(
        tile._replace(origin=tuple(origin), correction=tuple(correction), gain=gain, offset=offset)
        for tile, origin, correction, (gain, offset) in zip(
            layout.tiles, origins.tolist(), corrections.tolist(), registration.levels, strict=True
        )
    )
    background = estimate_background(volumes, registration.levels)
    return replace(layout, tiles=tiles, seams=tuple(registration.seams), background=background)


def _describe_problems(layout: MosaicLayout) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the flags and the notes of a mosaic."""
    misfits = [
        " and ".join(layout.tiles[index].name for index in seam.neighbours[:2])
        for seam in layout.seams
        if seam.is_misfit
    ]
    notes = []
    if misfits:
        notes.append(
            f"the tiles do not fit at {len(misfits)} of {format_count(len(layout.seams), 'seam')}, "
            f"such as between {', and between '.join(misfits[:_MAX_NAMED_SEAM_COUNT])}"
        )
    fraction = layout.create_grid().compute_uncovered_fraction()
    if fraction > _MIN_NOTED_UNCOVERED_FRACTION:
        notes.append(
            f"no tile covers {fraction:.0%} of the image's area, which the image's density takes "
            "as empty"
        )
    return (SEAM_FLAG,) * bool(misfits), tuple(notes)


def _create_given_mosaic(group: TileGroup, options: Options) -> Input:
    """Return the mosaic with the positions as they are given. Only headers are read."""
    directory, name = _choose_path(group.tiles)
    if len(group.tiles) > MAX_TILE_COUNT:
        raise RancaError(
            f"{directory / name} has {len(group.tiles):,} tiles, and the limit is "
            f"{MAX_TILE_COUNT:,}: count it in parts"
        )
    group.check_voxel_sizes()
    grid = next(group.iter_grids(options.voxel_size))
    _check_grid(grid, group, directory / name)
    input_indices = {tile_input: index for index, tile_input in enumerate(group.inputs)}
    placements = tuple(
        TilePlacement(
            (tile.is_only_scene and tile.input.origin.location.tile) or tile.name,
            input_indices[tile.input],
            tile.scene_index,
            tile.position_index,
            tile.shape,
            tuple(origin),
        )
        for tile, origin in zip(group.tiles, grid.origins.tolist(), strict=True)
    )
    voxel_um = group.get_voxel_um(options.voxel_size)
    positions = group.positions
    layout = MosaicLayout(
        placements, (), voxel_um, options.axes, positions.description, positions.is_refined
    )
    origin = InputOrigin(
        "mosaic",
        location=group.tiles[0].input.origin.location._replace(site="", tile=""),
        tile_inputs=tuple(
            (entry.path.relative_to(directory).as_posix(), entry.origin) for entry in input_indices
        ),
        mosaic=layout,
    )
    mosaic = create_mosaic_input(directory / name, origin, group.inputs)
    _ = mosaic.sources  # checks that the tiles match
    return mosaic


def _refine_mosaic(
    mosaic: Input, group: TileGroup, options: Options, stored_layouts: Mapping[str, MosaicLayout]
) -> Input:
    """Return `mosaic` with the registration of an earlier run on the same files, or a new one."""
    layout = mosaic.origin.mosaic
    assert layout
    key_parts = (repr(layout), options.channel, mosaic.compute_stat_fingerprint())
    key = xxhash.xxh3_64_hexdigest(json.dumps(key_parts).encode())
    layout = stored_layouts.get(key) or replace(
        _register_layout(layout, group, options), registration_key=key
    )
    flags, notes = _describe_problems(layout)
    if flags:
        log.warning("%s: %s", mosaic.name, notes[0])
    origin = replace(mosaic.origin, mosaic=layout, flags=flags, notes=notes)
    return create_mosaic_input(mosaic.path, origin, group.inputs)


def _raise_error(error: RancaError, path: Path) -> None:
    raise error


def assemble_mosaics(
    inputs: Sequence[Input],
    options: Options,
    stored_origins: Iterable[InputOrigin] | None = (),
    report_error: ErrorHandler = _raise_error,
) -> list[Input]:
    """Combine tiles into mosaics, by the positions that `options.tiles` names.

    Args:
        inputs: The tiles' files.
        options: `tiles`, which must be set, `axes`, `voxel_size` and `channel` are used.
        stored_origins: The inputs of earlier runs. A mosaic among them whose files and given
            positions are unchanged is not registered again. None reads only headers, and keeps
            the given positions.
        report_error: Called with an error that concerns one mosaic, and with one of its files.
            If it returns, that mosaic is left out.

    Returns:
        An input for each mosaic.
    """
    groups = (
        iter_file_groups(options.tiles.expanduser(), inputs, options)
        if isinstance(options.tiles, Path)
        else iter_metadata_groups(inputs, options, report_error)
    )
    layouts = filter(None, (origin.mosaic for origin in stored_origins or ()))
    stored_layouts = {layout.registration_key: layout for layout in layouts}
    mosaics = []
    for group in groups:
        try:
            mosaic = _create_given_mosaic(group, options)
            if stored_origins is not None:
                mosaic = _refine_mosaic(mosaic, group, options, stored_layouts)
            mosaics.append(mosaic)
        except RancaError as error:
            report_error(error, group.tiles[0].input.files[0])
    name_counts = Counter(mosaic.name.casefold() for mosaic in mosaics)
    return [
        replace(mosaic, name=f"{_get_distinguishing_name(mosaic)}_{mosaic.name}")
        if name_counts[mosaic.name.casefold()] > 1
        else mosaic
        for mosaic in mosaics
    ]


def _get_distinguishing_name(mosaic: Input) -> str:
    """Return the nearest directory name above `mosaic` that differs from its own name."""
    return next(parent.name for parent in mosaic.path.parents if parent.name != mosaic.name)
