"""The subcommands `ranca compare`, `verify` and `estimate`. Their docstrings are help texts."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ranca_jax
from ranca_jax.cli import parameters
from ranca_jax.cli.console import show_progress

_MAX_PRINTED_TESTS = 12


def compare(
    results: Annotated[list[Path], Argument(help="One or more result directories to compare.")],
    samples: Annotated[
        Path,
        Option(help="Read this sample sheet: a CSV or xlsx table that describes each sample."),
    ],
    by: Annotated[
        list[str],
        Option(
            help="Take each sample's group from this column of the sheet. Repeat the option to "
            "make a group of each combination, such as genotype and sex."
        ),
    ],
    output_directory: parameters.OutputDirectory,
    measures: Annotated[
        list[str] | None,
        Option(
            "--measure",
            help="Compare only this measure, such as marker_GFP_percent, marker_GFP_density or "
            "any numeric column of the results. Repeat the option for more. The default is the "
            "count, the density and the percentages of positive nuclei.",
        ),
    ] = None,
    reference: Annotated[
        str | None,
        Option(
            help="Compare the other groups with this group. The default is a group that is named "
            "like a control, or else the first group."
        ),
    ] = None,
    paired: Annotated[
        bool,
        Option(
            "--paired", help="Use paired tests, when every group has the same animals or wells."
        ),
    ] = False,
    exclude_flagged: Annotated[
        bool, Option("--exclude-flagged", help="Leave out images that have a quality flag.")
    ] = False,
    region_names: parameters.RegionNames = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Compare groups of wells or animals, overall and by region."""
    # These are too slow to import for --help.
    from ranca_jax.report.comparison_page import list_rows
    from ranca_jax.report.findings import describe_finding

    with show_progress() as progress:
        comparison = ranca_jax.compare(
            results,
            samples,
            by,
            output_directory,
            measures=measures,
            reference=reference,
            paired=paired,
            exclude_flagged=exclude_flagged,
            region_names=region_names,
            overwrite=overwrite,
            progress=progress,
        )
    significant_tests = comparison.tests[comparison.tests["significant"]]
    print(f"each {comparison.unit} is a unit: it contributes one value to each test")
    print(f"{len(significant_tests)} of {comparison.tests['p'].count()} tests found a difference")
    for row in list_rows(significant_tests.sort_values("p", kind="stable")[:_MAX_PRINTED_TESTS]):
        claim, evidence = describe_finding(row)
        print(f"  {claim} ({row['measure']}: {evidence})")
    if comparison.flagged:
        status = "left out" if exclude_flagged else "included"
        print(f"{len(comparison.flagged)} flagged images are {status}: see flagged.csv")
    for note in comparison.notes:
        print(f"note: {note}")
    print(f"report: {output_directory / 'comparison.html'}")


def verify(
    results: Annotated[Path, Argument(help="The result directory whose count you want to check.")],
    output_directory: parameters.OutputDirectory,
    box_count: Annotated[
        int | None,
        Option(
            "-n",
            "--boxes",
            help="Sample this many boxes. The default is 133, which contain about 700 nuclei.",
        ),
    ] = None,
    seed: Annotated[int, Option(help="Change this number to get a different random sample.")] = 0,
    blind: Annotated[
        bool,
        Option(
            "--blind", help="Hide the detected nuclei, so that you mark every nucleus yourself."
        ),
    ] = False,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Sample random boxes of the images for you to check by eye.

    Afterwards, `ranca estimate` turns your corrections into a count with a confidence interval.
    """
    from ranca_jax.workflows.verify import DEFAULT_BOX_COUNT  # too slow to import for --help

    with show_progress() as progress:
        rows = ranca_jax.verify(
            results,
            output_directory,
            DEFAULT_BOX_COUNT if box_count is None else box_count,
            seed=seed,
            blind=blind,
            overwrite=overwrite,
            progress=progress,
        )
    print(f"{len(rows)} boxes, in which {sum(row['found'] for row in rows)} nuclei were found")
    print(
        f"check them in {output_directory / 'verify.html'}, save points.csv in the same directory, "
        "and run `ranca estimate` on that directory"
    )


def estimate(
    directories: Annotated[
        list[Path], Argument(help="One or more directories that `ranca verify` wrote.")
    ],
    points: Annotated[
        Path | None,
        Option(
            help="Read the nuclei that you marked from this file or directory. The default is "
            "points.csv, next to verify.html."
        ),
    ] = None,
    within: Annotated[
        float | None,
        Option(
            help="Report how many more boxes would narrow the interval to plus or minus this "
            "percentage of the count."
        ),
    ] = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Estimate the true count from the boxes that you checked.

    The corrected count and its 95% confidence interval are printed as JSON.
    """
    statistics = ranca_jax.estimate(directories, points=points, within=within, overwrite=overwrite)
    print(json.dumps(statistics))
    for note in statistics["notes"]:
        print(f"note: {note}", file=sys.stderr)
    print(f"report: {directories[0] / 'estimate.html'}", file=sys.stderr)
