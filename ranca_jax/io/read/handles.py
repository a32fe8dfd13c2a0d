"""An LRU cache of open files, for formats in which opening reads an index of every plane."""

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ranca_jax.io.fingerprints import compute_stat_fingerprint

_MAX_OPEN_FILE_COUNT = 4
_lock = threading.RLock()
# By path and stat fingerprint, least recently used first.
_open_files: dict[tuple[Path, str], tuple[Any, ExitStack]] = {}


@contextmanager
def open_cached(path: Path, open_file: Callable[[str], AbstractContextManager]) -> Iterator[Any]:
    """Yield the cached handle of `path`, while holding a lock that all files share.

    `open_file` is called if `path` is not in the cache, or if the file has changed.
    """
    with _lock:
        key = (path, compute_stat_fingerprint([path]))
        if key not in _open_files:
            close_files(_MAX_OPEN_FILE_COUNT - 1)
            exit_stack = ExitStack()
            _open_files[key] = (exit_stack.enter_context(open_file(str(path))), exit_stack)
        _open_files[key] = _open_files.pop(key)  # mark as most recently used
        yield _open_files[key][0]


@atexit.register
def close_files(keep_count: int = 0) -> None:
    """Close all cached files, except the `keep_count` most recently used."""
    with _lock:
        while len(_open_files) > keep_count:
            _open_files.pop(next(iter(_open_files)))[1].close()
