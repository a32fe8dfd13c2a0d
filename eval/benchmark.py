"""Compare speed and accuracy with StarDist and Cellpose, each in its own process and environment.

python -m eval.benchmark DATA/bbbc039/test --stardist VENV/bin/python
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any
from unittest.mock import patch

import jax
import typer

import ranca_jax
from eval.tables import format_table
from ranca_jax.io.label_files import read_image
from ranca_jax.io.read.formats import list_files

# The function that implements each stage, named in the module that calls it.
_STAGE_FUNCTIONS = {
    "calibration": "ranca_jax.blockwise.jobs.segment.calibrate_image",
    "first stage": "ranca_jax.inference.predictor.run_first_pass",
    "clump detection and later networks": "ranca_jax.inference.predictor.run_later_passes",
    "decoding": "ranca_jax.pipeline.decode_instances",
    "measurement": "ranca_jax.blockwise.jobs.segment.measure_owned_nuclei",
}
_METRICS = ("dice", "f1", "map", "touching_recall", "count_error")
InterpreterOption = Annotated[
    str | None, typer.Option(help="The Python interpreter of an environment with this tool.")
]


def run_tool(python: str, tool: str, directory: Path, weights: str | None) -> dict[str, Any]:
    """Time `tool` on the images in `directory` under `python`, and score it if there are labels."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            python,
            str(Path(__file__).with_name("time_tool.py")),
            tool,
            str(directory / "images"),
            output_directory,
            f"--launched={time.time()}",
        ]
        command += [f"--weights={weights}"] if weights else []
        command += ["--passes=1"] if tool == "cellpose" else []
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if process.returncode:
            sys.exit(f"{tool} exited with status {process.returncode}:\n{process.stderr[-2000:]}")
        timings = json.loads(process.stdout.splitlines()[-1])
        can_score = (directory / "labels").is_dir() and any(Path(output_directory).iterdir())
        scores = ranca_jax.evaluate(directory / "labels", output_directory) if can_score else {}
    return {
        "tool": tool,
        "warm Mpx/s": f"{timings['mpx_per_s']:.2f}",
        "cold start s": f"{timings['cold_s']:.1f}",
        "peak MB": round(timings["peak_mb"]),
    } | {metric: scores[metric] for metric in _METRICS if scores}


def profile_stages(directory: Path, weights: str | None) -> dict[str, str]:
    """Return each stage's percentage of the warm time, excluding the stages that it calls."""
    model = ranca_jax.load_model(weights)
    images = [read_image(path)[0] for path in list_files(directory / "images")]
    microseconds = Counter[str]()

    def wrap_with_timer(stage: str, function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            previous_total = microseconds.total()
            result = function(*args, **kwargs)
            # Wait for asynchronous work, which would otherwise be attributed to a later stage.
            jax.block_until_ready(jax.live_arrays())
            nested_microseconds = microseconds.total() - previous_total
            microseconds[stage] += round(1e6 * (time.perf_counter() - start)) - nested_microseconds
            return result

        return wrapper

    def segment_images() -> None:
        for image in images:
            ranca_jax.segment(image, model)

    segment_images()
    with ExitStack() as patches:
        for stage, target in _STAGE_FUNCTIONS.items():
            patches.enter_context(patch(target, wrap_with_timer(stage, resolve_name(target))))
        wrap_with_timer("other", segment_images)()
    return {stage: f"{value / microseconds.total():.0%}" for stage, value in microseconds.items()}


def main(
    directories: Annotated[
        list[Path], typer.Argument(help="Each contains images/, and optionally labels/.")
    ],
    model: str | None = None,
    stardist: InterpreterOption = None,
    stardist_weights: str | None = None,
    cellpose: InterpreterOption = None,
    cellpose_weights: str | None = None,
    stages: bool = True,
) -> None:
    tools = [(sys.executable, "ranca", model), (sys.executable, "ranca-fast", model)]
    tools += [(stardist, "stardist", stardist_weights)] if stardist else []
    tools += [(cellpose, "cellpose", cellpose_weights)] if cellpose else []
    for directory in directories:
        print(f"## {directory}\n")
        rows = [run_tool(python, tool, directory, weights) for python, tool, weights in tools]
        print(format_table(rows))
    # Profile last, because a child process inherits this process's peak memory.
    if stages:
        rows = [{"directory": str(path)} | profile_stages(path, model) for path in directories]
        print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
