"""Time one tool on a directory of 2D images, in this interpreter, and print the result as JSON.

`eval.benchmark` runs this file with each tool's own interpreter, so it imports each tool lazily.
"""

import argparse
import contextlib
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Segmenter = Callable[[Any], Any]


def load_ranca(weights: str | None, fast: bool = False) -> Segmenter:
    import ranca_jax
    from ranca_jax.process_setup import configure_process

    configure_process()
    model = ranca_jax.load_model(weights)
    return lambda image: ranca_jax.segment(image, model, fast=fast).labels


def load_stardist(weights: str | None) -> Segmenter:
    from csbdeep.utils import normalize
    from stardist.models import StarDist2D

    if weights:
        model = StarDist2D(None, Path(weights).name, str(Path(weights).parent))
    else:
        model = StarDist2D.from_pretrained("2D_versatile_fluo")
    return lambda image: model.predict_instances(normalize(image, 1, 99.8))[0]


def load_cellpose(weights: str | None) -> Segmenter:
    """Load Cellpose 3. If `weights` is "none", run only an untrained network, as a lower bound."""
    from cellpose import models

    if weights == "none":
        untrained = models.CellposeModel(pretrained_model=False, diam_mean=17.0, mkldnn=False)
        return lambda image: untrained.eval(image, channels=[0, 0], compute_masks=False)[0]
    model = models.CellposeModel(model_type=weights or "nuclei")
    return lambda image: model.eval(image, channels=[0, 0])[0]


LOADERS: dict[str, Callable[[str | None], Segmenter]] = {
    "ranca": load_ranca,
    "ranca-fast": lambda weights: load_ranca(weights, fast=True),
    "stardist": load_stardist,
    "cellpose": load_cellpose,
}


def time_tool(arguments: argparse.Namespace) -> dict[str, float]:
    """Write the tool's labels; return its warm throughput, cold start time and peak memory."""
    import imageio.v3 as iio

    paths = sorted(arguments.image_directory.iterdir())
    images = [iio.imread(path) for path in paths]
    segment_image = LOADERS[arguments.tool](arguments.weights)
    segment_image(images[0])
    cold_start_s = time.time() - arguments.launched
    label_images = [segment_image(image) for image in images]  # also compiles every shape
    megapixels = sum(image.size for image in images) / 1e6
    throughputs = []
    for _ in range(arguments.passes):
        start = time.perf_counter()
        for image in images:
            segment_image(image)
        throughputs.append(megapixels / (time.perf_counter() - start))
    for path, image, labels in zip(paths, images, label_images, strict=True):
        if labels.shape == image.shape:
            iio.imwrite(arguments.output_directory / f"{path.stem}.tif", labels.astype("int32"))
    rss_units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / rss_units_per_mb
    return {"mpx_per_s": statistics.median(throughputs), "cold_s": cold_start_s, "peak_mb": peak_mb}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=LOADERS)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--weights")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--launched", type=float, default=time.time())
    with contextlib.redirect_stdout(sys.stderr):
        timings = time_tool(parser.parse_args())
    print(json.dumps(timings))
