"""The settings and tasks of one run over many images, for `segment_files` and `measure`.

`intake` creates the tasks, `batch_runner` schedules them, `batch_metadata` finds each image's
sample sheet row and regions, and `batch_outputs` writes each image's outputs.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranca_jax.blockwise.executors import ExecutorPool
from ranca_jax.errors import RancaError
from ranca_jax.io.fingerprints import compute_array_digest, compute_file_digest
from ranca_jax.options import Options
from ranca_jax.progress import ProgressCallback
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.failures import Failure
from ranca_jax.workflows.batch_metadata import BatchMetadata
from ranca_jax.workflows.image_processor import ItemProvider

# The options whose values may be paths.
FILE_OPTIONS = ("regions", "region_names", "hemispheres", "samples", "tiles")


class ImageTask(NamedTuple):
    name: str
    identity: dict[str, Any]  # the summary columns that identify the image
    shape: tuple[int, ...]
    options: Options
    provider: ItemProvider
    notes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    acquisition_key: str = ""  # equal within a plate, movie or slide; "" when measuring again
    precision: str | None = None  # that of the stored nuclei, when measuring again


@dataclass(eq=False)
class Batch:
    """What all images of a run share."""

    directory: ResultDirectory
    options: Options
    settings: dict[str, Any]  # stored in each record
    executors: ExecutorPool
    overwrite: bool
    progress: ProgressCallback
    input_paths: Set[Path] = frozenset()  # no output may replace these
    input_files: Set[Path] = frozenset()  # the image files, as the manifest names them
    failures: set[Failure] = field(default_factory=set)

    @cached_property
    def metadata(self) -> BatchMetadata:
        return BatchMetadata.from_options(self.options)

    def check_preconditions(self) -> None:
        """Raise before any work starts, on an error that would affect every image."""
        self.directory.check_summary_replaceable(self.overwrite)
        _ = self.metadata  # reads the sample sheet
        self.executors.check_scheduler()


def serialize_file_option(value: Any) -> Any:
    """Return a JSON value that changes with the content of a file, an array or a mapping."""
    if isinstance(value, Path):
        if not value.exists():
            raise RancaError(f"{value} does not exist")
        return f"{value.name} {compute_file_digest(value)[:16]}"
    if isinstance(value, str):
        return value
    if hasattr(value, "shape"):
        return f"array {compute_array_digest(np.asarray(value))[:16]}"
    return value and {str(region_id): name for region_id, name in value.items()}


def serialize_options(options: Options) -> dict[str, Any]:
    """Return the options as they are stored in a record's settings."""
    return options.model_dump(mode="json", exclude={*FILE_OPTIONS}) | {
        name: serialize_file_option(getattr(options, name)) for name in FILE_OPTIONS
    }
