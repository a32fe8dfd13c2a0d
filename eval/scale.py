"""Measure speed and memory on large volumes, made by mirroring real cleared tissue.

    python -m eval.scale DATA/cleared_nuclei/unlabelled/images SCRATCH_DIR

`--against` takes the interpreter of an environment with another release, to time it in this run.
"""

import csv
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import typer
import zarr
from skimage.measure import block_reduce

import ranca_jax
from eval.commands import run_ranca
from eval.tables import format_table
from ranca_jax.inference.forward import ACCELERATOR_BATCH_SIZES, transfer_counts
from ranca_jax.io.label_files import read_image
from ranca_jax.io.read.formats import list_files
from ranca_jax.process_setup import configure_process

_CHUNK_SHAPE = (32, 256, 256)
_WHOLE_BRAIN_SHAPE = (8016, 22_320, 22_320)
_HOST_PROFILE_SHAPE = (64, 768, 768)
_HOST_CORE_COUNT = 8
# Only cases below this size are also run with --fast, with --against, and for the host profile.
_MAX_SMALL_CASE_MVOXELS = 200
# The modules that import `get_batch_sizes` by name.
_BATCHING_MODULES = (
    "ranca_jax.inference.cascade",
    "ranca_jax.inference.predictor",
    "ranca_jax.inference.refinement",
)


class Case(NamedTuple):
    shape: tuple[int, ...]
    binning: int = 1  # along y and x
    is_empty: bool = False  # only the first chunk has tissue; the others have camera noise

    @property
    def mvoxels(self) -> float:
        return math.prod(self.shape) / 1e6


CASES = {
    "1e8": Case((64, 1280, 1280)),
    "1e8-binned": Case((64, 1280, 1280), 3),
    "2e8": Case((96, 1536, 1536)),
    "2e9": Case((960, 1536, 1536)),
    "2e9-empty": Case((960, 1536, 1536), is_empty=True),
}


def read_montage(image_directory: Path, binning: int) -> np.ndarray:
    """Return the first four volumes in `image_directory`, binned and arranged 2 x 2."""
    volumes = [read_image(path, axes="ZYX") for path in list_files(image_directory)[:4]]
    size_px = min(volumes[0].shape[1:]) // binning * binning
    binned = [
        block_reduce(volume[:, :size_px, :size_px], (1, binning, binning), np.mean)
        for volume in volumes
    ]
    return np.block([binned[:2], binned[2:]]).round().astype(np.uint16)


def _create_store(path: Path, shape: tuple[int, ...]) -> zarr.Array:
    return zarr.create_array(
        path, shape=shape, chunks=_CHUNK_SHAPE, dtype="u2", dimension_names=list("zyx")
    )


def _write_volume(path: Path, image_directory: Path, case: Case) -> Path:
    """Write a Zarr store of `case.shape` to `path` by mirroring the montage, and return `path`."""
    montage = read_montage(image_directory, case.binning)
    array = _create_store(path, case.shape)
    # For each axis, the montage index of every output position, as (chunk, offset in the chunk).
    source_indices = []
    for source_length, length, chunk_length in zip(
        montage.shape, case.shape, _CHUNK_SHAPE, strict=True
    ):
        indices = np.pad(np.arange(source_length), (0, max(length - source_length, 0)), "symmetric")
        source_indices.append(indices[:length].reshape(-1, chunk_length))
    noise = np.random.default_rng(0).normal(montage.min(), 10, _CHUNK_SHAPE).astype(np.uint16)
    for chunk_index in np.ndindex(array.cdata_shape):
        selection = (axis[index] for axis, index in zip(source_indices, chunk_index, strict=True))
        is_noise = case.is_empty and any(chunk_index)
        array.blocks[chunk_index] = noise if is_noise else montage[np.ix_(*selection)]
    return path


def _get_size_mb(directory: Path, pattern: str) -> int:
    """Return the total size of the files and directories in `directory` that match `pattern`."""
    files = (file for path in directory.glob(pattern) for file in (path, *path.rglob("*")))
    return round(sum(file.stat().st_size for file in files) / 1e6)


def _time_commands(path: Path, case: Case, other_python: str | None) -> Iterator[dict[str, Any]]:
    """Yield one table row per run of `ranca segment` on `path`."""
    runs: dict[str, tuple[str, list[str]]] = {"default": (sys.executable, [])}
    if case.mvoxels < _MAX_SMALL_CASE_MVOXELS:
        runs["--fast"] = (sys.executable, ["--fast"])
        if other_python:
            # Another release may not estimate the diameter of binned nuclei, so it is given.
            options = [f"--diameter={13 / case.binning:.1f}"] if case.binning > 1 else []
            runs["other release"] = (other_python, options)
    for name, (python, options) in runs.items():
        output_directory = path.with_name(name)
        result = run_ranca("segment", path, "-o", output_directory, *options, python=python)
        summary_text = (output_directory / "summary.csv").read_text("utf-8-sig")
        [summary] = csv.DictReader(summary_text.splitlines())
        yield {
            "run": name,
            "nuclei": summary["count"],
            "s": f"{result.seconds:.1f}",
            "Mvoxel/s": f"{case.mvoxels / result.seconds:.1f}",
            "peak GB": f"{result.peak_gb:.2f}",
            "client GB": f"{result.client_gb:.2f}",
            "labels MB": _get_size_mb(output_directory, "*_labels.*"),
            "table MB": _get_size_mb(output_directory, "*_nuclei.*"),
        }


def _get_host_cpu_seconds() -> float:
    """Return this process's CPU time, excluding XLA's threads, which represent the device."""
    device_seconds = (
        thread.user_time + thread.system_time
        for thread in psutil.Process().threads()
        if psutil.Process(thread.id).name().startswith("tf_XLA")
    )
    return time.process_time() - sum(device_seconds)


def _profile_host(path: Path, case: Case) -> dict[str, Any]:
    """Measure the host's warm CPU time from input to output, with an accelerator's batch sizes."""
    with ExitStack() as patches:
        for module in _BATCHING_MODULES:
            target = f"{module}.get_batch_sizes"
            patches.enter_context(patch(target, lambda: ACCELERATOR_BATCH_SIZES))
        for name in ("cold", "warm"):
            transfer_counts.clear()
            start = _get_host_cpu_seconds()
            ranca_jax.segment_files(path, path.with_name(name), block=case.shape)
        seconds_per_mvoxel = (_get_host_cpu_seconds() - start) / case.mvoxels
    return {
        "host s per Mvoxel": seconds_per_mvoxel,
        "transfers per Mvoxel": f"{transfer_counts.total() / case.mvoxels:.2f}",
        f"max Mvoxel/s on {_HOST_CORE_COUNT} cores": round(_HOST_CORE_COUNT / seconds_per_mvoxel),
    }


def main(
    image_directory: Path,
    scratch_directory: Path,
    cases: str = ",".join(CASES),
    against: str | None = None,
    host: bool = True,
) -> None:
    configure_process()
    command_rows = []
    host_rows = []
    for python in filter(None, (sys.executable, against)):  # fill each compilation cache
        with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
            for binning in (1, 3):
                case = Case((32, 768, 768), binning)
                path = _write_volume(Path(directory, f"{binning}.zarr"), image_directory, case)
                run_ranca("segment", path, "-o", Path(directory, "out"), python=python)
    for name in cases.split(","):
        with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
            case = CASES[name]
            path = _write_volume(Path(directory, "volume.zarr"), image_directory, case)
            command_rows += [{"case": name} | row for row in _time_commands(path, case, against)]
            if host and case.mvoxels < _MAX_SMALL_CASE_MVOXELS:
                host_case = case._replace(shape=_HOST_PROFILE_SHAPE)
                path = _write_volume(Path(directory, "host.zarr"), image_directory, host_case)
                host_rows.append({"case": name} | _profile_host(path, host_case))
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        path = Path(directory, "brain.zarr")
        _create_store(path, _WHOLE_BRAIN_SHAPE)
        dry_run = run_ranca("segment", path, "-o", Path(directory, "out"), "--dry-run")
    print(format_table(command_rows), format_table(host_rows), sep="\n")
    print(f"--dry-run on an empty brain: {dry_run.seconds:.0f} s, {dry_run.peak_gb:.1f} GB")


if __name__ == "__main__":
    typer.run(main)
