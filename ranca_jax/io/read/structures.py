"""Readers for region names and hierarchies: tables, BrainGlobe lists and Allen structure trees."""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.tables import read_table
from ranca_jax.measurement.regions import OUTSIDE_REGION_ID, Region

_HEADING_ALIASES = {
    "id": ("id", "regionid", "structureid", "annotationvalue"),
    "name": ("name", "regionname", "structurename", "safename"),
    "parent": ("parent", "parentid", "parentstructureid", "parentidentifier"),
    "identifier": ("identifier",),  # in BrainGlobe's terminology, the parent column refers to it
    "path": ("structureidpath",),
}
_NO_PARENT_VALUES = {"", "-", "-1", "na", "n/a", "nan", "none", "null"}

_Entry = tuple[str, int, Region]  # the location in the file (for errors), the id and the region


def _parse_region_id(text: str, location: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([.,]0{1,2})?", text)):
        raise RancaError(f"{location}: {text!r} is not a region id; write it with digits only")
    return int(match[1])


def _get_parent_in_path(id_path: str) -> str:
    """Return the second-to-last id of a path such as /997/8/567/, or "" if there is none."""
    return ["", "", *re.findall(r"\d+", id_path)][-2]


def _iter_table_entries(path: Path) -> Iterator[_Entry]:
    rows = read_table(
        path,
        _HEADING_ALIASES,
        lambda keys: "name" in keys and bool({"id", "identifier"} & keys),
        "the columns id and name, and optionally parent",
    )
    id_by_identifier = {
        row.cells.get("identifier"): row.cells.get("id") or row.cells.get("identifier", "")
        for row in rows
    }
    for line, cells in rows:
        location = f"{path} line {line}"
        parent = cells.get("parent", _get_parent_in_path(cells.get("path", "")))
        parent = "" if parent.lower() in _NO_PARENT_VALUES else id_by_identifier.get(parent, parent)
        region_id = _parse_region_id(cells.get("id") or cells.get("identifier", ""), location)
        parent_id = _parse_region_id(parent, location) if parent else None
        yield location, region_id, Region(cells["name"], parent_id)


def _iter_json_entries(path: Path, nodes: Any, enclosing_id: int | None = None) -> Iterator[_Entry]:
    """Yield the regions of `nodes` and their children. `enclosing_id` is the default parent."""
    for node in nodes if isinstance(nodes, list) else nodes.get("msg", [nodes]):
        path_parent_id = int(_get_parent_in_path(str(node.get("structure_id_path", ""))) or 0)
        parent_id = node.get("parent_structure_id") or path_parent_id or enclosing_id
        yield str(path), int(node["id"]), Region(str(node["name"]), parent_id)
        yield from _iter_json_entries(path, node.get("children") or [], int(node["id"]))


def read_region_names(path: Path) -> dict[int, Region]:
    """Read and validate a region hierarchy.

    Args:
        path: A table with the columns id, name and optionally parent, or a JSON file of
            BrainGlobe or the Allen Institute.

    Returns:
        Each region's name and parent, by id. OUTSIDE_REGION_ID is omitted.
    """
    with wrap_read_errors(path):
        entries = list(
            _iter_json_entries(path, json.loads(path.read_bytes()))
            if path.suffix.lower() == ".json"
            else _iter_table_entries(path)
        )
    regions: dict[int, Region] = {}
    for location, region_id, (name, parent_id) in entries:
        region = Region(name, None if parent_id in (OUTSIDE_REGION_ID, region_id) else parent_id)
        if regions.setdefault(region_id, region) != region:
            raise RancaError(
                f"{location}: id {region_id} is given twice, with different names or parents"
            )
    regions.pop(OUTSIDE_REGION_ID, None)
    parent_graph = {
        region_id: [region.parent]
        for region_id, region in regions.items()
        if region.parent is not None
    }
    for region_id, [parent_id] in parent_graph.items():
        if parent_id not in regions:
            raise RancaError(
                f"{path}: region {region_id} has the parent {parent_id}, which is not defined; "
                "add a row for it"
            )
    try:
        TopologicalSorter(parent_graph).prepare()
    except CycleError as error:
        raise RancaError(f"{path}: regions {error.args[1]} are each other's parents") from None
    return regions
