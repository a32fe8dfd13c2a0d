"""The atlases that brainglobe-atlasapi has installed on this machine. Nothing is downloaded."""

import configparser
import json
import os
from pathlib import Path
from typing import NamedTuple

from natsort import natsorted

from ranca_jax.errors import wrap_read_errors

_NAMES_FILENAMES = ("structures.json", "structures.csv", "terminology.csv")


class AtlasDescription(NamedTuple):
    """What a BrainGlobe atlas's own files say about it.

    Attributes:
        orientation: Where each of its axes starts, such as "asr". None if it is unknown.
        is_symmetric: Whether BrainGlobe derives its hemispheres by splitting it in half.
        region_names_path: Its table or tree of structures, if one was found.
    """

    orientation: str | None = None
    is_symmetric: bool = False
    region_names_path: Path | None = None


def _get_brainglobe_directory() -> Path:
    """Return the directory of atlases, which BrainGlobe's configuration file may override."""
    config_directory = os.environ.get("BRAINGLOBE_CONFIG_DIR") or Path.home() / ".config/brainglobe"
    config_path = Path(config_directory, "bg_config.conf")
    config = configparser.ConfigParser()
    with wrap_read_errors(config_path):
        config.read(config_path)
        directory = config.get("default_dirs", "brainglobe_dir", fallback=None)
    return Path(directory or Path.home() / ".brainglobe")


def _find_names_file(directory: Path) -> Path | None:
    return next(filter(Path.is_file, (directory / name for name in _NAMES_FILENAMES)), None)


def _read_description(directory: Path, release_3_root: Path) -> AtlasDescription:
    """Read manifest.json, of atlasapi's release 3, or metadata.json, of earlier releases."""
    names_path = _find_names_file(directory)
    for path in filter(Path.is_file, (directory / "manifest.json", directory / "metadata.json")):
        with wrap_read_errors(path):
            metadata = json.loads(path.read_bytes())
            if location := metadata.get("terminology", {}).get("location"):
                names_path = names_path or _find_names_file(release_3_root / location.lstrip("/"))
        return AtlasDescription(
            metadata.get("orientation"), bool(metadata.get("symmetric")), names_path
        )
    return AtlasDescription(region_names_path=names_path)


def describe_atlas(atlas_name: str, preferred_directory: Path) -> AtlasDescription:
    """Describe the latest installed version of an atlas.

    Args:
        atlas_name: Its name in BrainGlobe, such as "allen_mouse_25um".
        preferred_directory: A directory whose copies of the atlas's files take precedence.

    Returns:
        The description, with defaults for whatever was not found.
    """
    root = _get_brainglobe_directory()
    release_3_root = root / "brainglobe-atlasapi"
    name = Path(atlas_name).name or "unnamed"
    directories = [
        preferred_directory,
        *natsorted((release_3_root / "atlases" / name).glob("*/"), reverse=True),
        *natsorted(root.glob(f"{name}_v*/"), reverse=True),
    ]
    descriptions = [_read_description(directory, release_3_root) for directory in directories]
    description = next((item for item in descriptions if item.orientation), AtlasDescription())
    names_paths = (item.region_names_path for item in descriptions)
    return description._replace(region_names_path=next(filter(None, names_paths), None))
