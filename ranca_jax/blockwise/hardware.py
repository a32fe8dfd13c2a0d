"""Default worker and thread counts for this machine, and their assignment to devices."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

_WORKER_MEMORY_BYTES = 2 * 2**30
_MAX_WORKERS_PER_GPU = 8  # processes or threads: enough for decoding to match a GPU's throughput
_MIN_THREAD_COUNT = 2
_MAX_CPU_THREAD_COUNT = 4
_MAX_RESERVED_GPU_MEMORY_FRACTION = 0.5
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def _read_cpu_quota(directory: Path) -> float:
    """Return the CPU quota of a cgroup of version 2 or 1, in cores. It is infinite if unset."""
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # "max" in version 2, and -1 in version 1, mean unset
            text = " ".join((directory / filename).read_text() for filename in filenames)
            quota_us, period_us = map(int, text.split())
            if quota_us > 0:
                return quota_us / period_us
    return math.inf


def _iter_cgroup_directories() -> Iterator[Path]:
    """Yield this process's CPU cgroups and their ancestors, whose quotas all apply to it."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / path for path in (group, *group.parents))


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    # dask.system.cpu_count() is slow to import, and ignores the quotas of ancestor cgroups.
    quotas = map(_read_cpu_quota, _iter_cgroup_directories())
    return math.ceil(min([os.process_cpu_count() or 1, *quotas]))


def _get_devices() -> list[Any]:
    """Return JAX's devices, or none if it is not imported: a job with no network never loads it."""
    return list(sys.modules["jax"].local_devices()) if "jax" in sys.modules else []


def _get_platform() -> str:
    return next((device.platform for device in _get_devices()), "cpu")


def get_gpu_ids() -> list[str]:
    """Return the ids of this process's GPUs, in the form that `CUDA_VISIBLE_DEVICES` takes."""
    gpu_count = len(_get_devices()) if _get_platform() == "gpu" else 0
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible_ids.split(",") if visible_ids else list(map(str, range(gpu_count))))[:gpu_count]


def supports_worker_processes() -> bool:
    """Return whether other processes can use this process's devices. A TPU allows only one."""
    return _get_platform() in ("cpu", "gpu")


def is_gpu_memory_reserved() -> bool:
    """Return whether JAX's allocator in this process holds most of the memory of any GPU."""
    all_stats = (device.memory_stats() for device in _get_devices() if device.platform == "gpu")
    return any(
        stats.get("pool_bytes", 0)
        > _MAX_RESERVED_GPU_MEMORY_FRACTION * stats.get("bytes_limit", math.inf)
        for stats in all_stats
        if stats
    )


def get_default_worker_count() -> int:
    """Return one process per core, limited by memory. A TPU allows only one process."""
    from distributed.system import MEMORY_LIMIT

    max_worker_count = max(min(get_core_count(), MEMORY_LIMIT // _WORKER_MEMORY_BYTES - 1), 1)
    if gpu_count := len(get_gpu_ids()):
        return gpu_count * max(min(max_worker_count // gpu_count, _MAX_WORKERS_PER_GPU), 1)
    return max_worker_count if supports_worker_processes() else 1


def get_default_thread_count() -> int:
    if _get_platform() == "cpu":
        return min(max(get_core_count() // 2, _MIN_THREAD_COUNT), _MAX_CPU_THREAD_COUNT)
    device_count = len(_get_devices())
    cores_per_device = get_core_count() // device_count
    return device_count * max(min(cores_per_device, _MAX_WORKERS_PER_GPU), _MIN_THREAD_COUNT)


def build_worker_environments(worker_count: int) -> list[dict[str, str]]:
    """Return each worker's environment variables: cores are split evenly, GPUs round-robin."""
    thread_count = str(max(get_core_count() // worker_count, 1))
    gpu_ids = get_gpu_ids()
    common = {
        "PJRT_NPROC": thread_count,
        "OPENCV_FOR_THREADS_NUM": thread_count,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return [
        common | ({"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]} if gpu_ids else {})
        for index in range(worker_count)
    ]


def use_device(thread_index: int) -> AbstractContextManager:
    """Return a context that sets JAX's default device, round-robin by `thread_index`."""
    if len(devices := _get_devices()) < 2:
        return nullcontext()
    import jax

    return jax.default_device(devices[thread_index % len(devices)])  # type: ignore[no-any-return]
