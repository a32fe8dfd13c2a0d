"""The subcommands `ranca train`, `finetune`, `suggest` and `evaluate`.

Their docstrings are help texts.
"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ranca_jax
from ranca_jax.cli import parameters
from ranca_jax.cli.console import prepare_network_job

_PRINTED_METRICS = (
    "f1",
    "centre_f1",
    "precision",
    "recall",
    "touching_recall",
    "count_error",
    "dice",
)


def evaluate(
    true_directory: Annotated[
        Path, Argument(help="The directory of correct label images, or of marked nucleus centres.")
    ],
    predicted_directory: Annotated[Path, Argument(help="The directory of label images to score.")],
) -> None:
    """Score a segmentation against labels that are known to be right.

    The scores are printed as JSON.
    """
    print(json.dumps(ranca_jax.evaluate(true_directory, predicted_directory)))


def train(
    config: Annotated[
        Path,
        Option(
            help="Read the training settings from this YAML file. The files quick.yaml, "
            "default.yaml and paper.yaml come with ranca."
        ),
    ],
    output_directory: Annotated[
        Path | None,
        Option(
            "-o", "--out", help="Write the model to this directory. The default is runs/<config>."
        ),
    ] = None,
) -> None:
    """Train a new model.

    If training is interrupted, run the same command again to resume it.
    """
    output_directory = output_directory or Path("runs") / config.stem
    with prepare_network_job(is_training=True) as progress:
        ranca_jax.train(config, output_directory, progress)
    print(f"model: {output_directory}")


def finetune(
    data: Annotated[
        Path,
        Argument(
            help="A result directory whose label images you have corrected, one image with its "
            "labels beside it, a directory that contains images/ and labels/, or a directory of "
            "`ranca verify` whose boxes you have checked."
        ),
    ],
    output_directory: parameters.OutputDirectory,
    minutes: Annotated[float, Option(help="Spend about this many minutes.")] = 10,
    model: parameters.ModelDirectory = None,
    channel: parameters.Channel = None,
    axes: parameters.Axes = None,
    samples: Annotated[
        Path | None,
        Option(
            help="Read each image's animal or well from this sample sheet, so that the model is "
            "tested on specimens that it did not learn from."
        ),
    ] = None,
) -> None:
    """Adapt a model to your own labelled images.

    If it is interrupted, run the same command again to resume it.
    """
    with prepare_network_job(is_training=True) as progress:
        result = ranca_jax.finetune(
            data,
            output_directory,
            minutes,
            model,
            channel=channel,
            axes=axes,
            samples=samples,
            progress=progress,
        )
    print(f"on {len(result.held_out)} held-out image(s)  before   after")
    for metric in _PRINTED_METRICS:
        if metric in result.before:
            print(f"{metric:24}{result.before[metric]:7.3f} {result.after[metric]:7.3f}")
    if result.candidate_directory:
        print(
            "the count is better overall but worse in some specimens, so the starting model was "
            f"kept; to use the fine-tuned one anyway, pass --model {result.candidate_directory}"
        )
    elif not result.improved:
        print("there is no evidence of a gain, so the starting model was kept")
    elif (min_contrast := result.model.config.min_contrast) is not None:
        print(
            "the labels mark only the brighter nuclei, so the model counts those that are at "
            f"least {min_contrast:.0%} brighter than their surroundings"
        )
    print(f"model: {output_directory}")


def suggest(
    inputs: parameters.Inputs,
    output_directory: parameters.OutputDirectory,
    crop_count: Annotated[
        int, Option("-n", "--count", min=1, max=1000, help="Select this many crops.")
    ] = 12,
    model: parameters.ModelDirectory = None,
    channel: parameters.Channel = None,
    axes: parameters.Axes = None,
    stack: parameters.Stack = False,
    recursive: parameters.Recursive = False,
    group: parameters.Group = None,
    pattern: parameters.Pattern = None,
    voxel_size: parameters.VoxelSize = None,
    diameter: parameters.Diameter = None,
    planes: parameters.Planes = None,
) -> None:
    """Select the crops of your images that are most useful to label.

    Each crop is written with the model's labels, for you to correct and give to `ranca finetune`.
    """
    with prepare_network_job() as progress:
        rows = ranca_jax.suggest(
            inputs,
            output_directory,
            crop_count,
            model,
            channel=channel,
            axes=axes,
            stack=stack,
            recursive=recursive,
            group=group,
            pattern=pattern,
            voxel_size=voxel_size,
            diameter=diameter,
            planes=planes,
            progress=progress,
        )
    print(
        f"{len(rows)} crops are in {output_directory}: "
        "look at contact_sheet.png, then correct the files in labels/"
    )
