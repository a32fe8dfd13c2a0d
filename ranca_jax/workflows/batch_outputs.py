"""Write one image's outputs, and store its summary row and report data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from ranca_jax.blockwise.input_image import ImageHeader, get_crop_box, is_large
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.geometry import ceil_div, get_box_shape
from ranca_jax.io.image_source import CoordinateTransform
from ranca_jax.io.names import get_well_columns
from ranca_jax.io.write.output import Output, OutputRequest, WriteContext, get_requested_outputs
from ranca_jax.options import FILTER_OPTIONS, MEASUREMENT_OPTIONS
from ranca_jax.report.conditions import find_conditions
from ranca_jax.report.data import build_report_data
from ranca_jax.report.page import MAX_DETAILED_IMAGES
from ranca_jax.report.tiles import count_across_seams
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.workflows.batch import Batch, ImageTask, serialize_file_option
from ranca_jax.workflows.batch_metadata import RegionSources
from ranca_jax.workflows.image_processor import ImageProcessor, compute_cache_key
from ranca_jax.workflows.summary import build_summary_row

# The report details this many evenly spaced images of a batch, and as many flagged ones.
_DETAILED_IMAGE_COUNT = 8
_ANNOTATION_COLUMNS = ("name", "image", "plate", "well", "site", "time")
_UNLISTED_NOTE = "the sample sheet has no row for this image"


def list_outputs(
    processor: ImageProcessor, header: ImageHeader, region_sources: RegionSources
) -> list[Output]:
    """Return the outputs that an image's options, size and regions call for."""
    options = processor.options
    fits_in_memory = not is_large(get_box_shape(get_crop_box(processor.shape, options)))
    uses_chunked_formats = not fits_in_memory or bool(
        options.block or processor.executors.scheduler or header.placement
    )
    has_regions = region_sources.regions is not None
    return get_requested_outputs(
        OutputRequest(options, processor.shape, fits_in_memory, uses_chunked_formats, has_regions)
    )


def _compute_output_transform(result: SegmentationResult) -> CoordinateTransform:
    """Return the physical coordinates of the segmented box. --voxel-size overrides the input's."""
    header = result.header
    transform = header.placement
    if result.options.voxel_size or not transform:
        unit = "micrometer" if header.voxel_um else None
        transform = CoordinateTransform(header.voxel_um or (1.0,) * 3, (0.0,) * 3, (unit,) * 3)
    offset = np.multiply(transform.scale, result.unfiltered_nuclei.layout.origin)
    return transform._replace(translation=tuple(np.add(transform.translation, offset).tolist()))


def _map_with_progress(
    processor: ImageProcessor,
    title: str,
    function: Callable[[Any, int], Any],
    shared: Any,
    indices: Sequence[int],
) -> None:
    for done_count, _ in enumerate(processor.executor.map(function, shared, indices), 1):
        processor.progress(title, done_count, len(indices))


def _list_preserved_outputs(processor: ImageProcessor) -> set[str]:
    """Return the files that remeasuring cannot recreate: probabilities, and corrected labels."""
    if not processor.is_remeasuring:
        return set()
    image = processor.stored_image
    plan = image.record.plan
    names = {
        name for name in image.record.outputs if "_probabilities" in name.removeprefix(image.name)
    }
    label_path = image.label_path if plan and plan.label_file_digest else None
    if label_path and not image.is_output_unmodified(label_path):
        names.add(label_path.name)
    return names


@dataclass(frozen=True)
class ResultWriter:
    """Finishes the images of a batch, from any thread."""

    batch: Batch
    tasks: Sequence[ImageTask]
    _flagged_counter: Iterator[int] = field(default_factory=count)

    def write_result(
        self,
        task_index: int,
        processor: ImageProcessor,
        publisher: OutputPublisher,
        result: SegmentationResult,
    ) -> dict[str, Any]:
        """Publish an image's outputs, mark it as finished, and return its summary row."""
        task = self.tasks[task_index]
        state = processor.state
        metadata = self.batch.metadata
        header = result.header
        region_sources = metadata.find_region_sources(task.identity, state.record)
        result = replace(result, regions=metadata.read_region_map(region_sources, header))
        keyed_outputs = self._list_keyed_outputs(processor, result, region_sources)
        summary, sample_columns = self._build_summary(task, result, processor)
        filter_settings = [self.batch.settings[name] for name in FILTER_OPTIONS]
        report_data = build_report_data(
            result,
            lambda: processor.input_image.sources,
            self._select_for_details(task_index, result, bool(summary["flags"])),
            compute_cache_key(processor.nuclei_key, filter_settings),
            state.record.report_data,
        )
        report_data |= count_across_seams(result, state.record.origin.mosaic)
        context = WriteContext(
            header.voxel_um,
            _compute_output_transform(result),
            header.time,
            partial(_map_with_progress, processor),
            task.identity.get("time_s"),
            {
                name: str(summary[name])
                for name in (*_ANNOTATION_COLUMNS, *sample_columns)
                if summary.get(name) not in (None, "")
            },
        )
        publisher.publish(keyed_outputs, _list_preserved_outputs(processor), result, context)
        output_settings = task.options.model_dump(mode="json", include={"outlines", "labels"})
        state.update_settings(self.batch.settings | output_settings)
        state.set_option_paths(self.batch.options)
        state.finish(
            summary=summary,
            sample_columns=sample_columns,
            report_data=report_data,
            marker_rules=result.marker_rules,
            region_files=metadata.get_region_files(region_sources),
        )
        processor.remove_temporary_files()
        return summary

    def _list_keyed_outputs(
        self, processor: ImageProcessor, result: SegmentationResult, region_sources: RegionSources
    ) -> list[tuple[Output, str]]:
        """Return each requested output, with a cache key of everything that it depends on."""
        # The settings cover the sample sheet's own content, but not the files that it names.
        sheet_files = (
            list(map(serialize_file_option, region_sources)) if self.batch.metadata.sheet else None
        )
        measurement_parts: list[Any] = [processor.markers_key, result.marker_rules, sheet_files]
        # Without foci and ratios, the keys equal those of release 0.2.0.
        if result.spots or result.outside_levels:
            digests = [spots.content_digest for spots in result.spots]
            measurement_parts += [digests, result.spot_rules, result.outside_levels]
        ignored_names = {"anndata"} if result.spots else {"anndata", "spots"}

        def compute_output_key(output: Output) -> str:
            return compute_cache_key(
                processor.nuclei_key,
                {name: self.batch.settings[name] for name in output.option_names - ignored_names},
                measurement_parts if output.option_names == MEASUREMENT_OPTIONS else None,
            )

        outputs = list_outputs(processor, result.header, region_sources)
        return [(output, compute_output_key(output)) for output in outputs]

    def _build_summary(
        self, task: ImageTask, result: SegmentationResult, processor: ImageProcessor
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the summary row, and those of its columns that come from the sample sheet."""
        record = processor.state.record
        sheet_row = self.batch.metadata.find_row(task.identity)
        is_unlisted = self.batch.metadata.sheet and not sheet_row
        notes = [*task.notes, _UNLISTED_NOTE] if is_unlisted else task.notes
        cells = dict(sheet_row.cells) if sheet_row else {}
        cells.pop("image", None)
        if cells.get("folder") == cells.get("plate"):
            cells.pop("folder", None)
        identity = dict(task.identity)
        if well := cells.pop("well", ""):
            identity |= get_well_columns(well)
        if plate := cells.pop("plate", ""):
            identity["plate"] = plate
        model_hash = record.settings.get("model")
        # Corrected labels are imported without a precision, but still come from the same networks.
        precision = (record.plan and record.plan.precision) or task.precision
        summary = build_summary_row(
            result,
            identity,
            model_hash,
            precision,
            task.flags,
            notes,
            lambda: processor.input_image.sources,
        )
        sample_columns = {
            f"sample_{name}" if name in summary else name: cell for name, cell in cells.items()
        }
        if plate:
            sample_columns["plate"] = plate
        return summary | sample_columns, sample_columns

    @cached_property
    def _condition_example_indices(self) -> set[int]:
        """The index of the first task of each condition in the sample sheet."""
        rows = (self.batch.metadata.find_row(task.identity) for task in self.tasks)
        conditions = find_conditions([row.cells if row else {} for row in rows])
        return set(map(conditions.index, set(conditions)))

    def _select_for_details(
        self, task_index: int, result: SegmentationResult, is_flagged: bool
    ) -> bool:
        """Return whether the report shows this image's overlays, and count it if it is flagged."""
        return (
            task_index % ceil_div(len(self.tasks), _DETAILED_IMAGE_COUNT) == 0
            or task_index in self._condition_example_indices
            or (result.regions is not None and len(self.tasks) <= MAX_DETAILED_IMAGES)
            or (is_flagged and next(self._flagged_counter) < _DETAILED_IMAGE_COUNT)
        )
