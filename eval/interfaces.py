"""Measure each feature's time and memory on the command line, at two sizes a factor of 10 apart.

python -m eval.interfaces SCRATCH_DIR
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
import typer

import ranca_jax
from eval.commands import run_ranca
from eval.tables import format_table
from ranca_jax.simulate import CULTURE, simulate

_TISSUE = replace(CULTURE, diameter_px=28, fill=0.2, texture=0.15, blur_px=1.2)
_FIELD_SIZE_PX = 578  # 120 fields are 40 Mpx


class _Case(NamedTuple):
    name: str
    arguments: list[Any]  # of the `ranca` command
    api_seconds: float | None = None  # of the warm Python API, on the same images


def _write_images(directory: Path, images: list[np.ndarray], axes: str = "YX") -> Path:
    directory.mkdir()
    for index, image in enumerate(images):
        tifffile.imwrite(directory / f"{index}.tif", image, imagej=True, metadata={"axes": axes})
    return directory


def _link_label_images(result_directory: Path) -> Path:
    """Return a new directory with hard links to only the label images in `result_directory`."""
    directory = result_directory / "labels"
    directory.mkdir()
    for path in result_directory.glob("*_labels.tif"):
        (directory / path.name).hardlink_to(path)
    return directory


def _time_api(images: list[np.ndarray]) -> float:
    """Return the seconds that `segment` takes on `images`, after a warm-up."""
    for image in images[:8]:
        ranca_jax.segment(image[..., :2500, :2500])
    start = time.perf_counter()
    for image in images:
        ranca_jax.segment(image)
    return time.perf_counter() - start


def _iter_cases(directory: Path) -> Iterator[_Case]:
    """Yield the cases lazily, because later ones read the output of earlier ones."""
    fields = [simulate((_FIELD_SIZE_PX,) * 2, _TISSUE, 9000 + seed)[0] for seed in range(12)]

    def create_slide(size_px: int) -> np.ndarray:
        return np.pad(fields[0], (0, size_px - _FIELD_SIZE_PX), mode="symmetric")

    batches = {
        "one 512 x 512 image": [fields[0][:512, :512]],
        "120 images, 40 Mpx": fields * 10,
        "one image, 40 Mpx": [create_slide(6330)],
        "one image, 100 Mpx": [create_slide(10_000)],
        "100 images of 256 x 256": [fields[i % 12][i : i + 256, :256] for i in range(100)],
        "1,000 images of 256 x 256": [fields[i % 12][i // 4 :][:256, :256] for i in range(1000)],
        "40 images of 40 sizes": [fields[0][: 180 + 9 * i, : 570 - 7 * i] for i in range(40)],
    }
    for index, (name, images) in enumerate(batches.items()):
        input_directory = _write_images(directory / f"in{index}", images)
        arguments = ["segment", input_directory, "-o", directory / f"out{index}"]
        yield _Case(name, arguments, _time_api(images))
    for name, result_name in (("evaluate, 100 images", "out4"), ("evaluate, 1,000 images", "out5")):
        label_directory = _link_label_images(directory / result_name)
        yield _Case(name, ["evaluate", label_directory, label_directory])

    atlas_path = directory / "atlas.tif"
    tifffile.imwrite(atlas_path, np.arange(400, dtype="u2").reshape(20, 20))
    regions_option = f"--regions={atlas_path}"
    marker_options = ["--marker=1", regions_option]
    outline_options = ["--outlines=imagej", "--outlines=qupath"]
    for size_px in (2000, 6330):
        slide = np.stack([create_slide(size_px)] * 2)
        inputs = [_write_images(directory / f"slide{size_px}", [slide], "CYX"), "--channel=0"]
        segment_command = ["segment", *inputs, "-o"]
        plain_directory = directory / f"plain{size_px}"
        marker_directory = directory / f"marker{size_px}"
        commands = {
            "plain": [*segment_command, plain_directory],
            "a marker and regions": [*segment_command, marker_directory, *marker_options],
            "both outlines": [*segment_command, directory / f"outlines{size_px}", *outline_options],
            "measure, the same": ["measure", plain_directory, *marker_options],
            "measure, a new threshold": [
                "measure",
                marker_directory,
                "--marker=1=50",
                regions_option,
            ],
            "verify": ["verify", marker_directory, "-o", directory / f"verify{size_px}"],
            "suggest": ["suggest", *inputs, "-o", directory / f"suggest{size_px}"],
        }
        for name, arguments in commands.items():
            yield _Case(f"{name}, {size_px**2 / 1e6:.0f} Mpx", arguments)


def main(scratch_directory: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory(dir=scratch_directory) as temporary_directory:
        directory = Path(temporary_directory)
        run_ranca("demo", "-o", directory / "demo")
        for index, (name, arguments, api_seconds) in enumerate(_iter_cases(directory)):
            if index == 0:  # fill the compilation cache for 2D images
                run_ranca(*arguments[:-1], directory / "warm-up")
            result = run_ranca(*arguments)
            row = {
                "job": name,
                "command s": f"{result.seconds:.1f}",
                "peak GB": f"{result.peak_gb:.2f}",
            }
            rows.append(row | ({"warm API s": f"{api_seconds:.2f}"} if api_seconds else {}))
        report_mb = (directory / "out5/report.html").stat().st_size / 1e6
    print(format_table(rows), f"The report of 1,000 images has {report_mb:.1f} MB.", sep="\n")


if __name__ == "__main__":
    typer.run(main)
