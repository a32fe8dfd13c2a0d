"""The Numba decorator, for per-voxel loops that would be slow as array operations."""

from collections.abc import Callable
from typing import Any, cast

import numba


def numba_jit[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on first use, cache it on disk, and release the GIL while it runs."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
