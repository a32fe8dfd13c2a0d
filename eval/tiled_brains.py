"""Run the example of docs/tiles.md on six made-up brains, and regenerate its screenshots.

    python -m eval.tiled_brains ATLAS_DIR SCRATCH_DIR

ATLAS_DIR contains the Allen atlas as annotation.tif and structures.json. Each brain has the atlas's
shape at a far smaller size, and is saved as a SmartSPIM saves it. Run it in a checkout, with
Chromium on the PATH.
"""

import contextlib
import json
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
import typer
from scipy.ndimage import gaussian_filter

from eval.walkthrough import run_manual_commands, take_screenshots
from ranca_jax.inference.resample import resize_labels
from ranca_jax.io.atlas import read_atlas
from ranca_jax.measurement.metrics import compute_label_centroids
from ranca_jax.measurement.regions import Atlas
from ranca_jax.simulate import CORTEX, acquire_image, render_nuclei, simulate

_TISSUE = replace(CORTEX, diameter_px=9, planes=2.5, fill=0.2, blur_px=1.1, haze=0.3)
_BRAIN_SHAPE = (54, 320, 276)  # from the top, with the nose up
_VOXEL_UM = (3.6, 1.0, 1.0)
_TILE_SHAPE_YX = (124, 152)
_TILE_STARTS_YX = ((0, 98, 196), (0, 124))
_MAX_STAGE_ERROR_PX = 4
_CHANNELS = ("Ex_488_Ch0", "Ex_561_Ch1", "Ex_639_Ch2")  # autofluorescence, nuclei and c-Fos
_AFFECTED_REGION_ID = 1089  # the hippocampal formation
_POSITIVE_FRACTION = 0.15
_AFFECTED_POSITIVE_FRACTION = 0.7  # in the mutants
_SCREENSHOTS = {
    "tiles-report": ("results/report.html", ".mosaic h2", 576),
    "tiles-comparison": ("comparison/comparison.html", "h1", 528),
    "tiles-atlas": ("comparison/comparison.html", "img[alt^=atlas]", 495),
}


def _simulate_channels(
    rng: np.random.Generator, region_ids: np.ndarray, is_affected: np.ndarray
) -> list[np.ndarray]:
    """Return the channels of one brain, in which `is_affected` has more c-Fos-positive nuclei."""
    centres = compute_label_centroids(simulate(_BRAIN_SHAPE, _TISSUE, rng)[1])
    centres = centres[region_ids[tuple(centres.round().astype(int).T)] > 0]
    radii = np.full(len(centres), _TISSUE.diameter_px / 2)
    stain, labels = render_nuclei(rng, _BRAIN_SHAPE, _TISSUE, centres, radii)
    fractions = np.where(
        is_affected[tuple(centres.round().astype(int).T)],
        _AFFECTED_POSITIVE_FRACTION,
        _POSITIVE_FRACTION,
    )
    is_positive = rng.random(len(centres)) < fractions * rng.lognormal(0, 0.05)
    print(f"{len(centres)} nuclei, of which {is_positive.sum()} are positive")
    marker = np.r_[0, is_positive * rng.lognormal(6.4, 0.2, len(centres))][labels]
    glow = gaussian_filter(60.0 * (region_ids > 0), 1)
    stains = (4 * glow, stain + glow, marker + glow)
    return [acquire_image(rng, channel.astype(np.float32), _TISSUE) for channel in stains]


def _write_tiles(rng: np.random.Generator, directory: Path, channels: list[np.ndarray]) -> None:
    directory.mkdir(parents=True)
    settings = {"session_config": {"µm/pix": _VOXEL_UM[2], "Z step (µm)": _VOXEL_UM[0]}}
    (directory / "metadata.json").write_text(json.dumps(settings))
    for starts in product(*_TILE_STARTS_YX):
        errors = rng.integers(-_MAX_STAGE_ERROR_PX, _MAX_STAGE_ERROR_PX + 1, 2)
        y, x = np.rint(400_000 + 10 * (errors + starts) * _VOXEL_UM[1:]).astype(int)
        box = [
            slice(start, start + size) for start, size in zip(starts, _TILE_SHAPE_YX, strict=True)
        ]
        gain = rng.uniform(0.85, 1.15)
        for name, volume in zip(_CHANNELS, channels, strict=True):
            tile_directory = directory / name / str(x) / f"{x}_{y}"
            tile_directory.mkdir(parents=True)
            for z, plane in enumerate((gain * volume[:, *box]).astype(np.uint16)):
                tifffile.imwrite(tile_directory / f"{round(10 * z * _VOXEL_UM[0]):06}.tiff", plane)


def _write_study(atlas: Atlas) -> None:
    labels = atlas.labels.transpose(2, 1, 0)
    region_ids = resize_labels(labels, _BRAIN_SHAPE, tuple(np.divide(_BRAIN_SHAPE, labels.shape)))
    affected_ids = [
        region_id
        for region_id in np.unique(region_ids).tolist()
        if _AFFECTED_REGION_ID in atlas.iterate_lineage(region_id)
    ]
    rng = np.random.default_rng(0)
    lines = ["image,animal,genotype,atlas"]
    Path("atlases").mkdir()
    for animal in range(1, 7):
        name = f"mouse{animal}"
        is_mutant = animal > 3
        is_affected = np.isin(region_ids, affected_ids) & is_mutant
        _write_tiles(rng, Path("brains", name), _simulate_channels(rng, region_ids, is_affected))
        tifffile.imwrite(f"atlases/{name}.tif", region_ids, metadata={"axes": "ZYX"})
        lines.append(f"{name},m{animal},{'KO' if is_mutant else 'WT'},atlases/{name}.tif")
    Path("animals.csv").write_text("\n".join(lines))


def main(atlas_directory: Path, scratch_directory: Path) -> None:
    names_path = atlas_directory / "structures.json"
    atlas = read_atlas(atlas_directory / "annotation.tif", names_path, None)
    scratch_directory.mkdir(parents=True)
    shutil.copyfile(names_path, scratch_directory / names_path.name)
    with contextlib.chdir(scratch_directory):
        _write_study(atlas)
        run_manual_commands("tiles.md")
        take_screenshots(_SCREENSHOTS)


if __name__ == "__main__":
    typer.run(main)
