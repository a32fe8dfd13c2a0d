"""Write 0.1.0.tar.gz. Run it with commit ef5834b installed: `python make_0_1_0.py ARCHIVE`.

All images are simulated.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import tifffile

import ranca_jax
from ranca_jax.simulate import CULTURE, simulate

CONFIG = """
model:
  backbone: {kind: unet, widths: [8, 12, 16], depths: [0, 1, 1], neighbours: 1}
  sizing: {network: {widths: [8, 8, 8], depths: [0, 1, 1], neighbours: 0}, diameter_px: 18}
data: [{simulated: planes, count: 40}]
schedules:
  sizer: {steps: 2}
  first_stage: {steps: 500, patch_px: 64, learning_rate: 0.008}
  later_stages: {steps: 10, batch: 4, patch_px: 64, learning_rate: 0.0003}
  isolated: {steps: 10, batch: 4, patch_px: 64, learning_rate: 0.0003}
  clumps: {steps: 10, batch: 4, patch_px: 64, learning_rate: 0.0003}
pool_mpx: 1
"""


def interrupt_at(task_name, step):
    def progress(task, done, total):
        if (task, done) == (task_name, step):
            raise KeyboardInterrupt

    return progress


def write_contents():
    Path("images").mkdir()
    image, labels = simulate((128, 128), CULTURE, 1)
    channels = np.stack([image, 100 + 500 * (labels % 2).astype("u2")])
    tifffile.imwrite("images/field.tif", channels, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite("volume.tif", simulate((8, 64, 64), seed=2)[0], metadata={"axes": "ZYX"})
    tifffile.imwrite("atlas.tif", np.array([[1, 2]], "u1"))
    Path("config.yaml").write_text(CONFIG)
    model = ranca_jax.train("config.yaml", "run")
    np.save("run_labels.npy", ranca_jax.segment(image, model).labels)
    shutil.rmtree("run/checkpoints")
    with suppress(KeyboardInterrupt):
        ranca_jax.train("config.yaml", "half_run", interrupt_at("stage1", 2))
    options = {"channel": 0, "markers": ["1"], "regions": "atlas.tif", "outlines": ["qupath"]}
    rows = ranca_jax.segment_files("images", "results", **options)
    rows += ranca_jax.segment_files("volume.tif", "results", block=(8, 64, 32))
    Path("rows.json").write_text(json.dumps(rows))
    with suppress(KeyboardInterrupt):
        ranca_jax.segment_files(
            "volume.tif", "half", block=(8, 64, 32), progress=interrupt_at("blocks", 1)
        )


def filter_member(member):
    member.uname = ""
    member.gname = ""
    return None if member.name.endswith("commit_success.txt") else member  # holds an absolute path


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        tarfile.open(archive_path, "w:gz") as archive,
    ):
        write_contents()
        archive.add(".", filter=filter_member)
