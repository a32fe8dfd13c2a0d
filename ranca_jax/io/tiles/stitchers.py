"""Tile positions from the XML files of BigStitcher and TeraStitcher."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from pathlib import Path, PurePosixPath, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.names import MESOSPIM_REGEX
from ranca_jax.io.read.hdf5 import parse_view_setups
from ranca_jax.io.tiles.positions import (
    Tile,
    TilePositions,
    check_entries_match,
    iter_trailing_paths,
)

_MAX_DISTORTION_VOXELS = 0.5  # at the far corner of a tile
_MAX_VIEW_OFFSET_VOXELS = 1  # between the channels or time points of one tile
# The names of the transforms that place a tile before BigStitcher registers it.
_NOMINAL_TRANSFORM_PATTERN = re.compile(r"calibration|translation.*|identity.*|", re.IGNORECASE)
_FUSION_ADVICE = "stitch with translations only, or fuse the tiles and count the fused image"


def _normalize_path(text: str) -> str:
    """Return a relative path that any operating system wrote, without its leading `..` parts."""
    return "/".join(part for part in PureWindowsPath(text).parts if part != "..")


def _expand_file_pattern(pattern: str, setup: Element, root: Element) -> str:
    """Fill in the tile and the channel of a file pattern such as `tile_{xxx}_c{c}.tif`."""
    for letter, attribute in (("x", "Tile"), ("c", "Channel")):
        attribute_id = setup.findtext(f"attributes/{attribute.lower()}")
        name = root.findtext(f".//Attributes/{attribute}[id='{attribute_id}']/name", "")
        for field in re.findall(rf"\{{{letter}+\}}", pattern):
            pattern = pattern.replace(field, name.zfill(len(field) - 2))
    return pattern


def _list_view_keys(root: Element) -> dict[int, set[tuple[str, object]]]:
    """Return for each view setup its scene as ("scene", name), or its file as (path, series)."""
    keys: dict[int, set[tuple[str, object]]] = defaultdict(set)
    if root.find(".//ImageLoader/hdf5") is not None:
        for setup_id, view_setup in parse_view_setups(root).items():
            keys[setup_id].add(("scene", view_setup.view))
    for element in root.iterfind(".//FileMapping"):
        filename = _normalize_path(element.findtext("file", ""))
        keys[int(element.attrib["view_setup"])].add((filename, int(element.get("series", 0))))
    for element in root.iterfind(".//zgroup"):
        group = _normalize_path(element.get("path") or element.findtext("path", ""))
        match = re.fullmatch(MESOSPIM_REGEX, group.removesuffix(".ome.zarr"))
        scene = match["name"] + match["name_suffix"] if match else group
        keys[int(element.attrib["setup"])] |= {(group, 0), ("scene", scene)}
    if pattern := root.findtext(".//ImageLoader/filePattern"):
        for setup in root.iterfind(".//ViewSetup"):
            filename = _normalize_path(_expand_file_pattern(pattern, setup, root))
            keys[int(setup.findtext("id", ""))].add((filename, 0))
    return keys


def _compose_transforms(registration: Element) -> np.ndarray:
    """Return a view's 4 x 4 transform along (z, y, x). The first listed one is applied last."""
    matrices = (
        np.vstack([np.array((element.text or "").split(), float).reshape(3, 4), [0, 0, 0, 1]])
        for element in registration.iterfind("ViewTransform/affine")
    )
    order = [2, 1, 0, 3]
    return np.asarray(reduce(np.matmul, matrices, np.eye(4))[np.ix_(order, order)])


def _read_big_stitcher(path: Path, root: Element, tiles: Sequence[Tile]) -> TilePositions:
    view_keys = _list_view_keys(root)
    if not view_keys:
        loader = root.find(".//ImageLoader")
        raise RancaError(
            f"{path} has the image loader {loader is not None and loader.get('format')}, which is "
            "not supported: save the data set as HDF5, or define it on the TIFF files"
        )
    registrations = [
        element
        for element in root.iterfind(".//ViewRegistration")
        if int(element.attrib["setup"]) in view_keys
    ]
    indices_by_key = defaultdict(list)
    for index, element in enumerate(registrations):
        for key in view_keys[int(element.attrib["setup"])]:
            indices_by_key[key].append(index)

    def find_views(tile: Tile) -> list[int]:
        series = tile.scene_index + tile.position_index
        names = (name for file in tile.input.files for name in iter_trailing_paths(file))
        keys = [("scene", tile.source.scene), *((name, series) for name in names)]
        return sorted({index for key in keys for index in indices_by_key.get(key, ())})

    matches = list(map(find_views, tiles))
    labels = [f"view setup {element.attrib['setup']}" for element in registrations]
    check_entries_match(path, tiles, matches, labels)
    transforms = np.array(list(map(_compose_transforms, registrations)))
    scales = np.median(abs(transforms[:, range(3), range(3)]), axis=0)
    transforms = transforms[:, :3] / scales[:, None]  # to voxels
    for tile, indices in zip(tiles, matches, strict=True):
        distortion = (abs(transforms[indices, :, :3] - np.eye(3)) @ tile.shape).max()
        if not distortion <= _MAX_DISTORTION_VOXELS:
            raise RancaError(
                f"{path} rotates, mirrors, scales or shears the tile {tile.name}, by up to "
                f"{distortion:.1f} voxels, but tiles can only be translated: {_FUSION_ADVICE}"
            )
        if (offset := np.ptp(transforms[indices, :, 3], axis=0).max()) > _MAX_VIEW_OFFSET_VOXELS:
            raise RancaError(
                f"{path} puts the channels or time points of the tile {tile.name} {offset:.1f} "
                "voxels apart, but a tile has one position: group them when you stitch"
            )
    transform_names = (
        transform.findtext("Name") or transform.findtext("name", "")
        for transform in root.iterfind(".//ViewTransform")
    )
    return TilePositions(
        transforms[[indices[0] for indices in matches], :, 3],
        path.name,
        next(iter(parse_view_setups(root).values())).voxel_um,
        is_in_voxels=True,
        is_refined=not all(map(_NOMINAL_TRANSFORM_PATTERN.fullmatch, transform_names)),
    )


def _is_placed(stacks: Sequence[Element], origins: np.ndarray) -> bool:
    """Return whether TeraStitcher has moved the tiles off the regular grid that it imports."""
    grid_lines = {
        (axis, stack.get(attribute), origin[axis])
        for stack, origin in zip(stacks, origins.tolist(), strict=True)
        for axis, attribute in enumerate(("", "ROW", "COL"))
    }
    is_regular = len(grid_lines) == len({line[:2] for line in grid_lines})
    return not is_regular and any(
        stack.get("STITCHABLE") == "yes" or stack.find("*/Displacement") is not None
        for stack in stacks
    )


def _read_tera_stitcher(path: Path, root: Element, tiles: Sequence[Tile]) -> TilePositions:
    stacks = root.findall("STACKS/Stack")
    indices_by_directory = defaultdict(list)
    for index, stack in enumerate(stacks):
        z_ranges = stack.get("Z_RANGES", "[0,1)")
        if not re.fullmatch(r"\[0, ?\d+\)", z_ranges):
            raise RancaError(
                f"{path} has a sparse tile with Z_RANGES={z_ranges!r}, but a tile must have all "
                "its planes: fuse the tiles, and count the fused image"
            )
        indices_by_directory[_normalize_path(stack.attrib["DIR_NAME"])].append(index)

    def find_stacks(tile: Tile) -> list[int]:
        filenames = defaultdict(list)
        for file in tile.input.files:
            filenames[file.parent].append(file.name)
        return [
            index
            for directory, names in filenames.items()
            for name in ("", *iter_trailing_paths(directory))
            for index in indices_by_directory.get(name, ())
            if any(map(re.compile(stacks[index].get("IMG_REGEX") or ".*").fullmatch, names))
        ]

    matches = list(map(find_stacks, tiles))
    labels = [
        str(PurePosixPath(stack.attrib["DIR_NAME"], stack.get("IMG_REGEX", ""))) for stack in stacks
    ]
    check_entries_match(path, tiles, matches, labels)
    origins = np.array([[float(stack.attrib[f"ABS_{axis}"]) for axis in "DVH"] for stack in stacks])
    [voxel_element] = root.findall("voxel_dims")
    z, y, x = (abs(float(voxel_element.attrib[axis])) or None for axis in "DVH")
    return TilePositions(
        origins[[indices[0] for indices in matches]],
        path.name,
        (z, y, x),
        is_in_voxels=True,
        is_refined=_is_placed(stacks, origins),
    )


def read_xml_positions(path: Path, tiles: Sequence[Tile]) -> TilePositions:
    """Return the position of each of `tiles` in the BigStitcher or TeraStitcher file `path`."""
    readers = {"SpimData": _read_big_stitcher, "TeraStitcher": _read_tera_stitcher}
    with wrap_read_errors(path):
        root = ElementTree.parse(path).getroot()
        if root.tag not in readers:
            raise RancaError(
                f"{path} is not a BigStitcher or TeraStitcher file: its root element is {root.tag}"
            )
        return readers[root.tag](path, root, tiles)
