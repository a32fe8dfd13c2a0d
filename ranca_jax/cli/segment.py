"""The subcommands `segment`, `inspect`, `measure` and `demo`. Their docstrings are help texts."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal as format_byte_count
from typer import Argument, Option

import ranca_jax
from ranca_jax.cli import parameters
from ranca_jax.cli.console import prepare_measurement_job, prepare_network_job
from ranca_jax.errors import IncompleteBatchError, RancaError

if TYPE_CHECKING:
    from ranca_jax.workflows.forecast import Forecast

_MAX_PRINTED_LINES = 20  # of images, and again of flags and notes


def _format_summary_row(row: dict[str, Any]) -> str:
    phrases = [f"{row['count']} nuclei"]
    phrases += [f"{row['diameter_px']} px across"] if row.get("diameter_px") else []
    phrases += [f"{row['planes']} planes deep"] if row.get("planes") else []
    for column, value in row.items():
        if column.startswith("marker_") and column.endswith("_percent") and value is not None:
            channel = column.removeprefix("marker_").removesuffix("_percent")
            phrases.append(f"{value:.1f}% positive in channel {channel}")
        if column.startswith("spots_") and column.endswith("_per_nucleus") and value is not None:
            channel = column.removeprefix("spots_").removesuffix("_per_nucleus")
            phrases.append(f"{value:.2f} foci per nucleus in channel {channel}")
        if column.startswith("left_out_"):
            phrases.append(f"{value} left out as {column.removeprefix('left_out_')}")
    return ", ".join(phrases) + (f" [{row['flags']}]" if row.get("flags") else "")


def _print_summary(rows: list[dict[str, Any]], output_directory: Path) -> None:
    from ranca_jax.measurement.quality_flags import FLAG_DESCRIPTIONS

    for row in rows[:_MAX_PRINTED_LINES]:
        print(f"{row['name']}: {_format_summary_row(row)}")
    if len(rows) > 1:
        print(f"{sum(row['count'] for row in rows)} nuclei in {len(rows)} images")
    message_counts = Counter(
        ("flag", f"{flag}: {FLAG_DESCRIPTIONS.get(flag, 'see the note')}")
        for row in rows
        for flag in row["flags"].split("; ")
        if flag
    )
    message_counts.update(("note", row["notes"]) for row in rows if row["notes"])
    for (category, message), image_count in list(message_counts.items())[:_MAX_PRINTED_LINES]:
        scope = f" on {image_count} of the images" if len(rows) > 1 else ""
        print(f"{category}{scope}: {message}")
    if rows:
        print(f"report: {output_directory / 'report.html'}")


@contextmanager
def _print_manifest_line() -> Iterator[None]:
    """Send the line on how the files were read to stdout, with the results, and not to stderr."""

    def print_record(record: logging.LogRecord) -> bool:
        print(record.getMessage(), flush=True)
        return False

    logger = logging.getLogger("ranca_jax.manifest")
    logger.addFilter(print_record)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeFilter(print_record)
        logger.setLevel(logging.NOTSET)


@contextmanager
def _print_summary_on_failure(output_directory: Path) -> Iterator[None]:
    """If some inputs of a batch fail, print the summary of the others and re-raise."""
    try:
        with _print_manifest_line():
            yield
    except IncompleteBatchError as error:
        _print_summary(error.rows, output_directory)
        raise


def _print_forecast(forecast: Forecast) -> None:
    duration = timedelta(seconds=round(forecast.seconds) or 1)
    print(
        f"{forecast.images} image(s) in {forecast.blocks:,} block(s), "
        f"with about {forecast.nuclei:,} nuclei"
    )
    print(f"time: {duration} in one process on this machine")
    print(f"memory: {format_byte_count(forecast.memory_bytes)} for each worker")
    print(f"disk: {format_byte_count(forecast.disk_bytes)} at the peak")


def _check_exclusive_options(
    regions: list[Path] | None, workers: int | None, scheduler: str | None
) -> None:
    """Reject conflicts. `regions` is a list only so that a repeated option can be detected."""
    if regions and len(regions) > 1:
        raise RancaError(
            f"give --regions once, not {len(regions)} times: to count in other regions, "
            "run `ranca measure` on a copy of the result directory"
        )
    if workers and scheduler:
        raise RancaError(f"give --workers {workers} or --scheduler {scheduler}, not both")


def demo(output_directory: parameters.OutputDirectory = Path("ranca-demo")) -> None:
    """Try ranca on simulated tissue whose true count is known."""
    with prepare_network_job():
        row = ranca_jax.demo(output_directory)
    _print_summary([row], output_directory)
    print(f"true number of nuclei in the simulation: {row['true_count']}")


def inspect(
    inputs: parameters.Inputs,
    manifest_path: Annotated[
        Path | None,
        Option("-o", "--out", help="Write the manifest, a row for each file, to this CSV file."),
    ] = None,
    pattern: parameters.Pattern = None,
    tiles: parameters.Tiles = None,
    axes: parameters.Axes = None,
    stack: parameters.Stack = False,
    recursive: parameters.Recursive = False,
    group: parameters.Group = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the manifest if it exists.")
    ] = False,
) -> None:
    """Show which file is read as which image, channel and well.

    To correct it, pass --pattern, or edit the manifest and give it to `ranca segment`.
    """
    inspection = ranca_jax.inspect(
        inputs,
        manifest_path,
        pattern=pattern,
        tiles=tiles,
        axes=axes,
        stack=stack,
        recursive=recursive,
        group=group,
        overwrite=overwrite,
    )
    print(inspection.description, *inspection.previews, sep="\n")
    if remaining_count := inspection.image_count - len(inspection.previews):
        print(f"and {remaining_count:,} more")
    if manifest_path:
        print(f"manifest: {manifest_path}")


def segment(
    inputs: parameters.Inputs,
    output_directory: parameters.OutputDirectory,
    model: parameters.ModelDirectory = None,
    channel: parameters.Channel = None,
    axes: parameters.Axes = None,
    stack: parameters.Stack = False,
    recursive: parameters.Recursive = False,
    group: parameters.Group = None,
    pattern: parameters.Pattern = None,
    tiles: parameters.Tiles = None,
    voxel_size: parameters.VoxelSize = None,
    fast: Annotated[
        bool,
        Option("--fast", help="Run only the first network, for a quick but less accurate trial."),
    ] = False,
    diameter: parameters.Diameter = None,
    planes: parameters.Planes = None,
    crop: Annotated[
        str | None, Option(help="Count only inside this box, given in voxels as Z0:Z1,Y0:Y1,X0:X1.")
    ] = None,
    markers: parameters.Markers = None,
    spots: parameters.Spots = None,
    regions: parameters.Regions = None,
    region_names: parameters.RegionNames = None,
    hemispheres: parameters.Hemispheres = None,
    samples: parameters.Samples = None,
    min_diameter: parameters.MinDiameter = None,
    max_diameter: parameters.MaxDiameter = None,
    min_confidence: parameters.MinConfidence = None,
    exclude_border: parameters.ExcludeBorder = False,
    expand: parameters.Expand = None,
    outlines: parameters.Outlines = None,
    anndata: parameters.AnnData = False,
    probabilities: Annotated[
        bool,
        Option(
            "--probabilities",
            help="Also write images of the probability that each voxel is in a nucleus.",
        ),
    ] = False,
    labels: Annotated[
        bool,
        Option(help="Choose whether to write the label image, in which each nucleus has a number."),
    ] = True,
    block: Annotated[
        str | None,
        Option(help="Process the image in blocks of this size, given in voxels as Z,Y,X."),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            help="Run the networks in float32, bfloat16 or int8 arithmetic. The default is the "
            "fastest on this computer."
        ),
    ] = None,
    workers: parameters.Workers = None,
    scheduler: parameters.Scheduler = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Only estimate the time, memory and disk space for the run."),
    ] = False,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Find, outline and count the nuclei in images.

    If a run is interrupted, run the same command again to resume it.
    """
    _check_exclusive_options(regions, workers, scheduler)
    # The keywords that `forecast` and `segment_files` have in common.
    common_keywords: dict[str, Any] = {
        # load_model validates `precision`.
        "model": ranca_jax.load_model(model, precision=precision),  # type: ignore[arg-type]
        "channel": channel,
        "axes": axes,
        "stack": stack,
        "recursive": recursive,
        "group": group,
        "pattern": pattern,
        "tiles": tiles,
        "voxel_size": voxel_size,
        "fast": fast,
        "diameter": diameter,
        "planes": planes,
        "block": block,
        "crop": crop,
        "markers": markers,
        "spots": spots,
        "regions": regions[0] if regions else None,
        "region_names": region_names,
        "expand": expand,
        "outlines": outlines,
        "probabilities": probabilities,
        "labels": labels,
    }
    if dry_run:
        with prepare_network_job():
            forecast = ranca_jax.forecast(inputs, **common_keywords)
        return _print_forecast(forecast)
    with _print_summary_on_failure(output_directory), prepare_network_job() as progress:
        rows = ranca_jax.segment_files(
            inputs,
            output_directory,
            **common_keywords,
            hemispheres=hemispheres,
            samples=samples,
            min_diameter=min_diameter,
            max_diameter=max_diameter,
            min_confidence=min_confidence,
            exclude_border=exclude_border,
            anndata=anndata,
            workers=workers,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    _print_summary(rows, output_directory)


def measure(
    inputs: Annotated[
        list[Path],
        Argument(help="A result directory of `ranca segment`. With --labels, give images instead."),
    ],
    output_directory: Annotated[
        Path | None,
        Option("-o", "--out", help="With --labels, write the output to this directory."),
    ] = None,
    labels: Annotated[
        Path | None,
        Option(
            help="Measure nuclei that are already outlined. Give a directory that has a label "
            "image or outlines for each image."
        ),
    ] = None,
    channel: parameters.Channel = None,
    axes: parameters.Axes = None,
    stack: parameters.Stack = False,
    recursive: parameters.Recursive = False,
    group: parameters.Group = None,
    pattern: parameters.Pattern = None,
    tiles: parameters.Tiles = None,
    voxel_size: parameters.VoxelSize = None,
    markers: parameters.Markers = None,
    spots: parameters.Spots = None,
    regions: parameters.Regions = None,
    region_names: parameters.RegionNames = None,
    hemispheres: parameters.Hemispheres = None,
    samples: parameters.Samples = None,
    min_diameter: parameters.MinDiameter = None,
    max_diameter: parameters.MaxDiameter = None,
    min_confidence: parameters.MinConfidence = None,
    exclude_border: parameters.ExcludeBorder = False,
    expand: parameters.Expand = None,
    outlines: parameters.Outlines = None,
    anndata: parameters.AnnData = False,
    write_labels: Annotated[
        bool | None,
        Option(help="Choose whether to write label images. By default the earlier choice is kept."),
    ] = None,
    workers: parameters.Workers = None,
    scheduler: parameters.Scheduler = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Measure nuclei that have already been found.

    Use it to change the markers, foci, regions or filters of a result directory without segmenting
    again, or with --labels to measure nuclei that were outlined in another program.
    """
    _check_exclusive_options(regions, workers, scheduler)
    if labels is None and len(inputs) > 1:
        raise RancaError(
            f"{len(inputs)} inputs were given without --labels: "
            "give one result directory, or give images with --labels and --out"
        )
    result_directory = output_directory or inputs[0]
    with _print_summary_on_failure(result_directory), prepare_measurement_job() as progress:
        rows = ranca_jax.measure(
            inputs if labels else inputs[0],
            output_directory,
            labels=labels,
            channel=channel,
            axes=axes,
            stack=stack,
            recursive=recursive,
            group=group,
            pattern=pattern,
            tiles=tiles,
            voxel_size=voxel_size,
            markers=markers,
            spots=spots,
            regions=regions[0] if regions else None,
            region_names=region_names,
            hemispheres=hemispheres,
            samples=samples,
            min_diameter=min_diameter,
            max_diameter=max_diameter,
            min_confidence=min_confidence,
            exclude_border=exclude_border,
            anndata=anndata,
            expand=expand,
            outlines=outlines,
            write_labels=write_labels,
            workers=workers,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    _print_summary(rows, result_directory)
