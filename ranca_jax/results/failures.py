"""The inputs that failed in any run into a result directory, kept until they succeed."""

from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from ranca_jax.errors import wrap_read_errors
from ranca_jax.io.atomic import read_versioned_json, write_json
from ranca_jax.io.urls import parse_location

FORMAT_VERSION = 1


class Failure(NamedTuple):
    """An input or an image that could not be processed.

    Attributes:
        message: The error, which names the input.
        file: The input's first file; "" if `image_name` identifies it.
        image_name: The name of the image's record; "" if the input could not be opened.
    """

    message: str
    file: str = ""
    image_name: str = ""


class Attempt(NamedTuple):
    """What one run tried to process, and so what its failures supersede."""

    files: Set[Path]
    image_names: Set[str]
    failures: Set[Failure]
    forgets_deleted_files: bool

    def supersedes(self, failure: Failure) -> bool:
        if failure.image_name in self.image_names:
            return True
        path = parse_location(failure.file)
        return path in self.files or (self.forgets_deleted_files and not path.exists())


def read_failures(path: Path) -> Iterable[Failure]:
    """Return the failures in the JSON file at `path`, or none if it does not exist."""
    with wrap_read_errors(path):
        entries = read_versioned_json(path, FORMAT_VERSION)["failures"] if path.exists() else []
        return [Failure(**entry) for entry in entries]


def update_failures(path: Path, attempt: Attempt) -> Sequence[Failure]:
    """Merge the failures of `attempt` into the JSON file at `path`, and return them all."""
    stored = read_failures(path)
    kept = (failure for failure in stored if not attempt.supersedes(failure))
    failures = sorted({*kept, *attempt.failures})
    if failures != stored:
        entries = [failure._asdict() for failure in failures]
        write_json(path, {"format_version": FORMAT_VERSION, "failures": entries})
    return failures
