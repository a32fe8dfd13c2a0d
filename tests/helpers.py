import csv
from dataclasses import replace

import numpy as np
import tifffile

from ranca_jax.io.image_source import FULL_BOX
from ranca_jax.io.inputs import find_inputs
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.simulate import CORTEX, CULTURE, acquire_image, render_nuclei, simulate

SPARSE_CULTURE = replace(CULTURE, spacing=1.3, long_share=0, brightness_spread=0.15)
SPHERICAL_TISSUE = replace(CORTEX, planes=3.3, elongation=0, long_share=0, brightness_spread=0)


def simulate_culture(size, seed, **overrides):
    """Return a square image and its labels. `overrides` replaces fields of `SPARSE_CULTURE`."""
    return simulate((size, size), replace(SPARSE_CULTURE, **overrides), 7000 + seed)


def simulate_nuclei_at(shape, centres, tissue=SPARSE_CULTURE, gains=None):
    """Return an image with a nucleus at each (z, y, x) centre, and its labels.

    `gains` scales the brightness of each nucleus.
    """
    rng = np.random.default_rng(0)
    radii = np.full(len(centres), tissue.diameter_px / 2)
    stain, labels = render_nuclei(rng, shape, tissue, np.array(centres, float), radii)
    if gains is not None:
        from skimage.segmentation import expand_labels

        stain *= np.r_[1, gains][expand_labels(labels, 4)]
    return acquire_image(rng, stain, tissue), labels


def save_tiff(path, image, axes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": axes} if axes else {}
    options.setdefault("photometric", "rgb" if axes == "YXS" else "minisblack")
    tifffile.imwrite(path, image, metadata=metadata | options.pop("metadata", {}), **options)
    return path


def write_labelled_dataset(directory, pairs):
    """Write (image, labels) pairs to images/ and labels/ in `directory`, and return it."""
    for index, (image, labels) in enumerate(pairs):
        save_tiff(directory / "images" / f"{index}.tif", image, "ZYX"[-image.ndim :])
        save_tiff(directory / "labels" / f"{index}.tif", labels)
    return directory


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_summary_counts(output_directory):
    """Return the nucleus count of each image in summary.csv, by name."""
    rows = read_csv_rows(output_directory / "summary.csv")
    return {row["name"]: int(row["count"]) for row in rows}


def count_differing_nuclei(first, second):
    """Return the larger nucleus count minus the number of nuclei with identical masks in both."""
    first = renumber_labels(first).astype(np.int64)
    second = renumber_labels(second)
    radix = second.max() + 1
    first_ids, second_ids = np.divmod(np.unique(first * radix + second), radix)
    is_exact_match = (
        (np.bincount(first_ids)[first_ids] == 1)
        & (np.bincount(second_ids)[second_ids] == 1)
        & (first_ids > 0)
        & (second_ids > 0)
    )
    return int(max(first.max(), second.max()) - is_exact_match.sum())


def draw_discs(shape, centres, radius=3):
    """Return a noise-free image with a disc or a sphere at each centre, and its labels."""
    from skimage.segmentation import expand_labels

    labels = np.zeros(shape, np.int32)
    labels[tuple(np.array(centres, int).reshape(-1, len(shape)).T)] = np.arange(len(centres)) + 1
    labels = expand_labels(labels, radius)
    return np.where(labels > 0, 900, 100).astype(np.uint16), labels


def sample_grid_centres(rng, shape, step, probability=1.0):
    """Return the points of a jittered grid, each included with `probability`."""
    coordinates = (np.arange(step // 2, length - 1, step) for length in shape)
    centres = np.stack(np.meshgrid(*coordinates, indexing="ij")).reshape(len(shape), -1).T
    centres = centres[rng.random(len(centres)) < probability]
    return centres + rng.integers(-1, 2, centres.shape)


def create_measured_results(directory, pairs, **options):
    """Run `measure` on {name: (image, labels)}, and return the result directory."""
    import ranca_jax

    for name, (image, labels) in pairs.items():
        axes = "C" * (image.ndim > labels.ndim) + "ZYX"[-labels.ndim :]
        save_tiff(directory / "images" / f"{name}.tif", image, axes)
        save_tiff(directory / "labels" / f"{name}.tif", labels)
    output_directory = directory / "results"
    ranca_jax.measure(
        directory / "images", output_directory, labels=directory / "labels", **options
    )
    return output_directory


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def list_image_items(path, axes=None, stack=False):
    return [item for entry in find_inputs(path, stack) for item in entry.list_items(axes)]


def read_nuclear_channel(path, axes=None, channel=None, stack=False):
    """Return the (z, y, x) nuclear channel, after checking that a cropped read matches it."""
    [item] = list_image_items(path, axes, stack)
    volume, _ = item.select_nuclear_channel(channel)
    voxels = volume[FULL_BOX]
    assert (volume[slice(0, 2), slice(3, 30), slice(20, 99)] == voxels[:2, 3:30, 20:]).all()
    return voxels


def select_centres_in_box(box_row, centres):
    """Return the (z, y, x) centres that are inside the box of a row of boxes.csv."""
    start = np.array([int(box_row[f"{axis}0"]) for axis in "zyx"]) - 0.5
    stop = np.array([int(box_row[f"{axis}1"]) for axis in "zyx"]) - 0.5
    return centres[((centres >= start) & (centres < stop)).all(1)]


def format_points_csv(box_rows, true_centres):
    """Return the text of an error-free points.csv. `true_centres` is keyed by image name."""
    lines = ["box,z,y,x"]
    for row in box_rows:
        points = select_centres_in_box(row, true_centres[row["name"]]).tolist() or [["", "", ""]]
        lines += [",".join(map(str, [row["box"], *point])) for point in points]
    return "\n".join(lines)
