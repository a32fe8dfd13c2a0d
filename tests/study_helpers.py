"""Small studies whose true counts are known, measured from labels without a network."""

import numpy as np
from helpers import draw_discs, save_tiff, write_text

from ranca_jax import compare, measure


def draw_field(count, positive_count=None, side=64, gain=1):
    """Return an image with `count` discs, and its labels.

    With `positive_count`, that many discs are bright in a second channel, by 600 times `gain`.
    """
    rng = np.random.default_rng(count)
    grid = [(y, x) for y in range(4, side, 8) for x in range(4, side, 8)]
    image, labels = draw_discs((side, side), rng.permutation(grid)[:count], 2)
    if positive_count is None:
        return image, labels
    marker = 100 + 600 * gain * ((labels > 0) & (labels <= positive_count))
    return rng.poisson([image, marker]).astype("u2"), labels


def measure_fields(directory, fields, run="results", input_name=None, **options):
    """Measure {name: (image, labels)} into `directory / run`, and return that path."""
    paths = []
    for name, (image, labels) in fields.items():
        axes = "C" * (image.ndim > labels.ndim) + "ZYX"[-labels.ndim :]
        paths.append(save_tiff(directory / (input_name or "images") / f"{name}.tif", image, axes))
        save_tiff(directory / f"labels of {run}/{name}.tif", labels)
        options |= {"channel": 0} if "C" in axes else {}
    measure(paths, directory / run, labels=directory / f"labels of {run}", **options)
    return directory / run


def write_sheet(directory, header, rows):
    return write_text(directory / "sheet.csv", "\n".join([header, *rows]))


def name_mice(fields, first_index=0):
    return {f"mouse{index}": field for index, field in enumerate(fields, first_index)}


def compare_genotypes(directory, results, **options):
    """Compare mouse0 to mouse2 (WT) with mouse3 to mouse5 (KO), into `directory / "out"`."""
    rows = [f"mouse{index},m{index},{'WT' if index < 3 else 'KO'}" for index in range(6)]
    sheet_path = write_sheet(directory, "image,animal,genotype", rows)
    return compare(results, sheet_path, "genotype", directory / "out", **options)


def get_test_row(comparison, measure_name, region=""):
    tests = comparison.tests.assign(region=comparison.tests.get("region", ""))
    rows = tests[(tests["measure"] == measure_name) & (tests["region"] == region)]
    [row] = rows.to_dict("records")
    return row
