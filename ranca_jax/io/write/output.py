"""The interface of an output file.

Every module of this package that defines a list `OUTPUTS` registers those outputs for all runs.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ranca_jax.geometry import Box
from ranca_jax.io.image_source import CoordinateTransform
from ranca_jax.measurement.nuclei import Columns, Spacing
from ranca_jax.options import Options
from ranca_jax.run_length import RunLengthLabels


class OutputRequest(NamedTuple):
    """The values that select an image's outputs. All are known before segmentation.

    Attributes:
        options: The options of the run.
        shape: The (z, y, x) shape of the uncropped image, in voxels.
        fits_in_memory: Whether the image is small enough for TIFF and CSV outputs.
        uses_chunked_formats: Whether the image gets OME-Zarr and Parquet outputs.
        has_regions: Whether nuclei are counted by region.
    """

    options: Options
    shape: tuple[int, ...]
    fits_in_memory: bool
    uses_chunked_formats: bool
    has_regions: bool


class LabelImage(Protocol):
    """A label image that is rasterized on demand. Boxes are relative to the crop box."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The (z, y, x) shape, in voxels."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The spacing, in voxels, of the grid of boxes that are cheapest to rasterize."""

    @property
    def id_dtype(self) -> type:
        """An unsigned integer type that can represent every label id."""

    def may_have_labels(self, box: Box) -> bool:
        """Return False only if `box` contains no label."""

    def create_rasterizer(self, outer_box: Box) -> Callable[[Box, type], np.ndarray]:
        """Return a function from a box inside `outer_box`, and a dtype, to that box's labels."""

    def rasterize(self) -> np.ndarray:
        """Return the full (z, y, x) label array."""


class ProbabilityMaps(Protocol):
    """The foreground and nucleus probabilities of an image, stored by block."""

    def __len__(self) -> int:
        """Return the number of blocks."""

    def iter_slabs(self, index: int) -> Iterator[tuple[Box, np.ndarray]]:
        """Yield the box and the (2, z, y, x) uint8 array of each slab of block `index`."""


class ImageResults(Protocol):
    """The results of one image, as the writers read them."""

    @property
    def nuclei(self) -> LabelImage: ...

    @property
    def cells(self) -> LabelImage: ...

    @property
    def probabilities(self) -> ProbabilityMaps: ...

    def iter_tables(self) -> Iterator[Columns]:
        """Yield the table of nuclei, one block at a time."""

    def iter_tables_with_runs(self) -> Iterator[tuple[Columns, RunLengthLabels]]:
        """Yield each block's table together with its run-length encoded labels."""

    @property
    def spot_channels(self) -> list[str]: ...

    def iter_spot_tables(self, index: int) -> Iterator[Columns]:
        """Yield the table of the foci in `spot_channels[index]`, one block at a time."""

    def get_region_rows(self) -> list[dict[str, Any]]:
        """Return the rows of the table of regions."""


class WriteContext(NamedTuple):
    """The metadata and the task executor that a writer needs in addition to the results.

    Attributes:
        voxel_um: The (z, y, x) voxel size in micrometres, or None if it is unknown.
        placement: The transform from the written crop's voxels to physical coordinates.
        time_index: The zero-based time point, or None if the image has no time axis.
        map_tasks: `map_tasks(title, task, shared, indices)` calls `task(shared, index)` for each
            index on the workers, and reports progress under `title`.
        time_s: The seconds since the first time point, or None if they are unknown.
        image_annotations: The image's `name`, its well and time, and its sample sheet columns.
    """

    voxel_um: Spacing | None
    placement: CoordinateTransform
    time_index: int | None
    map_tasks: Callable[[str, Callable[[Any, int], Any], Any, Sequence[int]], None]
    time_s: float | None = None
    image_annotations: Mapping[str, str] = {}


class Output(NamedTuple):
    """One type of output file.

    Attributes:
        suffix: The text that follows the image's name in the file name.
        is_requested: Returns a true value if the request includes this output. It raises
            `RancaError` if the output is requested but cannot be written for the image.
        write: Writes to a temporary path, which may hold partial data from a killed run.
        option_names: The measurement options on which the file's content depends.
    """

    suffix: str
    is_requested: Callable[[OutputRequest], Any]
    write: Callable[[Path, ImageResults, WriteContext], None]
    option_names: Set[str]


@cache
def _discover_outputs() -> list[Output]:
    modules = (
        importlib.import_module(f"{__package__}.{module_info.name}")
        for module_info in pkgutil.iter_modules([str(Path(__file__).parent)])
    )
    return [output for module in modules for output in getattr(module, "OUTPUTS", ())]


def get_requested_outputs(request: OutputRequest) -> list[Output]:
    """Return the registered outputs that `request` includes.

    Raises:
        RancaError: If a requested output cannot be written for the image.
    """
    return [output for output in _discover_outputs() if output.is_requested(request)]


def assemble_probabilities(probabilities: ProbabilityMaps, shape: Iterable[int]) -> np.ndarray:
    """Copy the slabs of all blocks into one array.

    Args:
        probabilities: The stored probability maps.
        shape: The (z, y, x) shape of the cropped image, in voxels.

    Returns:
        A (2, z, y, x) uint8 array of the foreground and nucleus probabilities, from 0 to 255.
    """
    assembled = np.zeros((2, *shape), np.uint8)
    for block_index in range(len(probabilities)):
        for box, slab in probabilities.iter_slabs(block_index):
            assembled[:, *box] = slab
    return assembled
