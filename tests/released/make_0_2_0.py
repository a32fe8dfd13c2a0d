"""Write 0.2.0.tar.gz. Run it with commit 4f739b2 installed: `python make_0_2_0.py ARCHIVE`.

All images are simulated. Every result comes from the archive's own model, so that no test depends
on the shipped weights.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import tifffile
from ranca_jax.results.folder import ResultFolder
from scipy.ndimage import center_of_mass

import ranca_jax
from ranca_jax.simulate import CULTURE, simulate

# Has every kind of network, and is trained only until it finds nuclei.
MODEL_CONFIG = """
model:
  backbone: {kind: unet, widths: [8, 12, 16], depths: [0, 1, 1], neighbours: 1}
  sizing: {network: {widths: [8, 8, 8], depths: [0, 1, 1], neighbours: 0}, diameter_px: 18}
data: [{folder: labelled}]
schedules:
  sizer: {steps: 2}
  first_stage: {steps: 150, patch_px: 64, learning_rate: 0.01}
  later_stages: {steps: 2, batch: 4, patch_px: 64, learning_rate: 0.0003}
  isolated: {steps: 2, batch: 4, patch_px: 64, learning_rate: 0.0003}
  clumps: {steps: 2, batch: 4, patch_px: 64, learning_rate: 0.0003}
augment: none
pool_mpx: 0.5
"""
# Has one phase, so that the tests resume it quickly.
RUN_CONFIG = """
model:
  backbone: {kind: unet, widths: [8, 8], depths: [0, 1], neighbours: 0}
  stages: 1
  clump_stages: 0
  sizing: null
data: [{folder: labelled}]
schedules:
  first_stage: {steps: 4, batch: 2, patch_px: 32}
checkpoint_steps: 2
augment: none
pool_mpx: 0.1
"""
PLATE_OPTIONS = {"channel": 0, "markers": ["1"], "regions": "atlas.tif", "samples": "samples.csv"}
BLOCK_SHAPE = (8, 64, 32)
WELLS = ("A01", "A02", "B01", "B02")
PLACEHOLDER_ROOT = "/original"  # replaces the working directory in stored absolute paths


def interrupt_at(task_name, step):
    def progress(task, done, total):
        if (task, done) == (task_name, step):
            raise KeyboardInterrupt

    return progress


def write_inputs():
    """Write the images, labels, sample sheet and configs. Return each well's true labels."""
    for name in ("plate", "labelled/images", "labelled/labels"):
        Path(name).mkdir(parents=True)
    labels_by_well = {}
    for seed, well in enumerate(WELLS):
        image, labels = simulate((128, 128), CULTURE, seed)
        channels = np.stack([image, 100 + 500 * (labels % 2).astype("u2")])
        tifffile.imwrite(f"plate/{well}.tif", channels, imagej=True, metadata={"axes": "CYX"})
        labels_by_well[well] = labels
        if seed < 2:
            tifffile.imwrite(f"labelled/images/{well}.tif", image)
            tifffile.imwrite(f"labelled/labels/{well}.tif", labels)
    tifffile.imwrite("volume.tif", simulate((8, 64, 64), seed=2)[0], metadata={"axes": "ZYX"})
    tifffile.imwrite("atlas.tif", np.array([[1, 2]], "u1"))
    Path("samples.csv").write_text("well,condition\nA01,vehicle\nA02,vehicle\nB01,drug\nB02,drug\n")
    Path("model.yaml").write_text(MODEL_CONFIG)
    Path("run.yaml").write_text(RUN_CONFIG)
    return labels_by_well


def write_points(box_rows, labels_by_well):
    """Write the points.csv of `verify`, with the true centres in each box."""
    lines = ["box,z,y,x"]
    for row in box_rows:
        labels = labels_by_well[row["name"]]
        centres = center_of_mass(labels > 0, labels, np.unique(labels)[1:])
        lines += [
            f"{row['box']},0,{y:.2f},{x:.2f}"
            for y, x in centres
            if row["y0"] <= y + 0.5 < row["y1"] and row["x0"] <= x + 0.5 < row["x1"]
        ] or [f"{row['box']},,,"]
    Path("verified/points.csv").write_text("\n".join(lines))


def replace_absolute_paths(result_path):
    """Make a result directory look as if it had been written under PLACEHOLDER_ROOT."""
    for path in Path(result_path, ".ranca").glob("*.record.json"):
        path.write_text(path.read_text().replace(str(Path.cwd()), PLACEHOLDER_ROOT))
    ResultFolder(result_path).summarise([], overwrite=False)


def write_contents():
    labels_by_well = write_inputs()
    with tempfile.TemporaryDirectory() as run_directory:
        ranca_jax.save_model(ranca_jax.train("model.yaml", run_directory), "model")
    ranca_jax.train("run.yaml", "run")
    with suppress(KeyboardInterrupt):
        ranca_jax.train("run.yaml", "half_run", interrupt_at("stage1", 2))
    rows = ranca_jax.segment_files("plate", "results", "model", **PLATE_OPTIONS)
    write_points(ranca_jax.verify("results", "verified", 30), labels_by_well)
    rows += ranca_jax.segment_files("volume.tif", "results", "model", block=BLOCK_SHAPE)
    with suppress(KeyboardInterrupt):
        ranca_jax.segment_files(
            "volume.tif", "half", "model", block=BLOCK_SHAPE, progress=interrupt_at("blocks", 1)
        )
    expected = {
        "counts": {row["name"]: row["count"] for row in rows},
        "model_hash": ranca_jax.load_model("model").hash,
        "estimate": ranca_jax.estimate("verified"),
    }
    Path("expected.json").write_text(json.dumps(expected))
    replace_absolute_paths("results")
    replace_absolute_paths("half")


def filter_member(member):
    # The first holds an absolute path. The two pages are large, and are written again on any run.
    if member.name.endswith(("commit_success.txt", "report.html", "estimate.html")):
        return None
    assert not member.isfile() or bytes(Path.cwd()) not in Path(member.name).read_bytes(), member
    member.uname = ""
    member.gname = ""
    return member


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_contents()
        with tarfile.open(archive_path, "w:gz") as archive:
            archive.add(".", filter=filter_member)
