"""Process-wide settings for CLI and worker processes. The API only disables preallocation."""

import ctypes
import logging
import os
import platform
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ranca_jax.blockwise.hardware import get_core_count

# Parameter numbers of glibc's mallopt().
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_CORRUPT_ENTRY_WARNING = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


def _enable_compilation_cache() -> None:
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        # One cache per host: machines that share a home directory may differ in instruction set.
        directory = user_cache_path("ranca-jax") / platform.node()
        existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if os.access(existing_ancestor, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _install_corrupt_cache_handler() -> None:
    """Delete truncated compilation cache entries: JAX recompiles, but does not replace them."""
    import jax

    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *details: Any) -> None:
        # JAX reports a corrupt entry only through the text of a generic warning.
        if not (match := _CORRUPT_ENTRY_WARNING.match(str(message))):
            return show_warning(message, *details)
        directory = Path(jax.config.values["jax_compilation_cache_dir"])
        for entry in directory.glob(f"{match[1]}-*"):
            entry.unlink(missing_ok=True)
        logging.getLogger(__name__).warning(
            "the compilation cache entry %s in %s is damaged: recompiling it", match[1], directory
        )

    warnings.showwarning = handle_warning  # type: ignore[assignment]


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in options.items():
            libc.mallopt(parameter, value)


def retain_freed_memory() -> None:
    """Make glibc reuse freed arrays.

    With Dask's settings, glibc returns each one to the OS, and every tile incurs page faults.
    """
    _set_malloc_options(
        {
            _M_MMAP_THRESHOLD: 32 * 2**20,
            _M_TRIM_THRESHOLD: 128 * 2**20,
            # Each arena retains its own freed memory, and glibc's default is eight per core.
            _M_ARENA_MAX: get_core_count(),
        }
    )


def retain_large_allocations() -> None:
    """Make glibc reuse arrays above its mmap threshold, which every training step allocates."""
    _set_malloc_options({_M_MMAP_MAX: 0, _M_ARENA_MAX: 1, _M_TRIM_THRESHOLD: 2**31 - 1})


def _limit_thread_pools() -> None:
    """Size the thread pools of XLA and OpenCV by the CPU quota, if there is one."""
    if (core_count := get_core_count()) < (os.process_cpu_count() or 1):
        os.environ.setdefault("PJRT_NPROC", str(core_count))
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(core_count))


@cache
def configure_process() -> None:
    """Set up JAX's compilation cache, the thread pools and the allocator, once per process."""
    _limit_thread_pools()
    _enable_compilation_cache()
    _install_corrupt_cache_handler()
    retain_freed_memory()


def disable_gpu_preallocation() -> None:
    """Stop JAX from preallocating most of each GPU's memory, which the workers also need.

    It takes effect only if JAX has not yet initialized its backend.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
