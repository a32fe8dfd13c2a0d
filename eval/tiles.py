"""Count real cleared tissue as overlapping tiles, beside the same voxels in one file.

    python -m eval.tiles IMAGES SCRATCH_DIR [--checks counts,drift,resume,time,memory]

IMAGES has at least four volumes of cleared tissue, which are arranged 2 x 2 and mirrored.
"""

import resource
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from scipy.spatial import KDTree

import ranca_jax
from eval.commands import run_ranca
from eval.scale import read_montage
from eval.tables import format_table
from ranca_jax.geometry import make_box
from ranca_jax.io.tiles.grid import NO_TILE, TileGrid
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.measurement.nuclei import get_centroids
from ranca_jax.results.stored import StoredImage

VOXEL_UM = (2.5, 0.75, 0.75)
_MAX_POSITION_ERROR = 5  # voxels, along each axis
_CAMERA_OFFSET = 100
_NUCLEUS_SHAPE = (3, 12, 12)
_TIMED_SIDE_PX = 512
_LARGE_TILE_SHAPE = (32, 768, 768)
_LARGE_TILE_STEP_PX = 690
Rows = list[dict[str, Any]]


def _write_positions(directory: Path, origins: dict[str, np.ndarray]) -> Path:
    lines = [",".join(map(str, [name, *(origin * VOXEL_UM)])) for name, origin in origins.items()]
    path = directory.with_suffix(".csv")
    path.write_text("\n".join(["image,z_um,y_um,x_um", *lines]))
    return path


def write_tiles(
    directory: Path, volume: np.ndarray, overlap: float, gain_range: tuple[float, float], seed: int
) -> Path:
    """Cut a square `volume` into 3 x 3 tiles, and return the path of their inexact positions."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    size_px = round(volume.shape[1] / (3 - 2 * overlap))
    starts = np.linspace(0, volume.shape[1] - size_px, 3).round().astype(int)
    origins = {}
    for y, x in product(starts, starts):
        tile = volume[:, y : y + size_px, x : x + size_px].astype(float)
        tile = _CAMERA_OFFSET + (tile - _CAMERA_OFFSET) * rng.uniform(*gain_range)
        write_tiff(directory / f"{y}_{x}.tif", tile.round().astype(np.uint16), VOXEL_UM)
        errors = rng.integers(-_MAX_POSITION_ERROR, _MAX_POSITION_ERROR + 1, 3)
        origins[f"{y}_{x}.tif"] = np.add(errors, (0, y, x))
    return _write_positions(directory, origins)


def _open_image(result_directory: Path) -> StoredImage:
    [image] = ranca_jax.open_results(result_directory).values()
    return image


def _read_centroids(image: StoredImage) -> np.ndarray:
    return np.hstack([get_centroids(chunk) for chunk in image.iter_column_chunks()]).T


def _find_straddling_pairs(image: StoredImage, grid: TileGrid) -> np.ndarray:
    """Return the pairs of centroids under half a diameter apart that have a seam between them."""
    centroids = _read_centroids(image)
    radius_um = float(np.median(image.table["diameter_um"])) / 2
    pairs = KDTree(centroids * VOXEL_UM).query_pairs(radius_um, output_type="ndarray")
    owners = grid.find_owners(centroids.T)[pairs]
    return centroids[pairs[owners[:, 0] != owners[:, 1]]]


def count_close_pairs(tiled: StoredImage, uncut: StoredImage) -> dict[str, int]:
    """Count the close pairs across seams, and those of them that are one nucleus when uncut."""
    assert tiled.record.origin.mosaic
    grid = tiled.record.origin.mosaic.create_grid()
    pairs = _find_straddling_pairs(tiled, grid)
    first_ids, second_ids = uncut.labels[:][tuple(pairs.round().astype(int).T)]
    return {
        "close pairs across seams": len(pairs),
        "the same, uncut": len(_find_straddling_pairs(uncut, grid)),
        "one nucleus when uncut": int(((first_ids == second_ids) & (first_ids > 0)).sum()),
    }


def check_counts(volume: np.ndarray, directory: Path) -> Rows:
    """Compare the counts of tiles with several overlaps and gains with the uncut volume's."""
    write_tiff(directory / "uncut.tif", volume, VOXEL_UM)
    ranca_jax.segment_files(directory / "uncut.tif", directory / "uncut")
    uncut = _open_image(directory / "uncut")
    rows = []
    cases = [*product((0.1, 0.15, 0.2), [(0.8, 1.2)]), (0.15, (0.5, 2))]
    for seed, (overlap, gain_range) in enumerate(cases):
        scan = directory / f"scan{seed}"
        positions = write_tiles(scan, volume, overlap, gain_range, seed)
        ranca_jax.segment_files(scan, directory / f"out{seed}", tiles=positions)
        tiled = _open_image(directory / f"out{seed}")
        rows.append(
            {
                "overlap": f"{overlap:.0%}",
                "gains": "{} to {}".format(*gain_range),
                "same shape": tiled.shape == uncut.shape,
                "count": tiled.count,
                "uncut": uncut.count,
                "difference": f"{tiled.count / uncut.count - 1:+.2%}",
                **count_close_pairs(tiled, uncut),
                "flags": tiled.summary["flags"],
            }
        )
    return rows


def check_drift(volume: np.ndarray, directory: Path) -> Rows:
    """Count tiles that were truly cut off their grid, so that the mosaic has a ragged outline."""
    rng = np.random.default_rng(0)
    (directory / "scan").mkdir()
    margin = _MAX_POSITION_ERROR
    plane_count, side_px, _ = np.subtract(volume.shape, 2 * margin)
    size_px = round(side_px / (3 - 2 * 0.2))
    given_origins = {}
    true_origins = []
    for y, x in product(np.linspace(0, side_px - size_px, 3).astype(int), repeat=2):
        given_origins[f"{y}_{x}.tif"] = np.array([0, y, x])
        true_origins.append(rng.integers(0, 2 * margin + 1, 3) + np.array([0, y, x]))
        tile = volume[make_box(true_origins[-1], (plane_count, size_px, size_px))]
        tile = (tile * rng.uniform(0.8, 1.2)).astype(np.uint16)
        write_tiff(directory / f"scan/{y}_{x}.tif", tile, VOXEL_UM)
    positions = _write_positions(directory / "scan", given_origins)
    ranca_jax.segment_files(directory / "scan", directory / "tiled", tiles=positions)
    ranca_jax.segment_files({"uncut": volume}, directory / "uncut", voxel_size=VOXEL_UM)
    grid = TileGrid(np.array(true_origins), np.tile((plane_count, size_px, size_px), (9, 1)))
    corners = np.array(list(product((-1, 1), repeat=3))) * _NUCLEUS_SHAPE
    rows = []
    for name, origin in (("tiled", grid.origins.min(0)), ("uncut", 0)):
        centroids = _read_centroids(_open_image(directory / name)) + origin
        owners = np.array([grid.find_owners((centroids + corner).T) for corner in corners])
        count = int((owners != NO_TILE).all(0).sum())
        rows.append({"input": name, "nuclei a diameter or more inside the outline": count})
    return rows


def _kill_after_first_block(arguments: list[object], output_directory: Path) -> int:
    """Start `ranca`, kill it once a block is stored, and return the number of stored blocks."""
    with subprocess.Popen([sys.executable, "-m", "ranca_jax", *map(str, arguments)]) as process:
        while process.poll() is None and not list(output_directory.glob("**/blocks/0.npz")):
            time.sleep(0.05)
        process.kill()
    return len(list(output_directory.glob("**/blocks/**/[0-9]*.npz")))


def check_resume(volume: np.ndarray, directory: Path) -> Rows:
    """Compare the nuclei of one block with those of four, on two workers and after a kill."""
    positions = write_tiles(directory / "scan", volume, 0.15, (0.8, 1.2), 1)
    arguments: list[object] = ["segment", directory / "scan", "--tiles", positions]
    block = ",".join(map(str, np.array(volume.shape) // (2, 1, 2)))
    ranca_jax.segment_files(directory / "scan", directory / "whole", tiles=positions)
    ranca_jax.segment_files(directory / "scan", directory / "blocks", tiles=positions, block=block)
    run_ranca(*arguments, "--block", block, "--workers", 2, "-o", directory / "workers")
    arguments += ["--block", block, "--workers", 1, "-o", directory / "resumed"]
    print("blocks stored at the kill:", _kill_after_first_block(arguments, directory / "resumed"))
    run_ranca(*arguments)

    return compare_runs(directory)


def compare_runs(directory: Path) -> Rows:
    """Compare the outlines and intensities of each run of `check_resume` with the first."""
    images = {
        name: _open_image(directory / name) for name in ("whole", "blocks", "workers", "resumed")
    }
    expected_ids = images["whole"].labels[:]
    expected_means = images["whole"].table["mean_intensity"].to_numpy()
    rows = []
    for name, image in images.items():
        ids = image.labels[:]
        id_map = np.zeros(image.count + 1, int)
        id_map[ids] = expected_ids
        means = image.table["mean_intensity"].to_numpy()
        rows.append(
            {
                "run": name,
                "count": image.count,
                "differing voxels": int((id_map[ids] != expected_ids).sum()),
                "largest change in intensity": float(
                    abs(means - expected_means[id_map[1:] - 1]).max()
                ),
            }
        )
    return rows


def _run_measured(*arguments: object, output_directory: Path) -> dict[str, Any]:
    def get_cpu_seconds() -> float:
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))

    start_seconds = get_cpu_seconds()
    result = run_ranca("segment", *arguments, "-o", output_directory)
    return {
        "count": _open_image(output_directory).count,
        "CPU seconds": round(get_cpu_seconds() - start_seconds, 1),
        "peak GB": round(result.peak_gb, 2),
        "written MB": round(sum(p.stat().st_size for p in output_directory.rglob("*")) / 1e6, 1),
    }


def _mirror_volume(volume: np.ndarray) -> np.ndarray:
    return np.pad(volume, [(0, 0), *[(0, _TIMED_SIDE_PX - volume.shape[1])] * 2], "symmetric")


def check_time(volume: np.ndarray, directory: Path) -> Rows:
    """Time the whole command on one file and on its tiles, after a run that fills the caches."""
    volume = _mirror_volume(volume)
    write_tiff(directory / "uncut.tif", volume, VOXEL_UM)
    write_tiff(directory / "warm-up.tif", volume[:16], VOXEL_UM)
    positions = write_tiles(directory / "scan", volume, 0.2, (0.8, 1.2), 0)
    run_ranca("segment", directory / "warm-up.tif", "-o", directory / "warm-up")
    runs: dict[str, list[object]] = {
        "one file": [directory / "uncut.tif"],
        "9 tiles": [directory / "scan", "--tiles", positions],
    }
    return [
        {"input": name, **_run_measured(*arguments, output_directory=directory / name)}
        for name, arguments in runs.items()
    ]


def check_memory(volume: np.ndarray, directory: Path) -> Rows:
    """Measure 9 and 90 large tiles. One has tissue, and the rest are links to a tile of noise."""
    noise = np.random.default_rng(0).normal(volume.min(), 10, _LARGE_TILE_SHAPE).astype(np.uint16)
    write_tiff(directory / "noise.tif", noise, VOXEL_UM)
    tissue = noise.copy()
    tissue[:, 128:-128, 128:-128] = _mirror_volume(volume)[: len(tissue)]
    write_tiff(directory / "tissue.tif", tissue, VOXEL_UM)
    rows = []
    for row_count, column_count in ((3, 3), (9, 10)):
        scan = directory / f"scan{row_count}"
        scan.mkdir()
        origins = {}
        for row, column in np.ndindex(row_count, column_count):
            target = directory / ("noise.tif" if row or column else "tissue.tif")
            (scan / f"{row}_{column}.tif").hardlink_to(target)
            origins[f"{row}_{column}.tif"] = np.array([0, row, column]) * _LARGE_TILE_STEP_PX
        arguments = [scan, "--tiles", _write_positions(scan, origins), "--fast", "--workers", 1]
        arguments += ["--diameter", 12, "--planes", 3]
        measures = _run_measured(*arguments, output_directory=directory / f"out{row_count}")
        rows.append(
            {
                "tiles": len(origins),
                "input GB": round(len(origins) * noise.nbytes / 1e9, 2),
                **measures,
            }
        )
    return rows


CHECKS = {
    "counts": check_counts,
    "drift": check_drift,
    "resume": check_resume,
    "time": check_time,
    "memory": check_memory,
}


def main(
    image_directory: Path,
    scratch_directory: Path,
    checks: Annotated[str, typer.Option()] = ",".join(CHECKS),
) -> None:
    volume = read_montage(image_directory, 1)
    for name in checks.split(","):
        (scratch_directory / name).mkdir(parents=True)
        print(format_table(CHECKS[name](volume, scratch_directory / name)), flush=True)


if __name__ == "__main__":
    typer.run(main)
