"""Assignment of stored images to the groups, wells and animals of a sample sheet."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from natsort import natsorted

from ranca_jax.errors import RancaError
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.label_files import OUTLINE_SUFFIXES
from ranca_jax.io.sample_sheet import SampleSheet
from ranca_jax.io.tables import Row
from ranca_jax.measurement.regions import RegionMap
from ranca_jax.results.records import RegionFiles
from ranca_jax.results.stored import StoredImage

GROUP_SEPARATOR = ", "  # between the values of several group columns


def format_truncated_list(items: Sequence[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `items`, comma-separated, and the number of the others."""
    text = ", ".join(map(str, items[:max_count]))
    remaining_count = len(items) - max_count
    return f"{text} and {remaining_count} more" if remaining_count > 0 else text


@dataclass(frozen=True, eq=False)
class StudyImage:
    """One image of a study. `animal`, `well` and `plate` are "" where they are unknown."""

    image: StoredImage
    levels: tuple[str, ...]  # its value in each group column
    animal: str
    well: str
    plate: str
    region_files: RegionFiles | None
    flags: tuple[str, ...]

    @property
    def group(self) -> str:
        return GROUP_SEPARATOR.join(self.levels)

    @property
    def has_outlines(self) -> bool:
        """Whether its regions are drawn outlines, which are numbered separately in each image."""
        files = self.region_files
        return files is not None and files.regions.suffix.lower() in OUTLINE_SUFFIXES

    def load_region_map(self, reader: RegionReader | None = None) -> RegionMap | None:
        """Read its regions. A `reader`, which must have its region names, may cache the atlas."""
        if not (files := self.region_files):
            return None
        reader = reader or RegionReader(files.names)
        source = reader.resolve_source(files.regions, self.image.record.region_file_stems)
        image = self.image
        return reader.read_region_map(source, files.hemispheres, image.shape, image.voxel_um)


def normalize_text(text: str) -> str:
    """Return `text` in the Unicode form in which group names are compared."""
    return unicodedata.normalize("NFC", text)


def _get_levels(row: Row, group_columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(normalize_text(row.cells[column]) for column in group_columns)


def _find_region_files(image: StoredImage, sheet: SampleSheet, row: Row) -> RegionFiles | None:
    """Return the region files that `row` names, or else those that `image` was measured with."""
    stored = image.record.region_files
    atlas_path = sheet.resolve_path(row, "atlas")
    if not (atlas_path and (stored or atlas_path.exists() or not image.regions)):
        return stored
    if atlas_path.exists():
        atlas_path = RegionReader().resolve_source(atlas_path, image.record.region_file_stems)
    hemispheres = sheet.resolve_path(row, "hemispheres") or (stored and stored.hemispheres)
    return RegionFiles(
        atlas_path.resolve(), stored and stored.names, hemispheres and hemispheres.resolve()
    )


def _create_study_image(
    image: StoredImage, sheet: SampleSheet, row: Row, group_columns: Sequence[str]
) -> StudyImage:
    summary = image.summary
    return StudyImage(
        image=image,
        levels=_get_levels(row, group_columns),
        animal=row.cells.get("animal", ""),
        well=row.cells.get("well") or summary.get("well") or "",
        plate=row.cells.get("plate") or row.cells.get("folder") or "",
        region_files=_find_region_files(image, sheet, row),
        flags=tuple(filter(None, (summary.get("flags") or "").split("; "))),
    )


def _share_region_names(members: list[StudyImage], names_path: Path | None) -> list[StudyImage]:
    """Give `names_path` to every atlas. Without one, an unnamed atlas gets another's names."""
    stored_paths = {member.region_files.names for member in members if member.region_files}
    fallback_path = min((path for path in stored_paths if path and path.exists()), default=None)

    def update_names(member: StudyImage) -> StudyImage:
        if not (files := member.region_files) or (member.has_outlines and not names_path):
            return member
        path = names_path.resolve() if names_path else files.names or fallback_path
        return replace(member, region_files=files._replace(names=path))

    return list(map(update_names, members))


def _get_input_location(member: StudyImage) -> str:
    """Return the directory of the input, or the result directory if the input was an array."""
    return str(member.image.summary.get("folder") or member.image.directory.path)


def _assign_plates(members: list[StudyImage]) -> list[StudyImage]:
    """Distinguish plates by their stored names, and by input directories that repeat a site.

    Otherwise a well is one well, however its sites are spread over directories. An image without
    a site number is identified by its file name.
    """
    if len({member.image.summary.get("plate") for member in members}) > 1:
        members = [
            replace(member, plate=member.plate or member.image.summary.get("plate") or "")
            for member in members
        ]
    sites: dict[tuple[str, str], dict[str, set]] = defaultdict(lambda: defaultdict(set))
    for member in members:
        summary = member.image.summary
        if member.well:
            site = summary["image"] if summary.get("site") is None else summary["site"]
            sites[member.plate, member.well][_get_input_location(member)].add(
                (site, summary.get("time"))
            )
    overlaps = {
        (well, not first.isdisjoint(second))
        for (_, well), sites_by_location in sites.items()
        for first, second in combinations(sites_by_location.values(), 2)
    }
    if not any(has_overlap for _, has_overlap in overlaps):
        return members
    if split_wells := sorted(well for well, has_overlap in overlaps if not has_overlap):
        raise RancaError(
            f"the images are from several plates, and the sites of well {split_wells[0]} are in "
            "several directories: add a column plate to the sample sheet"
        )
    locations = sorted(set(map(_get_input_location, members)))
    names = [Path(location).name for location in locations]
    plates = {
        location: f"{name} {number}" if names.count(name) > 1 else name
        for number, (location, name) in enumerate(zip(locations, names, strict=True), 1)
    }
    return [
        replace(member, plate=f"{plates[_get_input_location(member)]} {member.plate}".strip())
        for member in members
    ]


def _check_no_duplicate_inputs(images: Sequence[StoredImage]) -> None:
    input_counts = Counter(
        (summary["image"], summary["folder"], image.record.item_suffix, summary.get("crop"))
        for image in images
        if (summary := image.summary)["folder"]
    )
    if duplicates := [name for (name, *_), count in input_counts.items() if count > 1]:
        raise RancaError(
            f"these results count the same images twice: {format_truncated_list(duplicates)}; "
            "pass only one result directory for each image"
        )


@dataclass(frozen=True, eq=False)
class Study:
    """The images to compare.

    Attributes:
        members: the included images.
        group_levels: each group's value in each group column, in the order of the sample sheet.
        controls: the marker controls that are in no group.
        notes: warnings about images and sheet rows that have no match.
    """

    members: list[StudyImage]
    group_levels: list[tuple[str, ...]]
    controls: list[StoredImage]
    notes: list[str]

    @classmethod
    def from_sample_sheet(
        cls,
        images: Sequence[StoredImage],
        sheet: SampleSheet,
        group_columns: Sequence[str],
        region_names: Path | None,
    ) -> Study:
        """Match each image to its row of the sample sheet.

        Args:
            images: the finished images of one or more result directories.
            sheet: the sample sheet.
            group_columns: the keys of the sheet's columns whose combinations are the groups.
            region_names: a structure table or tree that replaces the stored region names.

        Returns:
            The study of the images for which the sheet specifies a group.
        """
        _check_no_duplicate_inputs(images)
        rows = {image: sheet.find_row(image.summary) for image in images}
        members = [
            _create_study_image(image, sheet, row, group_columns)
            for image, row in rows.items()
            if row and all(_get_levels(row, group_columns))
        ]
        column_text = " or no ".join(group_columns)
        if not members:
            raise RancaError(
                f"{sheet.path} gives no {column_text} for any image, such as "
                f"{images[0].summary['image']}: check the sheet's image or well names"
            )
        matched_images = {member.image for member in members}
        unmatched_images = [image for image in images if image not in matched_images]
        matched_lines = {row.line for row in rows.values() if row}
        notes = []
        if unmatched_images:
            notes.append(
                f"these images are excluded, because the sample sheet gives them no {column_text}: "
                f"{format_truncated_list([image.name for image in unmatched_images])}"
            )
        if missing_rows := [row for row in sheet.rows if row.line not in matched_lines]:
            names = [
                f"{row.cells.get('image') or row.cells.get('well')} (line {row.line})"
                for row in missing_rows
            ]
            notes.append(
                "these rows of the sample sheet have no results, so they are missing from the "
                f"comparison: {format_truncated_list(names)}"
            )
        members = _assign_plates(_share_region_names(members, region_names))
        sheet_levels = dict.fromkeys(_get_levels(row, group_columns) for row in sheet.rows)
        controls = [image for image in unmatched_images if sheet.get_control_role(rows[image])]
        return cls(members, list(sheet_levels), controls, notes).select_members(members)

    def select_members(self, members: Sequence[StudyImage]) -> Study:
        """Return the study of `members`, sorted so that the order of the inputs has no effect."""
        present_levels = {member.levels for member in members}
        group_levels = [levels for levels in self.group_levels if levels in present_levels]
        members = natsorted(
            members, lambda member: (member.animal, member.plate, member.well, member.image.name)
        )
        return replace(self, members=members, group_levels=group_levels)

    @property
    def groups(self) -> list[str]:
        """The group names, in the order of the sample sheet."""
        return [GROUP_SEPARATOR.join(levels) for levels in self.group_levels]

    @cached_property
    def unit(self) -> str:
        """The experimental unit: "animal", "well", "volume", or otherwise "field"."""
        for unit in ("animal", "well"):
            missing = [member.image.name for member in self.members if not getattr(member, unit)]
            if not missing:
                return unit
            if len(missing) < len(self.members):
                raise RancaError(
                    f"the sample sheet gives no {unit} for {format_truncated_list(missing)}: "
                    f"fill in the column {unit} for every image"
                )
        return "volume" if all(member.image.shape[0] > 1 for member in self.members) else "field"

    def get_unit_name(self, member: StudyImage) -> str:
        """Return the name of the experimental unit that `member` belongs to."""
        if self.unit in ("animal", "well"):
            return member.animal or f"{member.plate} {member.well}".strip()
        record = member.image.record
        name = record.name.removesuffix(record.item_suffix) if self.is_time_series else record.name
        prefix = self._directory_prefixes.get(member.image.directory.path)
        return f"{prefix}/{name}" if prefix else name

    @cached_property
    def is_time_series(self) -> bool:
        return len({member.image.summary.get("time") for member in self.members}) > 1

    @cached_property
    def _directory_prefixes(self) -> dict[Path, str]:
        """A distinct name for each result directory, if image names alone are ambiguous."""
        if len({member.image.name for member in self.members}) == len(self.members):
            return {}
        paths = {member.image.directory.path for member in self.members}
        has_distinct_names = len({path.name for path in paths}) == len(paths)
        return {path: path.name if has_distinct_names else str(path) for path in paths}

    def _find_wells_in_several_directories(self) -> list[str]:
        locations = defaultdict(set)
        for member in self.members:
            locations[self.get_unit_name(member)].add(_get_input_location(member))
        return [name for name, paths in locations.items() if len(paths) > 1]

    def iter_design_notes(self, paired: bool) -> Iterator[str]:
        """Yield warnings about the units. Raise if `paired` is set and there are no pairs."""
        unit = self.unit
        if unit == "field":
            yield (
                "fields of view are not independent, so there are no intervals and no tests: "
                "add a column well or animal to the sample sheet"
            )
        if unit == "well" and (wells := self._find_wells_in_several_directories()):
            yield (
                "these wells have images in several directories, and each counts as one well: "
                f"{format_truncated_list(wells)}; if they are on different plates, add a column "
                "plate to the sample sheet"
            )
        memberships = dict.fromkeys(
            (member.group, self.get_unit_name(member)) for member in self.members
        )
        group_counts = Counter(name for _, name in memberships)
        shared_units = [name for name, count in group_counts.items() if count > 1]
        if paired and not shared_units:
            raise RancaError(
                f"--paired needs the same {unit} in two groups, but each is in only one: "
                "remove --paired, or correct the sample sheet"
            )
        if shared_units and not paired:
            yield (
                f"these names occur in more than one group, and count as a different {unit} in "
                f"each: {format_truncated_list(shared_units)}; pass --paired if they are the same"
            )
        group_sizes = Counter(group for group, _ in memberships)
        if single_unit_groups := [group for group in self.groups if group_sizes[group] < 2]:
            yield (
                f"these groups have only one {unit}, so they have no interval and no test: "
                f"{format_truncated_list(single_unit_groups)}"
            )
