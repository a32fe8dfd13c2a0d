"""Rows from the user's `--pattern` template, such as `Ex_{channel}/{tile}/{z}.tif`."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from string import Formatter

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.rows import Location, ManifestRow, create_file_row, get_file_stem
from ranca_jax.io.names import WELL_REGEX, normalize_well, parse_channel

_FIELD_REGEXES = {
    "image": r"[^/]+",
    "channel": r"[^/]+?",
    "z": r"\d+",
    "time": r"\d+",
    "plate": r"[^/]+",
    "well": WELL_REGEX,
    "site": r"[^/]+?",
    "tile": r"[^/]+?",
    "acquisition": r"[^/]+",
}
_PART_FIELDS = {"channel", "z", "time"}  # these vary within an image; the others identify it
_SOURCE = "by the pattern"


def _compile_template(template: str) -> re.Pattern[str]:
    """Convert `template` to a regular expression, in which each `{}` is an unnamed group."""
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise RancaError(f"--pattern {template} is not a valid template: {error}") from None
    regex = ""
    for literal, name, format_spec, conversion in pieces:
        regex += re.escape(literal)
        if format_spec or conversion or (name and name not in _FIELD_REGEXES):
            raise RancaError(
                f"--pattern {template} has an unknown field: use {{}} or one of "
                + ", ".join(f"{{{field}}}" for field in _FIELD_REGEXES)
            )
        if name and f"(?P<{name}>" in regex:
            regex += f"(?P={name})"
        elif name is not None:
            regex += f"(?P<{name}>{_FIELD_REGEXES[name]})" if name else "([^/]*)"
    return re.compile(regex, re.IGNORECASE)


def _get_name_groups(pattern: re.Pattern[str]) -> list[int]:
    """Return the groups that identify an image: the named ones, or else those of each `{}`."""
    groups = [index for name, index in pattern.groupindex.items() if name not in _PART_FIELDS]
    return groups or sorted({*range(1, pattern.groups + 1)} - {*pattern.groupindex.values()})


def normalize_template(template: str) -> str:
    """Return `template` with forward slashes, and without a leading `./`."""
    return template.replace("\\", "/").removeprefix("./")


def apply_template(template: str, paths: Sequence[Path]) -> list[ManifestRow]:
    """Return a row for each of `paths`. A file that `template` does not match is skipped.

    Args:
        template: Matched against as many trailing components of each path as it has itself.
        paths: The absolute paths of the files.
    """
    template = normalize_template(template)
    pattern = _compile_template(template)
    component_count = template.count("/") + 1
    name_groups = _get_name_groups(pattern)
    has_parts = not _PART_FIELDS.isdisjoint(pattern.groupindex)
    get_directory = cache(Path)
    get_channel = cache(parse_channel)
    get_well = cache(lambda text: text and normalize_well(text))

    def create_row(path: Path) -> ManifestRow:
        parent, *components = str(path).rsplit(os.sep, component_count)
        if not (match := pattern.fullmatch("/".join(components))):
            return create_file_row(path)._replace(skipped="does not match the pattern")
        directory = get_directory(parent or os.sep)
        fields = match.groupdict()
        name = "_".join(filter(None, map(match.group, name_groups))) or directory.name
        well = get_well(fields.get("well", ""))
        plate = fields.get("plate", "")
        tile = fields.get("tile", "")
        shared_name = fields.get("image") if tile and not well else None
        acquisition = fields.get("acquisition") or plate or shared_name or ""
        return ManifestRow(
            path,
            directory,
            name if has_parts or component_count > 1 else get_file_stem(components[-1]),
            _SOURCE,
            get_channel(fields.get("channel", "")),
            int(fields["z"]) if "z" in fields else None,
            int(fields["time"]) if "time" in fields else None,
            Location(plate, well, fields.get("site", ""), tile, acquisition),
        )

    return list(map(create_row, paths))
