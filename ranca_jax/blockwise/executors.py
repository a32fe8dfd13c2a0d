"""Executors that run tasks on threads of this process, or on a Dask cluster."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Protocol, Self

from ranca_jax.blockwise import hardware
from ranca_jax.errors import RancaError, format_error
from ranca_jax.process_setup import configure_process, disable_gpu_preallocation

_MAX_PENDING_TASKS_PER_WORKER = 4
_WARNING_DELAY_S = 2  # before warning that the scheduler has no workers
_WORKER_TIMEOUT_S = 8
_STARTING_WORKER_TIMEOUT_S = 600
logger = logging.getLogger(__name__)

type Task[T] = Callable[[Any, int], T]


class Executor(Protocol):
    @property
    def worker_count(self) -> int: ...

    @property
    def shares_memory(self) -> bool:
        """Whether tasks run in the calling process."""
        ...

    def map[T](self, task: Task[T], shared: Any, indices: Iterable[int]) -> Iterator[tuple[int, T]]:
        """Yield `(index, task(shared, index))` for each of `indices`, in order of completion."""
        ...


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs tasks on threads, so that one task's host work overlaps another's device work.

    Accelerators are assigned to the threads round-robin.
    """

    worker_count: int = 1
    shares_memory = True

    def map[T](self, task: Task[T], shared: Any, indices: Iterable[int]) -> Iterator[tuple[int, T]]:
        indices = list(indices)
        if self.worker_count == 1 or len(indices) < 2:
            return ((index, task(shared, index)) for index in indices)
        return self._map_on_threads(task, shared, iter(indices))

    def _map_on_threads[T](
        self, task: Task[T], shared: Any, queued_indices: Iterator[int]
    ) -> Iterator[tuple[int, T]]:
        thread_state = threading.local()
        thread_indices = count()

        def run_on_device(index: int) -> tuple[int, T]:
            with hardware.use_device(thread_state.index):
                return index, task(shared, index)

        pending: set[Future] = set()
        with ThreadPoolExecutor(
            self.worker_count,
            initializer=lambda: setattr(thread_state, "index", next(thread_indices)),
        ) as pool:
            while pending := pending | {
                pool.submit(run_on_device, index)
                for index in islice(queued_indices, self.worker_count - len(pending))
            }:
                finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in finished)


def _run_on_worker[T](task: Task[T], shared: Any, index: int) -> tuple[int, T]:
    import dask

    configure_process()
    # Compute a Dask array's chunks in this task: the cluster's other workers are all busy.
    with dask.config.set(scheduler="synchronous"):
        return index, task(shared, index)


def _identity[T](value: T) -> T:
    return value


def _start_local_cluster(worker_count: int) -> Any:
    from distributed import Nanny, Scheduler, SpecCluster

    # Dask's HTTP server listens even without a dashboard, so bind it to loopback too.
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    worker_options = {"nthreads": 1, "memory_limit": None, "silence_logs": logging.CRITICAL}
    return SpecCluster(
        {
            index: {"cls": Nanny, "options": loopback_options | worker_options | {"env": variables}}
            for index, variables in enumerate(hardware.build_worker_environments(worker_count))
        },
        scheduler={"cls": Scheduler, "options": loopback_options | {"port": 0}},
        silence_logs=logging.CRITICAL,
    )


class ClusterExecutor:
    """Runs tasks on a Dask cluster, and retries those of a lost worker.

    On first use it connects to the address `scheduler`, or starts `worker_count` local processes.
    """

    shares_memory = False

    def __init__(self, worker_count: int = 0, scheduler: str | None = None) -> None:
        self._local_worker_count = worker_count
        self._scheduler = scheduler
        self._client: Any = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    @property
    def worker_count(self) -> int:
        return self._local_worker_count or max(sum(self.connect().nthreads().values()), 1)

    def connect(self) -> Any:
        """Return the Dask client. The first call blocks until the cluster has a worker."""
        if self._client is None:
            from distributed import Client

            try:
                address = self._scheduler or self._exit_stack.enter_context(
                    _start_local_cluster(self._local_worker_count)
                )
                self._client = self._exit_stack.enter_context(Client(address, set_as_default=False))
            except (OSError, ValueError) as error:
                raise RancaError(
                    f"cannot reach the scheduler at {self._scheduler or '127.0.0.1'}: "
                    f"{format_error(error)}"
                ) from error
            self._wait_for_workers()
        return self._client

    def _wait_for_workers(self) -> None:
        # Local and Slurm workers are launched together with this process, and may take minutes.
        are_starting = "SLURM_JOB_ID" in os.environ or self._scheduler is None
        timeout_s = _STARTING_WORKER_TIMEOUT_S if are_starting else _WORKER_TIMEOUT_S
        should_warn = True
        start_time = time.monotonic()
        while not self._client.nthreads():
            elapsed_s = time.monotonic() - start_time
            if elapsed_s > timeout_s:
                raise RancaError(
                    f"the scheduler has no workers after {timeout_s:g} s: start some with "
                    f"`dask worker {self._scheduler}`, and run again"
                    if self._scheduler
                    else f"no local worker process is running after {timeout_s:g} s: check the "
                    "free memory, or run again with --workers 1"
                )
            if elapsed_s > _WARNING_DELAY_S and should_warn:
                logger.warning("the scheduler has no workers yet: waiting up to %g s", timeout_s)
                should_warn = False
            time.sleep(0.1)

    def map[T](self, task: Task[T], shared: Any, indices: Iterable[int]) -> Iterator[tuple[int, T]]:
        indices = list(indices)
        if len(indices) < 2 and not self._scheduler:
            return ThreadExecutor().map(task, shared, indices)
        return self._map_on_cluster(task, shared, iter(indices))

    def _map_on_cluster[T](
        self, task: Task[T], shared: Any, queued_indices: Iterator[int]
    ) -> Iterator[tuple[int, T]]:
        import dask
        import distributed

        client = self.connect()
        pending: set = set()
        # Submit `shared` as a task, not as scattered data, so that the scheduler can recompute it
        # if its worker is lost. Its weights exceed Dask's warning threshold, but are sent once.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}):
            shared_future = client.submit(_identity, shared, pure=False)
        try:
            while True:
                max_pending_count = _MAX_PENDING_TASKS_PER_WORKER * self.worker_count
                pending |= {
                    client.submit(_run_on_worker, task, shared_future, index, pure=False, retries=1)
                    for index in islice(queued_indices, max(max_pending_count - len(pending), 0))
                }
                if not pending:
                    return
                try:
                    with client.as_current():
                        finished, pending = distributed.wait(
                            pending, _WORKER_TIMEOUT_S, "FIRST_COMPLETED"
                        )
                except TimeoutError:
                    self._wait_for_workers()
                else:
                    yield from (future.result() for future in finished)
        except distributed.KilledWorker as error:
            raise RancaError(
                "workers died repeatedly on one block, most likely out of memory: "
                "give each worker 2 GB, then run the same command to resume"
            ) from error
        except CancelledError as error:
            raise RancaError(
                "the connection to the scheduler was lost: run the same command to resume"
            ) from error


class ExecutorPool:
    """Selects an executor for each image, and owns the cluster that the images share.

    Args:
        workers: The number of local processes; None for as many as the cores and memory allow.
        scheduler: The address of a running Dask scheduler to use instead, or None.
    """

    def __init__(self, workers: int | None, scheduler: str | None) -> None:
        if workers is not None and (
            isinstance(workers, bool) or not isinstance(workers, int) or workers < 1
        ):
            raise RancaError(
                f"workers must be 1 or more, or None for as many as fit, not {workers!r}"
            )
        if scheduler is not None and not isinstance(scheduler, str):
            raise RancaError(
                f"scheduler must be an address, such as tcp://host:8786, not {scheduler!r}"
            )
        if scheduler and (workers or 1) > 1:
            raise RancaError(f"give workers ({workers}) or a scheduler ({scheduler}), not both")
        if workers != 1 and not scheduler:
            disable_gpu_preallocation()
        self.scheduler = scheduler
        self._worker_count = workers
        self._cluster: ClusterExecutor | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if self.scheduler:
            self._cluster = self._exit_stack.enter_context(
                ClusterExecutor(scheduler=self.scheduler)
            )
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def check_scheduler(self) -> None:
        """Raise `RancaError` if a scheduler was given and is unreachable or has no workers."""
        if self.scheduler and self._cluster:
            self._cluster.connect()

    def select_executor(self, is_large: bool, has_block_option: bool) -> Executor:
        """Select an executor. A small image gets processes only with `workers` and `block`."""
        worker_count = self._worker_count or (
            hardware.get_default_worker_count() if is_large else 1
        )
        needs_processes = worker_count > 1 and (is_large or has_block_option)
        if needs_processes and self._cluster is None and self._can_start_processes:
            self._cluster = self._exit_stack.enter_context(ClusterExecutor(worker_count))
        if self._cluster and (self.scheduler or needs_processes):
            return self._cluster
        return ThreadExecutor(hardware.get_default_thread_count())

    @cached_property
    def _can_start_processes(self) -> bool:
        if hardware.is_gpu_memory_reserved():
            logger.warning(
                "using threads, because JAX has reserved the GPU memory that worker processes "
                "need: set XLA_PYTHON_CLIENT_PREALLOCATE=false before Python starts"
            )
            return False
        return hardware.supports_worker_processes()
