"""What a result directory stores about each image: its input, its settings and its outputs."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecord
from ranca_jax.config import Precision
from ranca_jax.errors import RancaError, format_error
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.atomic import UnsupportedVersionError, atomic_write, read_versioned_json
from ranca_jax.io.inputs import InputOrigin
from ranca_jax.io.urls import is_url, parse_location
from ranca_jax.measurement.marker_thresholds import MarkerRule
from ranca_jax.migrations.records import migrate_record
from ranca_jax.results.manifest import STORED_MODEL_CONFIG, OutputChecksum, fingerprint_output

FORMAT_VERSION = 2
RECORD_SUFFIX = ".record.json"


class BlockPlan(BaseModel):
    """How an image's stored blocks were computed, so that a resumed run computes the rest alike."""

    model_config = STORED_MODEL_CONFIG

    header: ImageHeader
    layout: Layout
    method_version: Annotated[int, Field(alias="method")] = 0  # 0 for imported labels
    precision: Precision | None = None
    calibration: Calibration | None = None
    calibration_reads: Annotated[list[ReadRecord], Field(alias="readings")] = []
    label_file_digest: Annotated[str | None, Field(alias="labels")] = None  # for imported labels

    def dump_block_settings(self) -> dict[str, Any]:
        """Return the fields that determine the content of the blocks."""
        return self.model_dump(exclude={"calibration_reads"})


class RegionFiles(NamedTuple):
    regions: Path
    names: Path | None
    hemispheres: Path | None


class ImageRecord(BaseModel):
    """The stored state of one image item. Only `ImageState` modifies it."""

    model_config = STORED_MODEL_CONFIG

    format_version: int = FORMAT_VERSION
    name: str
    # The input's path relative to the result directory; for an array, its name.
    relative_input_path: Annotated[str, Field(alias="source")]
    # Used if the result directory has moved and the input has not.
    absolute_input_path: Annotated[str, Field(alias="location")] = ""
    origin: InputOrigin = InputOrigin()
    item_suffix: Annotated[str, Field(alias="frame")]
    settings: dict[str, Any]
    # The input's stat fingerprint when the blocks were last checked against it.
    input_fingerprint: Annotated[str | None, Field(alias="stamp")] = None
    plan: BlockPlan | None = None
    marker_rules: Annotated[list[MarkerRule], Field(alias="rules")] = []
    region_files: RegionFiles | None = None  # None if the regions were arrays
    # The columns that the sample sheet added to the summary.
    sample_columns: Annotated[dict[str, str], Field(alias="sample")] = {}
    outputs: dict[str, OutputChecksum] = {}
    # Outputs that an interrupted run may or may not have moved to their final paths.
    pending_outputs: Annotated[dict[str, OutputChecksum], Field(alias="pending")] = {}
    summary: dict[str, Any] | None = None  # its row of summary.csv; None unless it is up to date
    report_data: Annotated[dict[str, Any], Field(alias="exhibits")] = {}

    # Only `migrate_record` gives these three fields a value.
    # A hash of the input's file names, sizes and times, in place of `input_fingerprint`.
    listing_fingerprint: Annotated[str | None, Field(alias="old_stamp")] = None
    unresumable_reason: Annotated[str, Field(exclude=True)] = ""
    # Settings whose stored values show only whether they were set.
    incomparable_settings: Annotated[tuple[str, ...], Field(exclude=True)] = ()

    @property
    def is_array(self) -> bool:
        return self.origin.kind == "array"

    @property
    def input_filename(self) -> str:
        return Path(self.relative_input_path).name

    @property
    def region_file_stems(self) -> list[str]:
        """The names that this image's file may have in a directory of region files."""
        return [self.name, Path(self.input_filename).stem.removesuffix(".ome"), self.input_filename]

    @property
    def checksums(self) -> dict[str, list[OutputChecksum]]:
        """The checksums of each written or pending output, by file name."""
        tables = (self.outputs, self.pending_outputs)
        return {
            name: [table[name] for table in tables if name in table]
            for name in self.outputs | self.pending_outputs
        }

    def find_input_path(self, result_path: Path) -> Path:
        """Return the input's relative path, resolved, unless only its absolute path exists."""
        if is_url(self.relative_input_path):
            return parse_location(self.relative_input_path)
        relative_path = result_path / self.relative_input_path
        candidates = [
            relative_path.parent.resolve() / self.input_filename,
            Path(self.absolute_input_path or relative_path),
        ]
        return next((path for path in candidates if self.has_input_at(path)), candidates[0])

    def has_input_at(self, path: Path) -> bool:
        return self.origin.list_files(path)[0].exists()


def read_record(path: Path) -> ImageRecord:
    """Read a record that this release or an earlier one wrote."""
    try:
        content = read_versioned_json(path, FORMAT_VERSION)
        return ImageRecord(**migrate_record(content, path, fingerprint_output))
    except UnsupportedVersionError:
        raise
    except (RancaError, ValueError, KeyError, TypeError) as error:
        raise RancaError(
            f"{path} is damaged ({format_error(error)[-80:]}): delete it and pass --overwrite to "
            "compute that image's results again, or choose another output directory"
        ) from error


def write_record(path: Path, record: ImageRecord) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(record.model_dump(mode="json")), encoding="utf-8")
