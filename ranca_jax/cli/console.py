"""Process setup, progress bars, logging and error reporting for all subcommands."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import typer
from rich import progress as rich_progress
from rich.console import Console

from ranca_jax.errors import RancaError, format_error
from ranca_jax.progress import ProgressCallback

_INTERRUPTED_EXIT_CODE = 130  # the code that shells and Typer use for Ctrl-C
_INTERRUPTED_MESSAGE = (
    "the run was interrupted; finished work is saved, and the same command goes on from there"
)
_PROGRESS_LOG_DELAY_S = 10


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look up sys.stderr on each call: a live progress bar replaces it to print above itself.
        print(record.getMessage(), file=sys.stderr)


def prepare_network_job(is_training: bool = False) -> AbstractContextManager[ProgressCallback]:
    """Configure the process to run networks.

    Args:
        is_training: Whether the job trains networks, rather than only predicting with them.

    Returns:
        The context manager of `show_progress`.
    """
    from ranca_jax import process_setup

    process_setup.configure_process()
    if is_training:
        process_setup.retain_large_allocations()
    else:
        process_setup.disable_gpu_preallocation()
    return show_progress()


def prepare_measurement_job() -> AbstractContextManager[ProgressCallback]:
    """Configure the process for a job that runs no network, and return `show_progress()`."""
    from ranca_jax.process_setup import retain_freed_memory

    retain_freed_memory()
    return show_progress()


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws one bar on stderr for each task name."""
    console = Console(stderr=True)
    task_ids: dict[str, rich_progress.TaskID] = {}
    logged_deciles: dict[str, int] = {}
    display = rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=600,
        disable=not console.is_terminal,
    )

    def update_progress(task_name: str, completed: int, total: int) -> None:
        if task_name not in task_ids:
            task_ids[task_name] = display.add_task(task_name, total=total, completed=completed)
        display.update(task_ids[task_name], completed=completed, total=total)
        task = display.tasks[task_ids[task_name]]
        # Without a terminal, as in a cluster's log file, print a line for each 10% of a long task.
        if (
            display.disable
            and (task.elapsed or 0) > _PROGRESS_LOG_DELAY_S
            and logged_deciles.get(task_name) != (decile := 10 * completed // total)
        ):
            logged_deciles[task_name] = decile
            message = f"{task_name}: {completed}/{total}, {task.time_remaining or 0:.0f} s left"
            print(message, file=sys.stderr)

    with display:
        yield update_progress


def create_app() -> typer.Typer:
    """Return a Typer application with plain-text help and standard tracebacks."""
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def run_app(app: typer.Typer) -> None:
    """Run `app` and exit. Expected errors are printed to stderr without a traceback.

    The exit code is 1 for a failed job, 2 for a usage error and 130 for an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The console's encoding may lack a character of a file name.
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("ranca_jax")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    # Garbage collection over JAX's million objects, at import and at exit, would take a second.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    message = _INTERRUPTED_MESSAGE
    try:
        if (exit_code := app(standalone_mode=False)) != _INTERRUPTED_EXIT_CODE:
            sys.exit(exit_code)
    except KeyboardInterrupt, typer.Abort:
        exit_code = _INTERRUPTED_EXIT_CODE
    except (RancaError, OSError) as error:
        message = str(error)
        exit_code = 1
    except MemoryError as error:
        message = f"the computer ran out of memory: {format_error(error)}"
        exit_code = 1
    except Exception as error:
        # Detect Typer's usage errors by attribute, because their class moves between releases.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
        exit_code = 2
    for line in message.splitlines():
        print(f"error: {line}", file=sys.stderr)
    sys.exit(exit_code)
