"""The batches of each step: built in this process on a CPU, prefetched by workers otherwise."""

import os
import pickle
import zlib
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import jax
import numpy as np

from ranca_jax.blockwise.hardware import get_core_count
from ranca_jax.geometry import ceil_div
from ranca_jax.model import Model, get_backbone_config
from ranca_jax.process_setup import configure_process, retain_large_allocations
from ranca_jax.training.config import Schedule, TrainConfig
from ranca_jax.training.image_pool import ImagePool, build_pool, split_batch_size
from ranca_jax.training.patches import Batch, PatchSampler, iter_patch_batches
from ranca_jax.training.phases import NetworkTrainingSpec
from ranca_jax.training.samples import Sample

_PREFETCH_STEPS = 4  # per worker


def derive_seed(config: TrainConfig, spec: NetworkTrainingSpec, pool_number: int) -> int:
    """Return a 31-bit seed that depends on the run's seed, the network and `pool_number`."""
    return zlib.crc32(f"{config.seed} {spec.name} {pool_number}".encode()) >> 1


@dataclass(frozen=True)
class BatchLoader:
    """Maps a step to its batches. They depend only on the seed and the step, so resuming is exact.

    Steps are assigned round-robin to `schedule.pools` shards. Each shard has its own image pool,
    which it regenerates every `config.round_steps` of its steps.
    """

    config: TrainConfig
    specs: Sequence[NetworkTrainingSpec]
    schedule: Schedule
    samples: Sequence[Sample]
    model: Model
    _shard_iterators: dict[int, list[Iterator[Batch]]] = field(default_factory=dict)

    def _iter_shard(
        self, spec: NetworkTrainingSpec, shard_index: int, start_step: int
    ) -> Iterator[Batch]:
        """Yield one shard's batches from `start_step`, which counts only that shard's steps."""
        config = self.config
        schedule = self.schedule
        round_steps = config.round_steps
        backbone = get_backbone_config(config.model, spec.name)
        batch_sizes = split_batch_size(self.samples, spec, config, schedule.batch)
        step_count = len(range(shard_index, schedule.steps, schedule.pools))
        round_count = ceil_div(step_count, round_steps)

        def build_round_pool(round_index: int) -> tuple[ImagePool, int]:
            seed = derive_seed(config, spec, round_index * schedule.pools + shard_index)
            rng = np.random.default_rng(seed)
            # Pool images have many shapes, and an accelerator is slow to compile for each.
            with jax.default_device(jax.devices("cpu")[0]):
                return build_pool(rng, self.samples, spec, config, self.model), seed

        with ThreadPoolExecutor(1) as executor:
            next_pool = executor.submit(build_round_pool, start_step // round_steps)
            for round_index in range(start_step // round_steps, round_count):
                pool, seed = next_pool.result()
                if round_index + 1 < round_count:
                    next_pool = executor.submit(build_round_pool, round_index + 1)
                offset = round_index * round_steps
                steps = slice(max(start_step - offset, 0), min(step_count - offset, round_steps))
                iterators = [
                    iter_patch_batches(
                        PatchSampler(pool[is_3d], backbone, schedule.patch_px, seed, is_3d),
                        config.patches or round_steps * batch_size,
                        batch_size,
                        steps,
                    )
                    for is_3d, batch_size in batch_sizes.items()
                ]
                yield from map(list, zip(*iterators, strict=True))

    def __call__(self, step: int) -> list[Batch]:
        """Return one batch for each spec. The steps of a shard must be requested in order."""
        shard_step, shard_index = divmod(step, self.schedule.pools)
        if shard_index not in self._shard_iterators:
            self._shard_iterators[shard_index] = [
                self._iter_shard(spec, shard_index, shard_step) for spec in self.specs
            ]
        return [next(iterator) for iterator in self._shard_iterators[shard_index]]


class _MemoryMappedLoader:
    """A `BatchLoader` whose arrays are in a file, so that all workers map one copy of them."""

    def __init__(self, loader: BatchLoader, directory: Path) -> None:
        for sample in loader.samples:
            # Fill the cached properties now, or each worker would compute them.
            _ = sample.typical_diameter_px, sample.nucleus_depth_planes
        buffers: list[pickle.PickleBuffer] = []
        pickled_loader = pickle.dumps(loader, protocol=5, buffer_callback=buffers.append)
        self._directory = directory
        byte_ranges = []
        alignment = np.dtype(np.complex128).itemsize
        with (directory / "arrays").open("wb") as file:
            for buffer in buffers:
                byte_ranges.append((file.tell(), file.tell() + file.write(buffer.raw())))
                file.write(bytes(alignment - file.tell() % alignment))
        (directory / "loader").write_bytes(pickle.dumps((pickled_loader, byte_ranges)))

    @cached_property
    def _loader(self) -> BatchLoader:
        pickled_loader, byte_ranges = pickle.loads((self._directory / "loader").read_bytes())
        arrays = np.memmap(self._directory / "arrays", mode="c") if byte_ranges else np.empty(0)
        buffers = [arrays[start:stop] for start, stop in byte_ranges]
        return pickle.loads(pickled_loader, buffers=buffers)

    def __call__(self, step: int) -> list[Batch]:
        return self._loader(step)


def _initialize_worker(worker_index: int, worker_count: int) -> None:
    """Limit a worker to one CPU thread, leaving the accelerator to the training process."""
    os.environ["PJRT_NPROC"] = "1"
    jax.config.update("jax_platforms", "cpu")
    cv2.setNumThreads(1)
    configure_process()
    retain_large_allocations()


def choose_worker_count(schedule: Schedule) -> int:
    """Return the largest divisor of `schedule.pools` that leaves one core free.

    Each shard must belong to one worker. Returns 0 when training on a CPU, which has no idle cores.
    """
    if jax.default_backend() == "cpu":
        return 0
    max_count = max(get_core_count() - 1, 1)
    return max(count for count in range(1, max_count + 1) if schedule.pools % count == 0)


def iter_step_batches(
    loader: BatchLoader, start_step: int, worker_count: int
) -> Generator[list[Batch]]:
    """Yield the batches of each step from `start_step` to the end of the schedule.

    Args:
        loader: The source of the batches.
        start_step: The zero-based index of the first step.
        worker_count: The number of worker processes, which must divide `loader.schedule.pools`.
            With 0, the batches are built in this process.
    """
    import grain

    if not worker_count or start_step >= loader.schedule.steps:
        yield from map(loader, range(start_step, loader.schedule.steps))
        return
    with TemporaryDirectory() as directory:
        steps = grain.MapDataset.range(start_step, loader.schedule.steps)
        dataset = steps.map(_MemoryMappedLoader(loader, Path(directory))).to_iter_dataset(
            grain.ReadOptions(0, 0)
        )
        options = grain.MultiprocessingOptions(worker_count, _PREFETCH_STEPS)
        with closing(iter(dataset.mp_prefetch(options, _initialize_worker))) as iterator:
            yield from iterator
