"""Counting and measuring overlapping tiles as one image."""

import shutil
from unittest import mock

import numpy as np
import pytest
import zarr
from helpers import count_differing_nuclei, draw_discs, sample_grid_centres, save_tiff
from tile_helpers import create_texture, cut_tiles, open_mosaics, write_csv_scan, write_mesospim

import ranca_jax
from ranca_jax import RancaError
from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, InputImage
from ranca_jax.blockwise.jobs.segment import SegmentJob
from ranca_jax.io.image_source import FULL_BOX, Volume
from ranca_jax.io.tiles import assembly
from ranca_jax.options import Options

GAINS = (1, 2, 0.5, 1.5)


@pytest.fixture
def discs(tmp_path):
    """The (c, z, y, x) voxels of discs, with a constant marker in each, and their labels' path."""
    centres = sample_grid_centres(np.random.default_rng(0), (100, 100), 11)
    image, labels = draw_discs((100, 100), centres)
    channels = np.stack([image + create_texture(image.shape) // 2, 200 + 100 * (labels > 0)])
    return channels[:, None], save_tiff(tmp_path / "labels.tif", labels)


def test_each_nucleus_is_measured_in_one_tile(tmp_path, discs):
    channels, label_path = discs
    positions = write_csv_scan(tmp_path / "scan", cut_tiles(channels, gains=GAINS))
    save_tiff(tmp_path / "uncut.tif", channels, "CZYX")
    options = {"labels": label_path, "channel": 0, "markers": "1=10", "expand": "2px"}
    ranca_jax.measure(tmp_path / "scan", tmp_path / "out", tiles=positions, **options)
    ranca_jax.measure(tmp_path / "uncut.tif", tmp_path / "out", **options)
    results = ranca_jax.open_results(tmp_path / "out")
    tiled, uncut = (results[name].table.to_pandas() for name in ("scan", "uncut"))
    gains = np.take(GAINS, tiled["tile_index"])
    assert set(gains) == set(GAINS)
    for column in ("mean_intensity", "marker_1_nucleus", "marker_1_background", "marker_1_cell"):
        assert tiled[column].to_numpy() == pytest.approx(gains * uncut[column], abs=0.5)
    assert tiled["touches_border"].equals(uncut["touches_border"])


def test_result_reopens_the_mosaic_without_its_table_or_a_registration(tmp_path, discs):
    channels, label_path = discs
    positions = write_csv_scan(tmp_path / "a/scan", cut_tiles(channels), compression="zlib")
    options = {"labels": label_path, "channel": 0, "tiles": positions}
    ranca_jax.measure(tmp_path / "a/scan", tmp_path / "a/out", **options)
    with mock.patch.object(assembly, "register_tiles", side_effect=AssertionError):
        ranca_jax.measure(tmp_path / "a/scan", tmp_path / "a/out", **options)
        positions.unlink()
        shutil.move(tmp_path / "a", tmp_path / "b")
        [row] = ranca_jax.measure(tmp_path / "b/out", markers="1=10")
    assert row["marker_1_positive"] == row["count"] == 81
    image = ranca_jax.open_results(tmp_path / "b/out")["scan"]
    assert np.array_equal(image.source, channels[0, 0])
    staged = InputImage(image.image_item, image.options, tmp_path / "planes").sources[
        NUCLEAR_SOURCE
    ]
    assert np.array_equal(staged[FULL_BOX], channels[0])
    assert {np.load(path).shape for path in tmp_path.glob("planes/**/*.npy")} == {(58, 58)}
    report = (tmp_path / "b/out/report.html").read_text("utf-8")
    assert "Seams that do not fit: 0 of 4" in report
    assert "--tiles scan.csv" in report
    assert ranca_jax.verify(tmp_path / "b/out", tmp_path / "check")


def test_segmentation_sees_equal_gains_and_background_in_gaps(tmp_path):
    volume = create_texture((1, 100, 100))
    tiles = cut_tiles(volume, gains=GAINS)[:3]
    [mosaic] = open_mosaics(tmp_path / "scan", write_csv_scan(tmp_path / "scan", tiles))
    voxels = InputImage(mosaic.list_items(None)[0], Options()).sources[NUCLEAR_SOURCE][FULL_BOX]
    expected = volume * min(GAINS)
    assert voxels[:, :58] == pytest.approx(expected[:, :58], rel=0.005)
    assert voxels[:, 58:, 58:] == pytest.approx(np.quantile(expected, 0.01), rel=0.1)
    assert "no tile covers 18%" in mosaic.origin.notes[0]


def test_misfit_is_flagged_also_after_measure(tmp_path, discs):
    channels, label_path = discs
    tiles = cut_tiles(channels, max_error=0)
    tiles[3] = tiles[3]._replace(voxels=create_texture(tiles[3].voxels.shape, 1))
    positions = write_csv_scan(tmp_path / "scan", tiles)
    ranca_jax.measure(
        tmp_path / "scan", tmp_path / "out", labels=label_path, channel=0, tiles=positions
    )
    [row] = ranca_jax.measure(tmp_path / "out")
    assert row["flags"] == "seam does not fit"
    assert "2 of 4 seams, such as between t1 and t3" in row["notes"]
    assert (tmp_path / "out/report.html").read_text("utf-8").count("<td>does not fit") == 2


@pytest.mark.parametrize("overlap", [0, 16])
def test_overlapping_tiles_without_the_option_are_flagged(tmp_path, overlap):
    tiles = cut_tiles(create_texture((2, 2, 48, 48)), (1, 2), overlap, max_error=0)
    write_mesospim(tmp_path / "scan", tiles)
    labels = np.ones(tiles[0].voxels.shape[1:], np.uint8)
    labels = {f"brain_Mag1x_Tile{k}_Sh{k}_Rot0": labels for k in range(2)}
    rows = ranca_jax.measure(tmp_path / "scan", tmp_path / "out", labels=labels, channel=0)
    assert [row["flags"] for row in rows] == ["overlapping tiles" * bool(overlap)] * 2
    assert ("--tiles metadata" in rows[0]["notes"]) == bool(overlap)


def test_damaged_tile_fails_only_its_own_mosaic(tmp_path):
    channels = create_texture((2, 2, 48, 48))
    for name in ("a", "b"):
        write_mesospim(tmp_path / "brains" / name, cut_tiles(channels, max_error=0))
    [damaged] = tmp_path.glob("brains/b/*Tile2_Ch561*.tiff")
    damaged.write_bytes(damaged.read_bytes()[:500])
    labels = np.ones(channels.shape[1:], np.uint8)
    with pytest.raises(RancaError, match=damaged.name) as error_info:
        ranca_jax.measure(
            tmp_path / "brains", tmp_path / "out", labels=labels, channel=0, tiles="metadata"
        )
    assert [row["folder"] for row in error_info.value.rows] == [str(tmp_path / "brains/a")]


def test_resumed_tiles_give_the_nuclei_of_the_uncut_image(tmp_path, culture_image):
    image = culture_image[0]
    positions = write_csv_scan(tmp_path / "scan", cut_tiles(image[None], overlap=40, max_error=5))
    options = {"tiles": positions, "fast": True, "block": (1, 128, 256)}
    process_block = SegmentJob.process_block

    def fail_second_block(job, index, recorder):
        if index:
            raise RancaError("interrupted")
        return process_block(job, index, recorder)

    with (
        mock.patch.object(SegmentJob, "process_block", fail_second_block),
        pytest.raises(RancaError, match="interrupted"),
    ):
        ranca_jax.segment_files(tmp_path / "scan", tmp_path / "out", **options)
    text = positions.read_text()
    positions.write_text(text.replace("t0.tif,0.0", "t0.tif,1.0"))
    with pytest.raises(RancaError, match=r"other settings: tiles \(was"):
        ranca_jax.segment_files(tmp_path / "scan", tmp_path / "out", **options)
    positions.write_text(text)
    ranca_jax.segment_files(tmp_path / "scan", tmp_path / "out", **options)
    expected = ranca_jax.segment(image, fast=True, voxel_size=0.5)
    labels = ranca_jax.open_results(tmp_path / "out")["scan"].labels[:]
    assert count_differing_nuclei(labels, expected.labels) == 0 < expected.count
    estimate = ranca_jax.forecast(tmp_path / "scan", tiles=positions, fast=True)
    assert (estimate.images, estimate.nuclei) == (1, expected.count)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((96 * 24_000_000, 128, 128), None), ((9600, 64_000, 98_304), (96, 128, 200))],
)
def test_too_many_blocks_are_refused_from_the_header(tmp_path, shape, block):
    path = tmp_path / "huge.zarr"
    zarr.create_array(
        path, shape=shape, chunks=(32, 128, 128), dtype="u2", dimension_names=list("zyx")
    )
    with mock.patch.object(Volume, "__getitem__", side_effect=AssertionError):
        with pytest.raises(RancaError, match=r"gives 24,\d00,000 blocks .* limit is 8,388,608"):
            ranca_jax.segment_files(path, tmp_path / "out", block=block)
        with pytest.raises(RancaError, match="limit is 8,388,608"):
            ranca_jax.forecast(path, block=block)
