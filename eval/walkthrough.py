"""Run the manual's examples on simulated images, and regenerate its screenshots.

    python -m eval.walkthrough SCRATCH_DIR

Run it in a checkout, with Chromium on the PATH.
"""

import contextlib
import io
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
import tifffile
import typer
from PIL import Image
from playwright.sync_api import sync_playwright

from eval.commands import run_ranca
from eval.plates import add_marker_channel
from ranca_jax.analysis.verification import VerificationDirectory
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.measurement.boxes import are_points_in_box
from ranca_jax.measurement.metrics import compute_label_centroids
from ranca_jax.simulate import CORTEX, CROWDED, CULTURE, acquire_image, render_nuclei, simulate

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
_POSITIVE_FRACTIONS = {"no primary": 0, "vehicle": 0.45, "drug": 0.2}  # by condition
_BRAIN_SHAPE = (40, 200, 280)
_BRAIN_VOXEL_UM = (2.5, 0.75, 0.75)
_REGION_NAMES = ("cortex", "striatum", "thalamus", "hippocampus", "midbrain")
# Mutant animals lose this fraction of the nuclei in this region.
_LOSS_FRACTION = 0.5
_AFFECTED_REGION_ID = 4
# For each screenshot: the page, the CSS selector of the element at its top, and its height in px.
_SCREENSHOTS = {
    "plate-report": ("plate-results/report.html", "h1", 620),
    "plate-comparison": ("plate-comparison/comparison.html", "h1", 800),
    "brain-report": ("brain-results/report.html", "#atlas-fit", 520),
    "brain-comparison": ("brain-comparison/comparison.html", "img[alt^=atlas]", 460),
    "slide-report": ("slide-results/report.html", ".row:has(.tag)", 680),
    "verify": ("check/verify.html", "main", 700),
    "estimate": ("check/estimate.html", "h1", 800),
}


def _write_plate(rng: np.random.Generator) -> None:
    """Write a plate with a marker channel, three conditions and two sites per well."""
    Path("plate").mkdir()
    lines = ["well,condition"]
    for row in "BCDE":
        for column, (condition, median_fraction) in enumerate(_POSITIVE_FRACTIONS.items(), 2):
            well = f"{row}{column:02}"
            lines.append(f"{well},{condition}")
            positive_fraction = median_fraction * rng.lognormal(0, 0.12)
            for site in (1, 2):
                image, labels = simulate((400, 400), CULTURE, rng)
                channels, _ = add_marker_channel(rng, image, labels, positive_fraction, 40, 0.03)
                for channel, plane in enumerate(channels, 1):
                    tifffile.imwrite(f"plate/assay_{well}_s{site}_w{channel}.tif", plane)
    Path("plate.csv").write_text("\n".join(lines))


def _create_synthetic_atlas() -> np.ndarray:
    coordinates = (np.linspace(-1, 1, length) for length in _BRAIN_SHAPE)
    z, y, x = np.meshgrid(*coordinates, indexing="ij", sparse=True)
    radius = np.sqrt(0.3 * z**2 + (y * (1.1 + 0.25 * x)) ** 2 + x**2)
    inner_ids = np.select([x < -0.25, x > 0.4, y < 0.3 * z], [2, 5, 4], 3)
    return (np.where((radius > 0.75) & (y < 0.3), 1, inner_ids) * (radius < 1.05)).astype(np.uint8)


def _write_brains(rng: np.random.Generator) -> None:
    """Write five wild-type and five mutant volumes, with their atlases and a sample sheet."""
    atlas = _create_synthetic_atlas()
    lines = ["image,animal,genotype,atlas"]
    for directory in ("brains", "atlases"):
        Path(directory).mkdir()
    for animal in range(1, 11):
        filename = f"mouse{animal}.tif"
        is_mutant = animal > 5
        centres = compute_label_centroids(simulate(_BRAIN_SHAPE, CORTEX, rng)[1])
        region_ids = atlas[tuple(centres.round().astype(int).T)]
        loss_fractions = is_mutant * _LOSS_FRACTION * (region_ids == _AFFECTED_REGION_ID)
        centres = centres[rng.random(len(centres)) < (region_ids > 0) * (1 - loss_fractions)]
        radii = np.full(len(centres), CORTEX.diameter_px / 2)
        stain, _ = render_nuclei(rng, _BRAIN_SHAPE, CORTEX, centres, radii)
        write_tiff(Path("brains", filename), acquire_image(rng, stain, CORTEX), _BRAIN_VOXEL_UM)
        write_tiff(Path("atlases", filename), atlas, None)
        lines.append(f"{filename},m{animal},{'KO' if is_mutant else 'WT'},atlases/{filename}")
    Path("animals.csv").write_text("\n".join(lines))
    rows = [f"{region_id},{name},100" for region_id, name in enumerate(_REGION_NAMES, 1)]
    Path("structures.csv").write_text("\n".join(["id,name,parent", "100,brain,", *rows]))


def _write_slide(rng: np.random.Generator) -> None:
    """Write a slide with two outlined regions, of which the tumour has more positive nuclei."""
    image, labels = simulate((1100, 1600), replace(CULTURE, fill=0.3, patchiness=0.6), rng)
    regions = {
        "tumour": shapely.MultiPoint([(450, 400), (700, 620), (420, 700)]).buffer(240),
        "stroma": shapely.Polygon([(1050, 150), (1500, 250), (1450, 950), (1100, 850)]),
    }
    tumour_channels, _ = add_marker_channel(rng, image, labels, 0.6, 40)
    stroma_channels, _ = add_marker_channel(rng, image, labels, 0.1, 40)
    is_tumour = shapely.contains_xy(regions["tumour"], *compute_label_centroids(labels).T[::-1])
    metadata = {
        "axes": "CYX",
        "Channel": {"Name": ["DAPI", "Ki67"]},
        "PhysicalSizeX": 0.5,
        "PhysicalSizeY": 0.5,
    }
    channels = np.where(np.r_[False, is_tumour][labels], tumour_channels, stroma_channels)
    tifffile.imwrite("slide.ome.tif", channels, metadata=metadata)
    features = [
        {"geometry": polygon.__geo_interface__, "properties": {"name": name}}
        for name, polygon in regions.items()
    ]
    Path("drawn.geojson").write_text(json.dumps(features))


def _run_verification(rng: np.random.Generator) -> None:
    """Run `verify` and `estimate`, with ground-truth centroids in place of a user's points."""
    image, true_labels = simulate(_BRAIN_SHAPE, CROWDED, rng)
    write_tiff(Path("tissue.tif"), image, _BRAIN_VOXEL_UM)
    run_ranca("segment", "tissue.tif", "-o", "tissue-results")
    run_ranca("verify", "tissue-results", "-o", "check")
    centres = compute_label_centroids(true_labels).T
    lines = ["box,z,y,x"]
    for box_id, sampled_box in VerificationDirectory(Path("check")).design.boxes.items():
        points = centres[:, are_points_in_box(centres, sampled_box.box)].T.tolist()
        lines += [",".join(map(str, [box_id, *point])) for point in points or [["", "", ""]]]
    Path("check/points.csv").write_text("\n".join(lines))
    print(f"true count: {true_labels.max()}", run_ranca("estimate", "check").stdout, sep="\n")


def run_manual_commands(page_name: str) -> None:
    """Run each `ranca` command on a page of the manual, and print its output."""
    manual_text = (DOCS_DIRECTORY / page_name).read_text()
    for arguments in re.findall(r"^ranca (.*)", manual_text, re.MULTILINE):
        print(f"ranca {arguments}", run_ranca(*shlex.split(arguments)).stdout, sep="\n")


def take_screenshots(screenshots: dict[str, tuple[str, str, int]]) -> None:
    """Save pictures for the manual. `screenshots` has the form of `_SCREENSHOTS`."""
    output_directory = DOCS_DIRECTORY / "pictures"
    output_directory.mkdir(exist_ok=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1212, "height": 700})
        for name, (html_path, selector, height) in screenshots.items():
            page.goto(Path(html_path).resolve().as_uri())
            element = page.locator(selector).first
            top = element.evaluate("element => element.getBoundingClientRect().top + scrollY")
            clip = {"x": 0, "y": max(top - 10, 0), "width": 1212, "height": height}
            png = page.screenshot(clip=clip, full_page=True)  # type: ignore[arg-type]
            screenshot = Image.open(io.BytesIO(png)).convert("RGB").quantize(256)
            screenshot.save(output_directory / f"{name}.png", optimize=True)


def main(scratch_directory: Path) -> None:
    scratch_directory.mkdir(parents=True)
    with contextlib.chdir(scratch_directory):
        for prepare_example in (_write_plate, _write_brains, _write_slide, _run_verification):
            prepare_example(np.random.default_rng(0))
        run_manual_commands("comparing.md")
        take_screenshots(_SCREENSHOTS)


if __name__ == "__main__":
    typer.run(main)
