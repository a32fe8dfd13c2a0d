"""Progress callbacks for long-running jobs."""

from collections.abc import Callable

from ranca_jax.errors import RancaError

ProgressCallback = Callable[[str, int, int], None]  # task name, completed count, total count


def ignore_progress(task: str, done: int, total: int) -> None:
    """Do nothing: the default progress callback."""


def resolve_progress(progress: ProgressCallback | None) -> ProgressCallback:
    """Validate the `progress` argument of a public function, and replace None with a no-op."""
    if not (progress is None or callable(progress)):
        raise RancaError(
            f"progress must be None or a function of (task, done, total), not {progress!r}"
        )
    return progress or ignore_progress
