"""Block-wise segmentation of volumes and large 2D images."""

import errno
import math
import time
import tracemalloc
from collections import Counter
from dataclasses import replace

import dask.array
import numpy as np
import pyarrow.parquet
import pytest
import tifffile
import yaozarrs
import zarr
from helpers import (
    SPARSE_CULTURE,
    SPHERICAL_TISSUE,
    count_differing_nuclei,
    read_csv_rows,
    read_summary_counts,
    save_tiff,
    simulate_nuclei_at,
)
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import RancaError, forecast, load_model, save_model, segment, segment_files
from ranca_jax.blockwise.jobs.segment import SegmentJob
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.store import DiskStore, MemoryStore
from ranca_jax.config import ModelConfig
from ranca_jax.geometry import boxes_overlap, get_box_shape, make_box
from ranca_jax.inference.intensity import IntensityStatistics
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid
from ranca_jax.io.image_source import FileArray
from ranca_jax.io.read import tiff
from ranca_jax.simulate import CORTEX, simulate


def read_zarr_labels(output_directory):
    return zarr.open_group(output_directory / "v_labels.ome.zarr", mode="r")["0"][:]


@given(
    shape=st.tuples(*[st.integers(1, 300)] * 3),
    block_shape=st.tuples(*[st.integers(60, 200)] * 3),
    period=st.integers(6, 60),
)
def test_layout_partitions_volume_and_finds_neighbouring_blocks(shape, block_shape, period):
    calibration = Calibration(16, Grid(period, 2), IntensityStatistics(0, 0, 1), 7, period % 3)
    layout = Layout.from_calibration(
        shape, make_box((0, 0, 0), shape), calibration, ModelConfig(), block_shape
    )
    indices = range(len(layout))
    slabs = [slab for index in indices for slab in layout.iter_slabs(index)]
    assert sum(math.prod(get_box_shape(slab)) for slab in slabs) == math.prod(shape)
    box = layout.get_block_box(len(layout) // 2)
    expected_indices = {
        index
        for index in indices
        if boxes_overlap(layout.expand_box(layout.get_block_box(index), layout.halo), box)
    }
    assert expected_indices <= set(layout.iter_blocks_near(box))


@pytest.mark.parametrize("block", [(7, 200, 200), (18, 64, 101), (10, 110, 128)])
def test_segment_volume_in_blocks_equals_single_block(block, tissue):
    image, _ = tissue
    assert count_differing_nuclei(segment(image, block=block).labels, segment(image).labels) == 0


@pytest.mark.parametrize("diameter_px", [9, 18, 40])
def test_segment_2d_image_in_blocks_equals_single_block(diameter_px):
    size = 30 * diameter_px
    culture = replace(SPARSE_CULTURE, diameter_px=diameter_px, spacing=1, fill=0.3)
    image, _ = simulate((size, size), culture, 7002)
    result = segment(image, block=(1, size // 3, size // 4 + 1))
    assert count_differing_nuclei(result.labels, segment(image).labels) == 0


@pytest.mark.parametrize("index", range(4))
def test_segment_real_cleared_tissue_in_blocks_equals_single_block(index, data_directory):
    paths = sorted((data_directory / "cleared_nuclei/unlabelled/images").iterdir())
    image = tifffile.imread(paths[index])
    expected = segment(image)
    assert expected.count > 500
    assert count_differing_nuclei(segment(image, block=(27, 128, 64)).labels, expected.labels) == 0


def test_segment_counts_nuclei_on_block_faces_edges_and_corners_once():
    centres = [(7.5, 20, 20), (4, 47.5, 20), (4, 20, 47.5), (7.5, 47.5, 75), (7.5, 47.5, 47.5)]
    image, _ = simulate_nuclei_at((16, 96, 96), centres, SPHERICAL_TISSUE)
    result = segment(image, block=(8, 48, 48))
    assert result.count == 5
    assert count_differing_nuclei(result.labels, segment(image).labels) == 0


def test_segment_ignores_blank_planes_before_and_between_nuclei():
    image, _ = simulate_nuclei_at((14, 64, 64), [(3, 32, 32), (10, 32, 32)], SPHERICAL_TISSUE)
    image[[0, 6, 7]] = 0
    assert segment(image).count == 2


@pytest.mark.parametrize("first_z", [4, 4.3, 4.6])
def test_segment_separates_nuclei_that_touch_along_z(first_z):
    centres = [(first_z, 32, 32), (first_z + 3.1, 33, 32)]
    image, labels = simulate_nuclei_at((12, 64, 64), centres, SPHERICAL_TISSUE)
    assert ((labels[:-1] == 1) & (labels[1:] == 2)).any()
    assert segment(image).count == 2


def test_segment_count_and_volume_are_independent_of_z_step():
    jitter = np.random.default_rng(0).uniform(-2, 2, (48, 3))
    centres = np.array(list(np.ndindex(3, 4, 4))) * [16, 24, 24] + 12 + jitter
    tissue = replace(SPHERICAL_TISSUE, planes=11, blur_planes=1.4)
    image, _ = simulate_nuclei_at((56, 96, 96), centres, tissue)
    fine = segment(image, voxel_size=(1, 0.9, 0.9))
    coarse = segment(image[::4], voxel_size=(4, 0.9, 0.9))
    assert fine.count == coarse.count == 48
    assert np.mean(fine.table["volume_um3"]) == pytest.approx(
        np.mean(coarse.table["volume_um3"]), rel=0.15
    )


def test_segment_notes_missing_voxel_size(tissue):
    result = segment(tissue[0][:6])
    assert "no voxel size" in result.notes[0]
    assert "volume_um3" not in result.table.column_names


@pytest.mark.slow
def test_segment_files_writes_ids_beyond_uint16_for_2d_image(tmp_path):
    culture = replace(SPARSE_CULTURE, diameter_px=15, elongation=0)
    tile, _ = simulate_nuclei_at((1, 20, 20), [(0, 9.5, 9.5)], culture)
    path = save_tiff(tmp_path / "many.tif", np.tile(tile[0], (270, 270)))
    assert segment_files(path, tmp_path / "out", fast=True)[0]["count"] == 72_900
    assert len(np.unique(tifffile.imread(tmp_path / "out/many_labels.tif"))) == 72_901
    assert len({row["id"] for row in read_csv_rows(tmp_path / "out/many_nuclei.csv")}) == 72_900


@pytest.mark.slow
def test_segment_files_writes_ids_beyond_uint16_for_volume(tmp_path):
    tile, _ = simulate_nuclei_at((4, 15, 15), [(1.5, 7, 7)], replace(SPHERICAL_TISSUE, planes=2.8))
    segment_files({"v": np.tile(tile, (80, 30, 30))}, tmp_path, block=(96, 450, 450), fast=True)
    assert read_summary_counts(tmp_path) == {"v": 72_000}
    assert np.count_nonzero(np.bincount(read_zarr_labels(tmp_path).ravel())) == 72_001
    table = pyarrow.parquet.read_table(tmp_path / "v_nuclei.parquet")
    assert len(set(table["id"].to_pylist())) == 72_000


def test_id_dtype_is_uint64_when_count_overflows_uint32():
    layout = Layout(shape=(2, 1, 1), origin=(0, 0, 0), extent=(2, 1, 1), block=(1, 1, 1))
    labels = BlockwiseLabels(layout, MemoryStore(), block_counts=np.array([2**31, 2**31]))
    assert (labels.count, labels.id_dtype) == (2**32, np.uint64)


def test_segment_files_in_blocks_writes_valid_zarr_and_parquet(tissue, tmp_path):
    lazy_image = dask.array.from_array(tissue[0], chunks=(5, 64, 64))
    options = {"block": (9, 128, 128), "voxel_size": (2.5, 0.75, 0.75), "probabilities": True}
    segment_files({"v": lazy_image}, tmp_path, **options)
    expected = segment(tissue[0])
    labels = read_zarr_labels(tmp_path)
    assert count_differing_nuclei(labels, expected.labels) == 0
    table = pyarrow.parquet.read_table(tmp_path / "v_nuclei.parquet")
    assert table["volume_px"].to_pylist() == np.bincount(labels.ravel())[1:].tolist()
    group = zarr.open_group(tmp_path / "v_labels.ome.zarr", mode="r")
    metadata = yaozarrs.validate_zarr_store(group, strict=True).ome_metadata()
    finest_level = metadata.multiscales[0].datasets[0]
    assert list(finest_level.coordinateTransformations[0].scale) == [2.5, 0.75, 0.75]
    assert (group["1"][:] == labels[:, ::2, ::2]).all()
    nucleus_map = zarr.open_group(tmp_path / "v_probabilities.ome.zarr", mode="r")["0"][1]
    np.testing.assert_allclose(nucleus_map / 255, expected.probabilities[2], atol=0.02)
    assert {path.name for path in tmp_path.glob(".ranca/*.work/*")} == {"blocks"}


def test_segment_files_decodes_each_compressed_plane_once(tissue, tmp_path, monkeypatch):
    for z, plane in enumerate(tissue[0]):
        save_tiff(tmp_path / f"v/{z}.tif", plane, compression="zlib")
    read_counts = Counter()
    read_pages = tiff._PageReader.__call__

    def count_and_read(reader, key):
        read_counts.update([reader.path])
        return read_pages(reader, key)

    monkeypatch.setattr(tiff._PageReader, "__call__", count_and_read)
    segment_files(
        tmp_path / "v", tmp_path / "out", stack=True, block=(9, 100, 200), fast=True, labels=False
    )
    assert list(read_counts.values()) == [1] * 18
    assert not list(tmp_path.glob("out/*_labels*"))


def create_sparse_volume(shape, image):
    """Return a lazily generated volume of camera noise, with `image` at its origin."""
    background = simulate((1, 128, 128), replace(CORTEX, fill=0))[0][0]

    def read_box(box):
        z, y, x = (
            np.arange(*axis_slice.indices(length))
            for axis_slice, length in zip(box, shape, strict=True)
        )
        voxels = np.repeat(background[np.ix_(y % 128, x % 128)][None], len(z), axis=0)
        image_indices = [
            indices[indices < length]
            for indices, length in zip((z, y, x), image.shape, strict=True)
        ]
        overlap = tuple(slice(len(indices)) for indices in image_indices)
        voxels[overlap] = image[np.ix_(*image_indices)]
        return voxels

    return FileArray(shape, np.dtype("u2"), read_box)


@pytest.mark.slow
def test_segment_files_memory_is_bounded_with_slow_disk(tissue, tmp_path, monkeypatch):
    max_bytes = 160e6
    save_block = DiskStore.save

    def save_slowly(*arguments):
        time.sleep(0.01)
        save_block(*arguments)

    monkeypatch.setattr(DiskStore, "save", save_slowly)
    volume = create_sparse_volume((3200, 512, 512), tissue[0])
    assert 2 * math.prod(volume.shape) > 10 * max_bytes
    # Warm up, so that imports and compilation are not measured.
    warmup_volume = create_sparse_volume((64, 512, 512), tissue[0])
    segment_files({"v": warmup_volume}, tmp_path / "warmup", block=(32, 256, 256))
    tracemalloc.start()
    [row] = segment_files({"v": volume}, tmp_path, block=(32, 256, 256))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < max_bytes
    assert row["count"] == pytest.approx(tissue[1].max(), rel=0.06)


def test_forecast_handles_brain_sized_volume_without_reading_all_of_it(tissue):
    result = forecast({"brain": create_sparse_volume((8000, 22_400, 22_400), tissue[0])})
    assert 10_000 < result.blocks < 200_000
    assert result.seconds > 0


def test_segment_files_resumes_only_missing_block_after_full_disk(tissue, tmp_path, monkeypatch):
    path = save_tiff(tmp_path / "v.tif", tissue[0], "ZYX")
    output_directory = tmp_path / "out"
    options = {"block": (6, 200, 200)}
    save_block = DiskStore.save
    process_block = SegmentJob.process_block
    processed_indices = []

    def fail_on_third_block(store, index, *arguments):
        if index == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        save_block(store, index, *arguments)

    def record_and_process(job, index, recorder):
        processed_indices.append(index)
        return process_block(job, index, recorder)

    with monkeypatch.context() as patch, pytest.raises(RancaError, match="No space left"):
        patch.setattr(DiskStore, "save", fail_on_third_block)
        segment_files(path, output_directory, **options)
    assert read_summary_counts(output_directory) == {}
    assert not list(output_directory.glob("v_*"))
    with pytest.raises(RancaError, match=r"diameter \(was null, now 14"):
        segment_files(path, output_directory, diameter=14, **options)
    save_model(load_model().with_settings("volume_decoding", merge_px=5), tmp_path / "other")
    with pytest.raises(RancaError, match=r"model \(was"):
        segment_files(path, output_directory, load_model(tmp_path / "other"), **options)
    monkeypatch.setattr(SegmentJob, "process_block", record_and_process)
    segment_files(path, output_directory, **options)
    assert processed_indices == [2]
    labels = read_zarr_labels(output_directory)
    assert count_differing_nuclei(labels, segment(tissue[0]).labels) == 0


def test_segment_command_dry_run_writes_nothing(tissue, tmp_path, run_cli):
    path = save_tiff(tmp_path / "v.tif", tissue[0], "ZYX")
    exit_code, stdout, _ = run_cli("segment", path, "-o", tmp_path / "out", "--dry-run")
    assert exit_code == 0
    assert f"{segment(tissue[0]).count} nuclei" in stdout
    assert "disk:" in stdout
    assert not (tmp_path / "out").exists()


def test_segment_does_not_skip_blocks_with_only_dim_nuclei():
    centres = [(0, y, x) for y in range(20, 200, 30) for x in (20, 50, 80, 420, 450)]
    gains = [10 if x < 100 else 0.8 for _, _, x in centres]
    culture = replace(SPARSE_CULTURE, texture=0.3)
    image, _ = simulate_nuclei_at((1, 200, 480), centres, culture, gains)
    assert segment(image[0], block=(1, 100, 120)).count == segment(image[0]).count == 30
