"""Runs on a real Dask scheduler and worker processes, all on loopback."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import dask.array
import numpy as np
import psutil
import pyarrow.parquet
import pytest
import zarr
from distributed import LocalCluster
from helpers import read_summary_counts, save_tiff

from ranca_jax import RancaError, segment_files
from ranca_jax.blockwise.executors import ClusterExecutor

pytestmark = pytest.mark.skipif(os.name != "posix", reason="kills process groups")
BLOCK_SHAPE = "4,64,64"
LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def read_labels_and_table(output_directory):
    labels = zarr.open_group(output_directory / "v_labels.ome.zarr", mode="r")["0"][:]
    return labels, pyarrow.parquet.read_table(output_directory / "v_nuclei.parquet")


@pytest.fixture(scope="module")
def volume(tissue):
    return tissue[0][:12, :128, :128]


@pytest.fixture(scope="module")
def volume_path(volume, tmp_path_factory):
    return save_tiff(tmp_path_factory.mktemp("input") / "v.tif", volume, "ZYX")


@pytest.fixture(scope="module")
def expected_results(volume_path, tmp_path_factory):
    """The labels and table of an uninterrupted run in this process."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    segment_files(volume_path, output_directory, block=BLOCK_SHAPE)
    return read_labels_and_table(output_directory)


def assert_results_equal(output_directory, expected_results):
    labels, table = read_labels_and_table(output_directory)
    expected_labels, expected_table = expected_results
    np.testing.assert_array_equal(labels, expected_labels)
    assert table["volume_px"] == expected_table["volume_px"]


def test_segment_command_survives_killed_worker_and_resumes_killed_run(
    volume_path, expected_results, tmp_path
):
    command = [sys.executable, "-m", "ranca_jax", "segment", volume_path, "-o", tmp_path]
    command += ["--block", BLOCK_SHAPE, "--workers", "2"]
    process = psutil.Popen(command, start_new_session=True)

    def wait_for_stored_blocks(block_count):
        while len(list(tmp_path.glob(".ranca/*/blocks/**/[0-9]*.npz"))) < block_count:
            assert process.poll() is None
            time.sleep(0.01)

    try:
        wait_for_stored_blocks(1)
        children = process.children(recursive=True)
        listening_addresses = {
            connection.laddr.ip
            for member in (process, *children)
            for connection in member.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening_addresses == {"127.0.0.1"}
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        assert len(workers) == 2
        workers[0].kill()
        wait_for_stored_blocks(5)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert not (tmp_path / "summary.csv").exists()
    assert not list(tmp_path.glob("v_*"))
    subprocess.run(command, check=True)
    assert_results_equal(tmp_path, expected_results)


@pytest.mark.parametrize("is_lazy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_segment_files_on_external_scheduler_survives_killed_worker(
    is_lazy, expected_results, volume, tmp_path
):
    image = dask.array.from_array(volume, chunks=(9, 50, 50)) if is_lazy else volume
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster:

        def kill_worker_after_second_block(task, done, total):
            if (task, done) == ("blocks", 2):
                os.kill(cluster.workers[0].pid, signal.SIGKILL)

        segment_files(
            {"v": image},
            tmp_path,
            block=BLOCK_SHAPE,
            scheduler=cluster.scheduler_address,
            progress=kill_worker_after_second_block,
        )
    assert_results_equal(tmp_path, expected_results)


def test_segment_files_starts_no_cluster_for_small_input(culture_image, tmp_path, monkeypatch):
    monkeypatch.setattr(ClusterExecutor, "connect", lambda self: pytest.fail("cluster started"))
    segment_files({"a": culture_image[0]}, tmp_path, workers=2)
    assert read_summary_counts(tmp_path)["a"] > 0


def test_segment_command_reports_scheduler_without_workers_in_one_line(
    culture_image, tmp_path, run_cli, monkeypatch
):
    monkeypatch.setattr("ranca_jax.blockwise.executors._WORKER_TIMEOUT_S", 0.3)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    path = save_tiff(tmp_path / "x.tif", culture_image[0])
    with LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as cluster:
        address = cluster.scheduler_address
        exit_code, _, stderr = run_cli(
            "segment", path, "-o", tmp_path / "out", "--scheduler", address
        )
    assert exit_code == 1
    assert f"dask worker {address}" in stderr
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("scheduler", "advice"), [("tcp://127.0.0.1:1", "dask worker tcp://"), (None, "--workers 1")]
)
def test_wait_for_workers_warns_then_gives_matching_advice(scheduler, advice, monkeypatch, caplog):
    for name in ("_WORKER_TIMEOUT_S", "_STARTING_WORKER_TIMEOUT_S"):
        monkeypatch.setattr(f"ranca_jax.blockwise.executors.{name}", 0.5)
    monkeypatch.setattr("ranca_jax.blockwise.executors._WARNING_DELAY_S", -1)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    executor = ClusterExecutor(scheduler=scheduler)
    executor._client = SimpleNamespace(nthreads=dict)  # never connects
    with pytest.raises(RancaError, match=advice):
        executor._wait_for_workers()
    assert caplog.text.count("no workers yet") == 1
