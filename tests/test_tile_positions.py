"""Tile positions: reading them from each source, refining them, and refusing bad ones."""

import re
import shutil

import numpy as np
import pytest
from helpers import save_tiff, write_text
from hypothesis import given, settings
from hypothesis import strategies as st
from tile_helpers import (
    VOXEL_UM,
    create_texture,
    cut_tiles,
    open_mosaics,
    read_all_channels,
    write_big_stitcher_xml,
    write_csv_scan,
    write_lavision,
    write_mesospim,
    write_mesospim_zarr,
    write_ome_tiff,
    write_smartspim,
)

from ranca_jax import RancaError, inspect
from ranca_jax.io.image_source import ImageSource, Volume
from ranca_jax.io.tiles.grid import TileGrid
from ranca_jax.io.tiles.registration import register_tiles

CHANNELS = create_texture((2, 5, 80, 96))
VOLUME = CHANNELS[0]
TILES = cut_tiles(VOLUME)
FILE_LOADER = (
    '<ImageLoader format="spimreconstruction.filemap2"><files>'
    + "".join(
        f'<FileMapping view_setup="{k}" timepoint="0" series="0" channel="0">'
        f'<file type="relative">scan\\t{k}.tif</file></FileMapping>'
        for k in range(4)
    )
    + "</files></ImageLoader>"
)


def write_lavision_stacks(directory, tiles):
    write_lavision(directory, tiles, as_planes=False)


def get_origins(mosaic):
    return np.array([tile.origin for tile in mosaic.origin.mosaic.tiles])


def register_arrays(arrays, origins):
    volumes = [Volume(ImageSource(array, "ZYX")) for array in arrays]
    grid = TileGrid(np.array(origins), np.array([array.shape for array in arrays]))
    return register_tiles(volumes, [grid], keeps_origins=False)


@pytest.mark.parametrize(
    "write_scan",
    [
        write_smartspim,
        write_mesospim,
        write_mesospim_zarr,
        write_lavision,
        write_lavision_stacks,
        write_ome_tiff,
    ],
)
def test_metadata_positions_restore_the_uncut_volume(tmp_path, write_scan):
    write_scan(tmp_path / "scan", cut_tiles(CHANNELS))
    [mosaic] = open_mosaics(tmp_path / "scan", channel=0)
    assert np.array_equal(read_all_channels(mosaic), CHANNELS)
    assert mosaic.sources[0].voxel_um == VOXEL_UM
    assert [seam.residual for seam in mosaic.origin.mosaic.seams] == [0] * 4
    assert not mosaic.origin.flags


def test_each_directory_is_a_mosaic_also_through_a_manifest(tmp_path):
    for name in ("m1", "m2"):
        write_smartspim(tmp_path / "brains" / name, cut_tiles(CHANNELS[:, :2]))
    inspection = inspect(tmp_path / "brains", tmp_path / "manifest.csv", tiles="metadata")
    assert inspection.image_count == 2
    assert inspection.previews[0].startswith("m1: 16 files; 4 tiles")
    mosaics = open_mosaics(tmp_path / "manifest.csv", channel=0)
    assert [mosaic.name for mosaic in mosaics] == ["m1", "m2"]


def test_one_table_serves_several_directories_with_the_same_tile_names(tmp_path):
    for name in ("m1", "m2"):
        positions = write_csv_scan(tmp_path / "brains" / name, TILES)
    mosaics = open_mosaics(tmp_path / "brains", positions)
    assert [mosaic.name for mosaic in mosaics] == ["m1", "m2"]


def test_table_is_read_as_a_spreadsheet_saves_it(tmp_path):
    write_csv_scan(tmp_path / "scan", cut_tiles(VOLUME[:1]))
    lines = [f"T{k} ;{tile.given_um[2]};{tile.given_um[1]}" for k, tile in enumerate(TILES)]
    text = "\r\n".join(["\ufeffImage;X (µm);Y (µm)", *lines[::-1], ";;"]).replace(".", ",")
    [mosaic] = open_mosaics(tmp_path / "scan", write_text(tmp_path / "typed.csv", text))
    assert np.array_equal(read_all_channels(mosaic)[0], VOLUME[:1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"\nt3.*", "", "no position for the image t3"),
        (r"$", "\nt9.tif,0,0,99", r"'t9.tif' \(line 6\), which is not among the inputs"),
        (r"$", "\nt0,0,7,7", "lines 2 and 6 give the image t0 two positions"),
        (r"t1.tif,0.0", "t1.tif,top", "line 3: z_um must be a number in micrometres, not 'top'"),
        (r"y_um", "row", "must be a table with the columns image"),
        (r",([-\d.]+)", r",\1e-3", "nearly the same position"),
        (r",([-\d.]+)", r",\1e3", "nearly all empty"),
    ],
)
def test_bad_table_is_refused(tmp_path, old, new, message):
    path = write_csv_scan(tmp_path / "scan", TILES)
    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(RancaError, match=message):
        open_mosaics(tmp_path / "scan", path)


@pytest.mark.parametrize(
    ("axes", "size_um", "message"),
    [("CZYX", 0.5, r"tile t3 is 3D, with 2 channel"), ("ZYX", 0.6, "t3 has the voxel size")],
)
def test_unlike_tile_is_refused(tmp_path, axes, size_um, message):
    path = write_csv_scan(tmp_path / "scan", TILES)
    voxels = np.stack([TILES[3].voxels] * 2) if "C" in axes else TILES[3].voxels
    metadata = {"PhysicalSizeX": size_um, "PhysicalSizeY": size_um}
    save_tiff(tmp_path / "scan/t3.tif", voxels, axes, ome=True, metadata=metadata)
    with pytest.raises(RancaError, match=message):
        open_mosaics(tmp_path / "scan", path)


def test_missing_metadata_is_refused(tmp_path):
    write_csv_scan(tmp_path / "plain", TILES)
    with pytest.raises(RancaError, match=r"finds no position for .*t0\.tif"):
        open_mosaics(tmp_path / "plain")
    write_smartspim(tmp_path / "scan", cut_tiles(CHANNELS[:, :1]))
    (tmp_path / "scan/metadata.json").unlink()
    with pytest.raises(RancaError, match="pass --voxel-size"):
        open_mosaics(tmp_path / "scan")
    write_lavision(tmp_path / "lavision", cut_tiles(CHANNELS[:, :1]))
    for path in (tmp_path / "lavision").glob("*01 x 01*"):
        path.unlink()
    with pytest.raises(RancaError, match=r"lists the tile \[01 x 01\]"):
        open_mosaics(tmp_path / "lavision")


def test_big_stitcher_grid_is_refined_and_its_registration_is_kept(tmp_path):
    write_csv_scan(tmp_path / "scan", TILES)
    path = write_big_stitcher_xml(tmp_path / "dataset.xml", TILES, FILE_LOADER)
    [mosaic] = open_mosaics(tmp_path / "scan", path)
    assert np.array_equal(read_all_channels(mosaic)[0], VOLUME)

    def register_tile(tile):
        _, y, x = tile.origin - tile.given_origin + [0, 0, 4 * (tile is TILES[3])]
        return [1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, 4 * (tile is TILES[3])]

    write_big_stitcher_xml(path, TILES, FILE_LOADER, register_tile)
    [mosaic] = open_mosaics(tmp_path / "scan", path)
    errors = get_origins(mosaic) - [tile.origin for tile in TILES]
    assert errors.tolist() == [[0, 0, 0]] * 3 + [[1, 0, 4]]
    assert [seam.residual for seam in mosaic.origin.mosaic.seams] == [0, 0, 4.1, 4.1]
    assert mosaic.origin.flags == ("seam does not fit",)


def test_big_stitcher_hdf5_is_its_own_metadata(tmp_path):
    import h5py

    with h5py.File(tmp_path / "dataset.h5", "w") as file:
        for index, tile in enumerate(TILES):
            file[f"t00000/s{index:02}/0/cells"] = tile.voxels.view(np.int16)
    loader = '<ImageLoader format="bdv.hdf5"><hdf5>dataset.h5</hdf5></ImageLoader>'
    [mosaic] = open_mosaics(write_big_stitcher_xml(tmp_path / "dataset.xml", TILES, loader))
    assert np.array_equal(read_all_channels(mosaic)[0], VOLUME)


@pytest.mark.parametrize(
    "matrix",
    [
        [1, -0.03, 0, 0, 0.03, 1, 0, 0, 0, 0, 1, 0],
        [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0],
        [1.05, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0],
    ],
    ids=["rotation", "mirror", "scale"],
)
def test_big_stitcher_affine_transform_is_refused(tmp_path, matrix):
    write_csv_scan(tmp_path / "scan", TILES)
    identity = np.eye(3, 4).ravel()
    path = write_big_stitcher_xml(
        tmp_path / "dataset.xml",
        TILES,
        FILE_LOADER,
        lambda t: matrix if t is TILES[2] else identity,
    )
    with pytest.raises(RancaError, match="rotates, mirrors, scales or shears the tile t2"):
        open_mosaics(tmp_path / "scan", path)


@pytest.mark.parametrize("is_placed", [False, True])
def test_tera_stitcher_positions(tmp_path, is_placed):
    stacks = ""
    for tile in TILES:
        directory = f"{tile.row:06}/{tile.row:06}_{tile.column:06}"
        for z, plane in enumerate(tile.voxels):
            save_tiff(tmp_path / f"scan/{directory}/{directory[7:]}_{z * 20:06}.tif", plane)
        _, y, x = tile.given_origin if is_placed else tile.origin * 1.1
        stacks += (
            f'<Stack ROW="{tile.row}" COL="{tile.column}" '
            f'ABS_V="{y:.0f}" ABS_H="{x:.0f}" ABS_D="0" '
            f'STITCHABLE="{"yes" if is_placed else "no"}" DIR_NAME="{directory}" IMG_REGEX="" '
            'Z_RANGES="[0,5)"/>'
        )
    voxel_element = '<voxel_dims V="0.5" H="-0.5" D="2"/>'
    text = f"<TeraStitcher>{voxel_element}<STACKS>{stacks}</STACKS></TeraStitcher>"
    [mosaic] = open_mosaics(tmp_path / "scan", write_text(tmp_path / "xml_merging.xml", text))
    expected = np.array([tile.given_origin if is_placed else tile.origin for tile in TILES])
    assert np.array_equal(get_origins(mosaic), expected - expected.min(0))
    assert mosaic.sources[0].voxel_um == VOXEL_UM
    shutil.rmtree(tmp_path / "scan/000001/000001_000001")
    with pytest.raises(RancaError, match="000001_000001, which is not among the inputs"):
        open_mosaics(tmp_path / "scan", tmp_path / "xml_merging.xml")


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([1, 16]), st.integers(6, 20))
def test_register_tiles_recovers_positions_and_gains(seed, depth, overlap):
    rng = np.random.default_rng(seed)
    gains = rng.uniform(0.6, 1.6, 4)
    tiles = cut_tiles(create_texture((depth, 120, 120), seed), (2, 2), overlap, 2, gains, seed)
    z_errors = np.outer(rng.integers(-4, 5, 4), [depth > 1, 0, 0])
    arrays = [tile.voxels + rng.normal(0, 30, tile.voxels.shape) for tile in tiles]
    registration = register_arrays(arrays, [tile.given_origin for tile in tiles] + z_errors)
    assert np.array_equal(registration.origins - registration.origins[0], [t.origin for t in tiles])
    equalized_gains = gains * [gain for gain, _ in registration.levels]
    assert equalized_gains == pytest.approx(equalized_gains.mean(), rel=0.05)


def test_register_tiles_passes_empty_overlaps_and_marks_a_foreign_tile():
    origins = [tile.given_origin for tile in TILES]
    noise = np.random.default_rng(0).normal(100, 5, (4, *TILES[0].voxels.shape))
    registration = register_arrays(noise, origins)
    assert np.array_equal(registration.origins, origins)
    assert [seam.is_misfit for seam in registration.seams] == [False] * 4
    arrays = [*(tile.voxels for tile in TILES[:3]), create_texture(TILES[3].voxels.shape, 1)]
    seams = register_arrays(arrays, origins).seams
    assert [seam.neighbours.second for seam in seams if seam.is_misfit] == [3, 3]


@given(st.integers(0, 1000), st.tuples(*[st.slices(30)] * 3))
def test_grid_read_takes_each_voxel_from_its_owner(seed, box):
    rng = np.random.default_rng(seed)
    origins = rng.integers(0, 14, (5, 3))
    grid = TileGrid(origins - origins.min(0), rng.integers(6, 16, (5, 3)))
    box = tuple(slice(key.start, key.stop, abs(key.step or 1)) for key in box)
    flat_indices = np.arange(np.prod(grid.shape)).reshape(grid.shape)

    def read_tile(index, tile_box):
        extent = tuple(map(slice, grid.origins[index], grid.stops[index], strict=True))
        return flat_indices[extent][tile_box] * 8 + index + 1

    owners = grid.find_owners(np.indices(grid.shape).reshape(3, -1)).reshape(grid.shape)
    expected = (flat_indices * 8 + owners + 1) * (owners >= 0)
    assert np.array_equal(grid.read(read_tile, box, np.dtype(int)), expected[box])
