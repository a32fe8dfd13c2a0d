"""Schedule the images of a batch, collect their failures, and pool their marker thresholds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from ranca_jax.blockwise.executors import ThreadExecutor
from ranca_jax.blockwise.hardware import get_default_thread_count
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.store import DiskStore
from ranca_jax.errors import IncompleteBatchError, RancaError, format_error
from ranca_jax.io.urls import parse_location
from ranca_jax.io.write.output import Output
from ranca_jax.progress import ignore_progress
from ranca_jax.report.page import render_report
from ranca_jax.results.failures import Attempt, Failure
from ranca_jax.results.image_state import ImageState
from ranca_jax.results.publishing import OutputPublisher
from ranca_jax.results.stored import StoredImage
from ranca_jax.results.time_stacks import write_time_stacks
from ranca_jax.workflows.batch import Batch, ImageTask
from ranca_jax.workflows.batch_outputs import ResultWriter, list_outputs
from ranca_jax.workflows.image_processor import ImageProcessor, is_small_image
from ranca_jax.workflows.intake import check_item_size
from ranca_jax.workflows.pooled_rules import (
    PooledRules,
    estimate_pooled_rules,
    get_given_rules,
    needs_pooled_rules,
)

# Brings an image's stored nuclei up to date. It returns None to leave the results as they are.
NucleusUpdater = Callable[
    [ImageProcessor, OutputPublisher, Sequence[Output]], SegmentationResult | None
]


class _DeferredResult(NamedTuple):
    """An image whose outputs wait for the marker thresholds, which depend on all images."""

    result: SegmentationResult
    nuclei_key: str
    markers_key: str
    stores: list[DiskStore]


def run_batch(
    batch: Batch, tasks: Sequence[ImageTask], update_nuclei: NucleusUpdater
) -> list[dict[str, Any]]:
    """Process every task, write the summary and the report, and return the tasks' summary rows.

    Raises:
        IncompleteBatchError: if any input failed, once the others are finished.
    """
    sheet = batch.metadata.sheet
    if sheet and tasks and not any(sheet.find_row(task.identity) for task in tasks):
        raise RancaError(
            f"the sample sheet {sheet.path} has no row for any of the images: its column `image` "
            f"or `well` must name them, such as {tasks[0].identity['image']}"
        )
    runner = _BatchRunner(batch, tasks, update_nuclei, ResultWriter(batch, tasks))
    try:
        runner.process_tasks()
    finally:
        image_names = {task.name for task in tasks}
        attempt = Attempt(batch.input_files, image_names, batch.failures, batch.overwrite)
        batch.directory.write_summary(render_report, attempt, batch.overwrite)
    if any(task.identity.get("time") is not None for task in tasks):
        write_time_stacks(batch.directory, batch.overwrite)
    rows = [runner.rows[index] for index in sorted(runner.rows)]
    if batch.failures:
        raise IncompleteBatchError(sorted({failure.message for failure in batch.failures}), rows)
    return rows


@dataclass(frozen=True)
class _BatchRunner:
    batch: Batch
    tasks: Sequence[ImageTask]
    update_nuclei: NucleusUpdater
    writer: ResultWriter
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)  # by task index
    deferred: dict[int, _DeferredResult] = field(default_factory=dict)  # by task index
    outside_levels: list[Any] = field(default_factory=list)  # the items of every image

    def process_tasks(self) -> None:
        self._map_tasks("images", self._process_image, None, range(len(self.tasks)))
        if self.deferred:
            rules = self._estimate_rules()
            self._map_tasks("calls", self._finish_deferred_image, rules, list(self.deferred))

    def _is_small(self, index: int) -> bool:
        task = self.tasks[index]
        return is_small_image(task.shape, task.options, self.batch.executors)

    def _map_tasks(
        self, title: str, function: Callable[[Any, int], None], shared: Any, indices: Sequence[int]
    ) -> None:
        """Run large images one at a time: each uses all cores, and two might exceed the memory."""
        small_indices = sorted(filter(self._is_small, indices))
        large_indices = [index for index in indices if not self._is_small(index)]
        completions = chain(
            ThreadExecutor(get_default_thread_count()).map(function, shared, small_indices),
            ThreadExecutor().map(function, shared, large_indices),
        )
        for done_count, _ in enumerate(completions, 1):
            self.batch.progress(title, done_count, len(indices))

    @contextmanager
    def _open_image(self, index: int) -> Iterator[tuple[ImageProcessor, OutputPublisher]]:
        """Lock a task's image. An error in the body is recorded, and the batch continues."""
        batch = self.batch
        task = self.tasks[index]
        is_concurrent = self._is_small(index) and len(self.tasks) > 1
        progress = ignore_progress if is_concurrent else batch.progress
        try:
            with ImageState.lock(batch.directory, task.name) as state:
                processor = ImageProcessor(
                    state, task.options, task.shape, task.provider, batch.executors, progress
                )
                yield processor, OutputPublisher(state, batch.input_paths, batch.overwrite)
        except (RancaError, OSError, MemoryError) as error:
            image_path = parse_location(task.identity["folder"] or "") / task.identity["image"]
            files = () if isinstance(task.provider, StoredImage) else task.provider.input.files
            message = f"{image_path}: {format_error(error)}"
            batch.failures.add(Failure(message, str(files[0]) if files else "", task.name))

    def _process_image(self, _: None, index: int) -> None:
        metadata = self.batch.metadata
        with self._open_image(index) as (processor, publisher):
            state = processor.state
            previous_fingerprint = state.record.input_fingerprint
            if not processor.is_remeasuring:
                check_item_size(processor.provider.image_item, processor.options)
            header = processor.header
            region_sources = metadata.find_region_sources(self.tasks[index].identity, state.record)
            outputs = list_outputs(processor, header, region_sources)
            metadata.read_region_map(region_sources, header)  # bad regions fail before the long job
            result = self.update_nuclei(processor, publisher, outputs)
            if result is None:
                self.rows[index] = state.record.summary or {}
                return
            trust_stored = state.matches_input(previous_fingerprint)
            result = processor.measure_markers(result, trust_stored)
            result = processor.find_spots(result, trust_stored)
            self.outside_levels.extend(result.own_outside_levels.items())
            if not needs_pooled_rules(result):
                result = get_given_rules(result.options).apply(result)
                self.rows[index] = self.writer.write_result(index, processor, publisher, result)
            else:
                state.save()
                processor.clear_block_caches()
                stores = list(processor.stores.values())
                self.deferred[index] = _DeferredResult(
                    result, processor.nuclei_key, processor.markers_key, stores
                )

    def _finish_deferred_image(self, rules: PooledRules, index: int) -> None:
        with self._open_image(index) as (processor, publisher):
            result, processor.nuclei_key, processor.markers_key, stores = self.deferred[index]
            try:
                for store in stores:  # the outputs and figures read each block many times
                    store.fill_cache()
                result = rules.apply(result)
                self.rows[index] = self.writer.write_result(index, processor, publisher, result)
            finally:
                for store in stores:
                    store.clear_cache()

    def _estimate_rules(self) -> PooledRules:
        indices = sorted(self.deferred, key=lambda index: self.tasks[index].name)
        return estimate_pooled_rules(
            [self.deferred[index].result for index in indices],
            [self.batch.metadata.get_control_role(self.tasks[index].identity) for index in indices],
            self.outside_levels,
        )
