"""Exceptions whose messages are shown to users."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class RancaError(Exception):
    """An invalid input, model or option. The message states the cause in one line."""


class IncompleteBatchError(RancaError):
    """Some inputs of a batch failed. The results of the other inputs were written.

    Attributes:
        rows: The `summary.csv` rows of the inputs that succeeded.
    """

    def __init__(self, failures: list[str], rows: list[dict[str, Any]]) -> None:
        super().__init__("\n".join(failures))
        self.rows = rows


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line, or its type name if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert any exception to a `RancaError` that names `source`.

    All types are caught, because each decoder raises its own exception types on a corrupt file.
    """
    try:
        yield
    except RancaError:
        raise
    except Exception as error:
        raise RancaError(f"cannot read {source}: {format_error(error)}") from error
