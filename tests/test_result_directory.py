"""A result directory loses no work and no file of the user's, and its summary stays correct."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
import zarr
from helpers import read_csv_rows, read_summary_counts, save_tiff, simulate_culture

from ranca_jax import RancaError, measure, segment, segment_files
from ranca_jax.blockwise.jobs.segment import SegmentJob

BLOCK_SHAPE = (9, 100, 200)


class SimulatedKill(BaseException):
    pass


@contextmanager
def kill_at_rename(rename_index):
    """Fail this rename and all later ones, as if the process had been killed."""
    rename_counter = count()

    def wrap(original):
        def rename(*paths):
            if next(rename_counter) >= rename_index:
                raise SimulatedKill
            return original(*paths)

        return rename

    with (
        mock.patch("os.replace", wrap(os.replace)),
        mock.patch("os.rename", wrap(os.rename)),
        suppress(SimulatedKill),
    ):
        yield


def count_renames(function):
    with (
        mock.patch("os.replace", wraps=os.replace) as replace,
        mock.patch("os.rename", wraps=os.rename) as rename,
    ):
        function()
    return replace.call_count + rename.call_count


def kill_after_blocks(block_count):
    def progress(task, done, total):
        if (task, done) == ("blocks", block_count):
            raise SimulatedKill

    return progress


@cache
def simulate_image(seed):
    return simulate_culture(96, seed)[0]


@cache
def get_expected_count(seed):
    return segment(simulate_image(seed), fast=True).count


def create_zarr(path, volume):
    return zarr.create_array(path, data=volume, chunks=(3, 50, 50), dimension_names=list("zyx"))


@pytest.fixture
def processed_blocks(monkeypatch):
    """The indices of the blocks that the networks have run on."""
    indices = []
    original = SegmentJob.process_block

    def process_block(job, index, *arguments):
        indices.append(index)
        return original(job, index, *arguments)

    monkeypatch.setattr(SegmentJob, "process_block", process_block)
    return indices


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_nuclei(inputs="x.tif", **options):
    """Segment into the directory "out", and return each image's count."""
    return [row["count"] for row in segment_files(inputs, "out", fast=True, **options)]


def test_touched_input_keeps_blocks_and_edited_outputs(tissue, processed_blocks):
    path = save_tiff(Path("x.tif"), tissue[0], "ZYX")
    expected_counts = count_nuclei(block=BLOCK_SHAPE)
    edited_bytes = save_tiff(Path("out/x_labels.tif"), np.ones((2, 2), "u1")).read_bytes()
    processed_blocks.clear()
    os.utime(path)
    Path("out/x_nuclei.csv").rename("moved.csv")
    assert count_nuclei(block=BLOCK_SHAPE) == expected_counts
    assert not processed_blocks
    assert Path("out/x_labels.tif").read_bytes() == edited_bytes
    assert Path("out/x_nuclei.csv").read_bytes() == Path("moved.csv").read_bytes()


def test_user_file_created_after_failed_run_is_not_replaced():
    save_tiff(Path("x.tif"), np.stack([simulate_image(0)] * 2), "CYX")
    with pytest.raises(RancaError, match="channel"):
        count_nuclei()
    Path("out/x_labels.tif").write_text("user content")
    with pytest.raises(RancaError, match="already exists"):
        count_nuclei(channel=0)
    assert Path("out/x_labels.tif").read_text() == "user content"


def test_array_modified_at_its_corners_is_segmented_again():
    image = simulate_culture(512, 0)[0]
    previous_counts = count_nuclei({"x": image})
    image[:150, 350:] = image[350:, :150] = np.median(image)
    assert count_nuclei({"x": image}) == [segment(image, fast=True).count] != previous_counts


@pytest.mark.parametrize("is_killed", [False, True])
def test_zarr_with_one_rewritten_chunk_is_segmented_again(is_killed, tissue):
    array = create_zarr("v.zarr", tissue[0])
    with suppress(SimulatedKill):
        count_nuclei("v.zarr", block=BLOCK_SHAPE, progress=kill_after_blocks(2 if is_killed else 0))
    array[3:6, :50, 50:100] = 330
    expected_count = segment(array, fast=True).count
    assert expected_count != segment(tissue[0], fast=True).count
    assert count_nuclei("v.zarr", block=BLOCK_SHAPE) == [expected_count]


def test_zarr_that_disappears_mid_run_fails_and_then_resumes(tissue):
    create_zarr("v.zarr", tissue[0])

    def unmount(task, done, total):
        if (task, done) == ("blocks", 1):
            Path("v.zarr").rename("unmounted")

    with pytest.raises(RancaError):
        count_nuclei("v.zarr", block=BLOCK_SHAPE, progress=unmount)
    assert not read_summary_counts(Path("out"))
    Path("unmounted").rename("v.zarr")
    assert count_nuclei("v.zarr", block=BLOCK_SHAPE) == [segment(tissue[0], fast=True).count]


def test_renamed_input_directory_is_counted_once():
    save_tiff(Path("in/x.tif"), simulate_image(0))
    segment_files("in", "in", fast=True)
    count_nuclei("in")
    Path("in").rename("renamed")
    count_nuclei("renamed")
    [row] = read_csv_rows(Path("out/summary.csv"))
    assert Path(row["folder"]).name == "renamed"
    assert int(row["count"]) == get_expected_count(0)


def test_concurrent_processes_share_a_result_directory():
    for plate in "AB":
        for index in range(12):
            save_tiff(Path(f"{plate}/field{index}.tif"), simulate_image(index % 3))
    command = [sys.executable, "-m", "ranca_jax", "segment", "--fast", "-o", "out"]
    processes = [subprocess.Popen([*command, plate], stdout=subprocess.DEVNULL) for plate in "ABA"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    expected_counts = 8 * [get_expected_count(seed) for seed in range(3)]
    assert sorted(read_summary_counts(Path("out")).values()) == sorted(expected_counts)
    assert len(list(Path("out").glob("*_labels.tif"))) == 24


def test_resume_with_another_method_version_is_refused(tissue, monkeypatch):
    save_tiff(Path("x.tif"), tissue[0], "ZYX")
    with suppress(SimulatedKill):
        count_nuclei(block=BLOCK_SHAPE, progress=kill_after_blocks(1))
    monkeypatch.setattr(sys.modules["ranca_jax.workflows.segment_files"], "METHOD_VERSION", 99)
    with pytest.raises(RancaError, match="made by another release"):
        count_nuclei(block=BLOCK_SHAPE)


def test_resume_after_kill_at_any_rename_gives_the_same_outputs(tissue):
    save_tiff(Path("x.tif"), tissue[0][:6, :64, :64], "ZYX")

    def run_segment():
        return count_nuclei(block=(6, 64, 64), probabilities=True)

    def read_outputs():
        probabilities = zarr.open("out/x_probabilities.ome.zarr/0", mode="r")[:]
        labels = tifffile.imread("out/x_labels.tif")
        return run_segment(), int(probabilities.sum()), labels.tolist()

    rename_count = count_renames(run_segment)
    expected = read_outputs()
    for rename_index in range(rename_count):
        shutil.rmtree("out")
        with kill_at_rename(rename_index):
            run_segment()
        run_segment()
        assert read_outputs() == expected, rename_index


def test_measure_after_kill_at_any_rename_gives_the_same_summary_row():
    save_tiff(Path("x.tif"), simulate_image(0))
    count_nuclei()
    rename_count = count_renames(lambda: measure("out", exclude_border=True))
    expected_rows = measure("out")
    for rename_index in range(rename_count):
        with kill_at_rename(rename_index):
            measure("out", exclude_border=True)
        assert measure("out") == expected_rows, rename_index


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers"),
        ({"workers": 0}, "workers"),
        ({"block": (1, 2, 2)}, "block"),
    ],
)
def test_invalid_option_is_refused_before_any_block(options, message, tissue, processed_blocks):
    with pytest.raises(RancaError, match=message):
        count_nuclei({"x": tissue[0]}, **options)
    assert not processed_blocks


def test_image_too_wide_for_imagej_outlines_is_refused_before_any_block(processed_blocks):
    with pytest.raises(RancaError, match="use --outlines qupath"):
        count_nuclei({"x": np.zeros((8, 70_000), "u1")}, outlines="imagej")
    assert not processed_blocks


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), ('{"format_version": 99}', "upgrade ranca-jax")]
)
def test_unreadable_record_is_reported_in_one_line(content, message, run_cli):
    count_nuclei(save_tiff(Path("x.tif"), simulate_image(0)))
    Path("out/.ranca/x.record.json").write_text(content)
    status, _, stderr = run_cli("segment", "x.tif", "-o", "out")
    assert status == 1 and message in stderr and stderr.count("\n") == 1


def test_keyboard_interrupt_is_reported_in_one_line(run_cli, monkeypatch):
    save_tiff(Path("x.tif"), simulate_image(0))
    monkeypatch.setattr(SegmentJob, "process_block", mock.Mock(side_effect=KeyboardInterrupt))
    status, _, stderr = run_cli("segment", "x.tif", "-o", "out", "--fast")
    assert status == 130 and "the same command" in stderr and stderr.count("\n") == 1


def test_damaged_compilation_cache_entry_is_replaced(tmp_path):
    code = (
        "import jax, ranca_jax.process_setup as setup; setup.configure_process(); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); jax.jit(abs)(1)"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}

    def compile_in_subprocess():
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, check=True
        ).stderr

    compile_in_subprocess()
    [entry] = (tmp_path / "cache").glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert compile_in_subprocess().count(b"\n") == 1
    assert not compile_in_subprocess()
