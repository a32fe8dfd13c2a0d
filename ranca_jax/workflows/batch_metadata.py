"""Find the sample sheet row and the regions of each image in a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.sample_sheet import SampleSheet, read_sample_sheet
from ranca_jax.io.tables import Row
from ranca_jax.measurement.regions import RegionMap
from ranca_jax.options import Options
from ranca_jax.results.records import ImageRecord, RegionFiles


class RegionSources(NamedTuple):
    """Each field is a path, an array or None."""

    regions: Any
    hemispheres: Any


@dataclass(frozen=True)
class BatchMetadata:
    """In each method, `identity` holds the summary columns that identify an image."""

    options: Options
    sheet: SampleSheet | None
    region_reader: RegionReader

    @classmethod
    def from_options(cls, options: Options) -> Self:
        sheet = read_sample_sheet(options.samples) if options.samples else None
        return cls(options, sheet, RegionReader(options.region_names))

    def find_row(self, identity: Mapping[str, Any]) -> Row | None:
        return self.sheet.find_row(identity) if self.sheet else None

    def get_control_role(self, identity: Mapping[str, Any]) -> int:
        return self.sheet.get_control_role(self.find_row(identity)) if self.sheet else 0

    def find_region_sources(
        self, identity: Mapping[str, Any], record: ImageRecord
    ) -> RegionSources:
        """Return an image's regions. A path in the sample sheet overrides the option."""
        regions = self.options.regions
        hemispheres = self.options.hemispheres
        if self.sheet:
            row = self.sheet.find_row(identity)
            regions = self.sheet.resolve_path(row, "atlas") or regions
            hemispheres = self.sheet.resolve_path(row, "hemispheres") or hemispheres
        regions = self.region_reader.resolve_source(regions, record.region_file_stems)
        return RegionSources(regions, hemispheres)

    def read_region_map(self, sources: RegionSources, header: ImageHeader) -> RegionMap | None:
        if sources.regions is None:
            return None
        return self.region_reader.read_region_map(
            sources.regions, sources.hemispheres, header.shape, header.voxel_um
        )

    def get_region_files(self, sources: RegionSources) -> RegionFiles | None:
        """Return the resolved paths to store in a record, or None if the regions are not a file."""
        regions, names, hemispheres = (
            source.resolve() if isinstance(source, Path) else None
            for source in (sources.regions, self.options.region_names, sources.hemispheres)
        )
        return RegionFiles(regions, names, hemispheres) if regions else None
