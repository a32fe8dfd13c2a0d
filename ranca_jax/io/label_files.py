"""Label files, and dataset directories that pair them with images."""

import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import ArrayLike
from pydantic import TypeAdapter

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.atomic import read_versioned_json, write_json
from ranca_jax.io.colors import COLOR_NAMES
from ranca_jax.io.image_selection import ImageItem, get_single_item
from ranca_jax.io.image_source import FULL_BOX, ImageSource
from ranca_jax.io.read.formats import READERS, get_stem, list_files, read_image_sources
from ranca_jax.io.read.points import POINT_SUFFIXES, ImageGeometry, read_centres, read_points
from ranca_jax.measurement.metrics import CentreAnnotations

OUTLINE_SUFFIXES = (".zip", ".roi", ".geojson", ".json")
LABEL_SUFFIXES = (*READERS, *OUTLINE_SUFFIXES)
IGNORED_IN_16_BITS = 65535  # -1, the ignore label, as an unsigned 16-bit integer
_CALIBRATIONS_FILENAME = "calibrations.json"
_CALIBRATIONS_VERSION = 1
_LABEL_STEM_SUFFIX = re.compile(
    r"[_-](labels?|(cp_)?masks?|rois|outlines|regions|points|centres|centers)$"
)
logger = logging.getLogger(__name__)


def read_image(path: Path, channel: int | str | None = None, axes: str | None = None) -> np.ndarray:
    """Return the nuclear channel of a file that contains one image, as (z, y, x)."""
    item = get_single_item(read_image_sources(path), axes, str(path))
    volume, _ = item.select_nuclear_channel(channel)
    return volume[FULL_BOX]


def _interpret_as_labels(source: ImageSource) -> ImageSource:
    """Use palette indices as ids, and treat an unnamed axis as z: labels have no other axis."""
    axes = source.axes if "Z" in source.axes else source.axes.replace("?", "Z", 1)
    return replace(source, axes=axes, array=source.palette_indices or source.array)


def open_label_item(path: Path) -> ImageItem:
    """Open a label file without reading its voxels."""
    sources = [_interpret_as_labels(source) for source in read_image_sources(path)]
    return get_single_item(sources, None, str(path))


def read_label_values(path: Path) -> np.ndarray:
    """Return a file's values as (z, y, x). In an RGB file, each distinct colour is one value."""
    item = open_label_item(path)
    labels, *other_channels = (
        item.get_channel(index)[FULL_BOX] for index in range(len(item.channels))
    )
    if all(np.array_equal(labels, channel) for channel in other_channels):
        return labels
    if item.channels != COLOR_NAMES:
        raise RancaError(
            f"{path} has {len(item.channels)} channels, but a label image must have one: "
            "save the labels alone"
        )
    return labels + sum(
        channel.astype(np.int64) << 16 * index for index, channel in enumerate(other_channels, 1)
    )


def check_integer_ids(labels: np.ndarray, path: Path) -> None:
    """Raise if `labels`, which were read from `path`, contain a fraction or NaN."""
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise RancaError(
            f"{path} contains non-integer values, so it is not a label image: "
            "give each nucleus an integer id"
        )


def read_label_image(path: Path) -> np.ndarray:
    """Return a label file's values as (z, y, x) integers."""
    labels = read_label_values(path)
    check_integer_ids(labels, path)
    return labels.astype(np.int64) if labels.dtype.kind in "bf" else labels


def _label_connected_components(mask: np.ndarray) -> np.ndarray:
    from skimage.measure import label  # slow to import

    return np.asarray(label(mask > 0))


def read_labels(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Read instance labels from a label image, a binary mask or an outline file.

    Args:
        path: the file. A binary mask is split into its connected components.
        shape: the (z, y, x) shape of the image, which is required to rasterize outlines.

    Returns:
        The labels as (z, y, x), negative where they are to be ignored.
    """
    if shape and path.suffix.lower() in OUTLINE_SUFFIXES:
        from ranca_jax.io.read.outlines import read_outlines

        return read_outlines(path, shape)
    labels = read_label_image(path)
    ids = np.unique(labels[labels > 0])
    if 1 < len(ids) < IGNORED_IN_16_BITS / 2 and ids[-1] == IGNORED_IN_16_BITS > 2 * ids[-2]:
        labels = np.where(labels == ids[-1], -1, labels.astype(np.int32))
        ids = ids[:-1]
    if len(ids) == 1 and (components := _label_connected_components(labels)).max() > 1:
        logger.warning("%s is a binary mask: its connected components are the nuclei", path.name)
        return np.where(labels < 0, -1, components)
    return labels


def get_image_name(label_path: Path) -> str:
    """Return the stem of `label_path` without a suffix such as `_labels` or `_mask`."""
    return _LABEL_STEM_SUFFIX.sub("", get_stem(label_path))


def write_label_array(directory: Path, image_name: str, labels: ArrayLike) -> Path:
    """Write the `labels` of `image_name` to a file in `directory`, and return its path."""
    labels = np.asarray(labels)
    if labels.ndim not in (2, 3) or labels.dtype.kind not in "buif" or not labels.size:
        raise RancaError(
            f"labels: {image_name} must be a (y, x) or (z, y, x) array of integers, "
            f"not {labels.dtype} of shape {labels.shape}"
        )
    path = directory / f"{Path(str(image_name)).name}_labels.tif"
    metadata = {"axes": "ZYX"[-labels.ndim :]}
    values = labels.astype(np.uint8) if labels.dtype == bool else labels
    tifffile.imwrite(path, values, photometric="minisblack", metadata=metadata)
    return path


def find_label_files(
    directory: Path, suffixes: tuple[str, ...] = LABEL_SUFFIXES
) -> dict[str, list[Path]]:
    """Return the label files by image name: `x` matches `x.tif`, `x_labels.tif`, `x_mask.png`."""
    paths_by_name: dict[str, list[Path]] = {}
    for path in list_files(directory, suffixes):
        for name in {get_stem(path), get_image_name(path)}:
            paths_by_name.setdefault(name, []).append(path)
    return paths_by_name


def _read_bbbc038_labels(case_directory: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Combine the files in `masks/`, one for each nucleus, into a label image."""
    labels = np.zeros(shape, np.int32)
    for label_id, path in enumerate(list_files(case_directory / "masks"), 1):
        mask = read_label_image(path) > 0
        check_shapes_match(path, mask.shape, case_directory / "images", shape)
        labels[mask] = label_id
    return labels


def check_shapes_match(
    path: Path, shape: tuple[int, ...], reference_path: Path, reference_shape: tuple[int, ...]
) -> None:
    if shape != reference_shape:
        raise RancaError(
            f"{path} has shape {shape}, but {reference_path} has shape {reference_shape}: "
            "the shapes must be equal"
        )


def find_pairs(directory: Path) -> dict[str, tuple[Path, Path]]:
    """Return (image path, label path) by name, from images/ and labels/ or BBBC038's layout."""
    if not (directory / "images").is_dir():
        cases = sorted(path.parent for path in directory.glob("*/masks"))
        if not cases:
            raise RancaError(
                f"{directory} must contain the subdirectories images/ and labels/, "
                "or BBBC038's */masks/"
            )
        return {case.name: (case / "images" / f"{case.name}.png", case) for case in cases}
    paths_by_name = find_label_files(directory / "labels", (*LABEL_SUFFIXES, *POINT_SUFFIXES))
    pairs = {}
    errors = []
    for image_path in list_files(directory / "images"):
        label_paths = paths_by_name.get(get_stem(image_path), [])
        if len(label_paths) == 1:
            pairs[get_stem(image_path)] = image_path, label_paths[0]
        elif label_paths:
            filenames = " and ".join(path.name for path in label_paths)
            errors.append(f"{image_path.name} has both {filenames}: keep one")
        else:
            errors.append(f"{image_path.name} has no labels: add a file of that name to labels/")
    if errors or not pairs:
        raise RancaError(f"{directory}: {'; '.join(errors) or 'images/ contains no images'}")
    return pairs


def is_point_file(path: Path) -> bool:
    """Return whether `path` contains nucleus centres, not labels or outlines."""
    suffix = path.suffix.lower()
    return suffix in POINT_SUFFIXES or (
        suffix in OUTLINE_SUFFIXES and len(read_points(path).coordinates) > 0
    )


def read_calibrations(directory: Path) -> dict[str, Calibration]:
    """Return the calibration of each crop's source image, by crop name."""
    if not (path := directory / _CALIBRATIONS_FILENAME).exists():
        return {}
    with wrap_read_errors(path):
        crops = read_versioned_json(path, _CALIBRATIONS_VERSION)["crops"]
        return TypeAdapter(dict[str, Calibration]).validate_python(crops)


def add_calibrations(directory: Path, calibrations: dict[str, Calibration]) -> None:
    """Merge `calibrations`, keyed by crop name, into those stored in `directory`."""
    merged = read_calibrations(directory) | calibrations
    crops = {name: asdict(calibration) for name, calibration in merged.items()}
    write_json(
        directory / _CALIBRATIONS_FILENAME,
        {"format_version": _CALIBRATIONS_VERSION, "crops": crops},
    )


def _infer_axes_from_labels(image_path: Path, label_path: Path) -> str | None:
    """Return "ZYX" if the labels share the image's unnamed axis, as labels have no channels."""
    source = read_image_sources(image_path)[0]
    if source.axes == "?YX" and is_point_file(label_path):
        max_z = np.nanmax(read_points(label_path).coordinates[:, 0], initial=0)
        return "ZYX" if max_z > 0 else None
    if source.axes != "?YX" or label_path.suffix.lower() not in READERS:
        return None
    return "ZYX" if read_image_sources(label_path)[0].array.shape == source.array.shape else None


def read_pairs(
    pairs: dict[str, tuple[Path, Path]], channel: int | str | None = None, axes: str | None = None
) -> Iterator[tuple[str, np.ndarray, np.ndarray | CentreAnnotations]]:
    """Read the images and ground truth of a dataset.

    Args:
        pairs: as `find_pairs` returns them.
        channel: the index or name of the nuclear channel.
        axes: the images' axis order, such as "ZYX", if the files do not specify it.

    Yields:
        The name, the (z, y, x) image, and the labels or centres of each readable pair.

    Raises:
        RancaError: after the last pair, with the errors of all unreadable pairs.
    """
    errors = []
    for name, (image_path, label_path) in pairs.items():
        is_bbbc038 = (label_path / "masks").is_dir()
        try:
            image_axes = axes or (
                None if is_bbbc038 else _infer_axes_from_labels(image_path, label_path)
            )
            image = read_image(image_path, 0 if is_bbbc038 else channel, image_axes)
            if is_bbbc038 and np.median(image) > 100:
                logger.warning("%s is a histology or bright-field image, and is skipped", name)
                continue
            if is_point_file(label_path):
                geometry = ImageGeometry.from_source(read_image_sources(image_path)[0])
                centres = read_centres(label_path, image.shape, geometry)
                yield name, image, CentreAnnotations(centres)
                continue
            labels = (_read_bbbc038_labels if is_bbbc038 else read_labels)(label_path, image.shape)
            check_shapes_match(label_path, labels.shape, image_path, image.shape)
            yield name, image, labels
        except RancaError as error:
            errors.append(str(error))
    if errors:
        raise RancaError("; ".join(errors))
